"""`despina explain`, as a user calls it."""

import json

import pytest

KERNELS = """
import sys, numpy, triton, triton.language as tl

@triton.jit
def double(source, out, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + offsets, 2 * tl.load(source + offsets))

@triton.jit
def product(a, b, c, k, BLOCK_K: tl.constexpr):
    side, total = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
    for start in range(0, k, BLOCK_K):
        depth = start + tl.arange(0, BLOCK_K)
        left, right = a + side[:, None] * k + depth[None, :], b + side[None, :] * k + depth[:, None]
        total = tl.dot(tl.load(left), tl.load(right), total)
    tl.store(c + side[:, None] * 64 + side[None, :], total)

def operands():
    return *(numpy.ones(shape, numpy.float32) for shape in [(64, 1024), (64, 1024), (64, 64)]), 1024

def doubled(size, block=128):
    source, out = numpy.ones(size, numpy.float32), numpy.zeros(size, numpy.float32)
    double[(size // block,)](source, out, block)
    return out
"""
# Such dots read both operands from shared memory, so that large ones cannot run.
EXACT = {"TRITON_F32_DEFAULT": "ieee"}


@pytest.fixture
def explain(python, tmp_path):
    def run(program, *arguments, status=0, **variables):
        (tmp_path / "program.py").write_text(KERNELS + program)
        command = arguments if "-m" in arguments else ("program.py", *arguments)
        done = python("-m", "despina", "explain", *command, check=False, cwd=tmp_path, COLUMNS=200, **variables)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run


def kernels(done):
    (target,) = json.loads(done.stdout)["targets"]
    return target["kernels"]


def test_a_card_has_the_ledger_the_instructions_and_the_notes(explain, ptxas):
    text = explain("product[(1,)](*operands(), 64, num_stages=5)", "--target", "sm_86", "--dump").stdout
    for part in ["product  program.py:10", "a, b, c: *fp32; k: i32", "BLOCK_K=64 num_stages=5", "96 KiB of 99 KiB"]:
        assert part in text
    for part in ["ring of 3 tiles (line 15)", "for each of 128 threads", "1 block on an SM", "mma.sync m16n8k8 tf32"]:
        assert part in text
    assert "cp.async 16 B" in text and "uses num_stages=3" in text and ".target sm_86" in text and "IR of" in text


def test_bars_are_drawn_in_ascii_where_the_output_has_nothing_else(explain):
    assert "####-" in explain("product[(1,)](*operands(), 32)", "--target", "sm_86", PYTHONIOENCODING="ascii").stdout


def test_each_target_gets_its_own_run_of_the_program(explain):
    program = "doubled(1024, 128 if triton.runtime.driver.active.get_current_target().arch == 80 else 256)"
    found = json.loads(explain(program, "--target", "sm_80,90", "--target", "sm_80", "--json").stdout)
    blocks = {target["target"]: target["kernels"][0]["constants"] for target in found["targets"]}
    assert found["version"] == 1 and blocks == {"sm_80": {"BLOCK": "128"}, "sm_90": {"BLOCK": "256"}}


def test_a_kernel_that_cannot_run_fails_and_later_ones_are_still_seen(explain):
    text = explain("product[(1,)](*operands(), 512)\ndoubled(128)", "--target", "sm_90", status=1, **EXACT).stdout
    assert "BLOCK_K=256 would fit" in text and "`product` cannot run on sm_90." in text and "double  program" in text


def test_results_that_were_not_computed_replace_no_file(explain, tmp_path):
    program = "numpy.save('small', doubled(128))\nnumpy.save('large', doubled(1 << 20))"
    (tmp_path / "large.npy").write_text("earlier results")
    explain(program, "--target", "sm_80")
    assert (tmp_path / "small.npy").exists() and (tmp_path / "large.npy").read_text() == "earlier results"


def test_a_program_that_falls_back_by_itself_passes(explain):
    program = """
try:
    product[(1,)](*operands(), 512)
except triton.OutOfResources:
    product[(1,)](*operands(), 32)
"""
    refused, fallback = kernels(explain(program, "--target", "sm_90", "--json", **EXACT))
    assert refused["failure"]["handled"] and refused["failure"]["suggestion"] == {"BLOCK_K": 256}
    assert fallback["failure"] is None


@pytest.mark.parametrize(("depths", "status"), [([512, 32], 0), ([512, 1024], 1)])
def test_an_autotuned_kernel_needs_one_candidate_that_fits(explain, depths, status):
    program = f"""
tuned = triton.autotune([triton.Config({{"BLOCK_K": depth}}) for depth in {depths}], key=["k"])(product)
tuned[(1,)](*(arguments := operands()))
numpy.testing.assert_array_equal(arguments[2], 1024)
"""
    text = explain(program, "--target", "sm_90", status=status, **EXACT).stdout
    assert "#1  BLOCK_K=512" in text and "sm_90 #2" in text and "BLOCK_K=256 would fit" in text
    assert ("passed over" in text, "CANNOT RUN" in text) == (status == 0, status == 1)


def test_candidates_carry_what_heuristics_derive_and_alignment_is_told(explain):
    program = """
derived = triton.heuristics({"BLOCK": lambda arguments: 64 * arguments["num_warps"]})(double)
tuned = triton.autotune([triton.Config({}, num_warps=2), triton.Config({}, num_warps=4)], key=[])(derived)
tuned[(1,)](numpy.ones(257, numpy.float32)[1:], numpy.ones(256, numpy.float32))
"""
    found = kernels(explain(program, "--target", "sm_80", "--json"))
    assert [each["candidate"]["BLOCK"] for each in found] == ["128", "256"]
    assert all(each["constants"] == {} and each["unaligned"] == ["source"] for each in found)


def test_small_results_are_computed_and_large_ones_only_on_request(explain):
    program = """
assert (doubled(256) == 2).all()
numpy.testing.assert_array_equal(large := doubled(2**21, 2**13), 2)
assert (large == 2).all(), "not doubled"
"""
    done = explain(program, "--target", "sm_80", status=3)
    assert "`double` on 16 MiB is too large" in done.stdout and "--compute" in done.stdout
    assert "AssertionError at program.py:28: not doubled" in done.stdout and "Traceback" in done.stderr
    assert "Not all results" not in explain(program, "--target", "sm_80", "--compute").stdout


def test_a_program_written_for_cuda_runs_through_its_backward_pass(explain):
    pytest.importorskip("torch")
    program = """
import torch

class Double(torch.autograd.Function):
    @staticmethod
    def forward(context, source, block=1024):
        assert source.is_cuda and source.device.type == "cuda"
        out = torch.empty(source.shape, dtype=source.dtype, device=source.device)
        with torch.cuda.device(source.device):
            double[(source.numel() // block,)](source.contiguous(), out, block)
        return out

    @staticmethod
    def backward(context, gradient):
        return Double.forward(context, gradient, 512)

assert torch.cuda.is_available() and torch.cuda.get_device_capability() == (12, 0)
x = torch.randn(4096, 512, device="cuda", generator=torch.Generator("cuda"))
with torch.autocast("cuda"):
    hidden = torch.nn.Linear(512, 512).cuda().to("cuda:0")(x)
Double.apply(hidden).sum().backward()
torch.cuda.synchronize()
torch.testing.assert_close(Double.apply(hidden), hidden + 1)
assert triton.testing.do_bench(lambda: Double.apply(hidden)) == 1
"""
    found = [(each["types"]["out"], each["constants"]) for each in kernels(explain(program, "--target=120", "--json"))]
    assert found == [("*fp16", {"BLOCK": "1024"}), ("*fp16", {"BLOCK": "512"})]


def test_without_ptxas_it_says_what_is_unknown(explain):
    text = explain("doubled(128)", DESPINA_PTXAS="none", DESPINA_TARGET="sm_89").stdout
    assert "unknown without ptxas" in text and "at most 24 blocks" in text and "No ptxas for sm_89" in text


def test_a_module_gets_its_arguments_and_one_without_kernels_does_not_pass(explain):
    arguments = ["-m", "program", "--size", "3", "--target", "sm_80", "--show-output", "--", "--json"]
    done = explain("print(sys.argv[1:])", *arguments, status=3)
    assert "['--size', '3', '--json']" in done.stderr and "launched no kernel" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "there is no file 'missing.py'"),
        (["-m", "this", "--target", "sm_75"], "choose from sm_80"),
        (["--targets", "all", "program.py"], "there is no option --targets"),
    ],
)
def test_bad_input_is_named(python, arguments, message):
    done = python("-m", "despina", "explain", *arguments, check=False)
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr
