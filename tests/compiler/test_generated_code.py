"""What the assembler makes of the suite, and that the emitter covers the IR."""

import importlib.util
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import despina
import despina.language
from despina.compiler.pipeline import lower
from despina.compiler.ptx.module import LOWERINGS, MMA_LOWERINGS
from despina.core import dtypes
from despina.core.options import CompileOptions
from despina.core.targets import TARGETS
from despina.frontend.lowering import build_ir
from despina.ir import DESCRIPTOR_ACCESSES, SPECS, THREAD_LOCAL
from despina.language.arguments import ConstantArgument, DescriptorArgument, ScalarArgument


def load_kernels():
    path = Path(__file__).parents[2] / "src/despina/bench/suite/kernels.py"
    spec = importlib.util.spec_from_file_location("suite_kernels", path)
    module = importlib.util.module_from_spec(spec)
    with mock.patch.dict(sys.modules, {"triton": despina, "triton.language": despina.language}):
        spec.loader.exec_module(module)
    return module


KERNELS = load_kernels()
SIZE, FLOAT = ScalarArgument(dtypes.int32, 16), ScalarArgument(dtypes.float32)
BF16, FP8, FP32 = (
    ScalarArgument(dtypes.PointerType(t), 16) for t in (dtypes.bfloat16, dtypes.float8e4nv, dtypes.float32)
)
TILE = DescriptorArgument(dtypes.bfloat16, (128, 64), (16, 16))
CASES = {
    "add": (KERNELS.add, 4, [BF16, BF16, BF16, SIZE, 2048]),
    "softmax": (KERNELS.softmax, 4, [BF16, BF16, SIZE, SIZE, 4096]),
    "transpose": (KERNELS.transpose, 4, [BF16, BF16, SIZE, SIZE, 64]),
    "running_sum": (KERNELS.running_sum, 4, [FP32, FP32, 4096]),
    "matmul": (KERNELS.matmul, 8, [BF16, BF16, BF16, *[SIZE] * 4, 1, SIZE, 1, SIZE, 1, 128, 128, 32]),
    "matmul fp8": (KERNELS.matmul, 8, [FP8, FP8, BF16, *[SIZE] * 4, 1, 1, SIZE, SIZE, 1, 128, 128, 32]),
    "descriptors": (
        KERNELS.matmul_descriptors,
        8,
        [TILE, TILE, TILE._replace(block_shape=(128, 128)), SIZE, SIZE, SIZE, 128, 128, 64],
    ),
    "attention": (KERNELS.attention, 8, [*[BF16] * 4, SIZE, FLOAT, 64, 128, 64, True]),
}


def front_end(case, target, **changes):
    kernel, warps, values = CASES[case]
    named = dict(zip(kernel.arg_names, values)) | changes
    arguments = {name: ConstantArgument(value) if isinstance(value, int) else value for name, value in named.items()}
    options = CompileOptions(num_warps=warps)
    return build_ir(kernel, arguments, options, target), target, options


def assemble(kernel, target, folder):
    (folder / "kernel.ptx").write_text(kernel.ptx)
    command = ["ptxas", "-v", f"-arch={target.arch}", folder / "kernel.ptx", "-o", folder / "kernel.cubin"]
    return subprocess.run(command, capture_output=True, text=True)


needs_ptxas = pytest.mark.skipif(not shutil.which("ptxas"), reason="needs ptxas")


@needs_ptxas
@pytest.mark.parametrize("target", [*TARGETS, "sm_90 without tma"])
@pytest.mark.parametrize("case", CASES)
def test_it_assembles_with_no_spill_and_no_serialised_wgmma(case, target, tmp_path):
    target = TARGETS[target.split()[0]].without(target.split()[2:])
    kernel = lower(*front_end(case, target))
    done = assemble(kernel, target, tmp_path)
    if re.search("is not defined for option 'gpu-name'|Unsupported .version", done.stderr):
        pytest.skip(f"this ptxas is older than {target.name}")
    assert done.returncode == 0, done.stderr
    assert "C75" not in done.stderr
    # Where the choice is its own, the assembler spills a word or two if that lets an SM hold another block.
    chose = ".maxnreg" not in kernel.ptx and "Used 255 registers" not in done.stderr
    assert int(re.search(r"(\d+) bytes spill stores", done.stderr)[1]) <= (8 if chose else 0)


@needs_ptxas
@pytest.mark.parametrize(
    ("rows", "columns", "warps", "maxnreg"),
    [(64, 128, 4, None), (64, 256, 4, None), (256, 256, 16, None), (64, 256, 4, 96)],
)
def test_no_wgmma_is_wider_than_the_register_limit_allows(rows, columns, warps, maxnreg, tmp_path):
    function, target, options = front_end("matmul", TARGETS["sm_90"], BM=rows, BN=columns)
    done = assemble(lower(function, target, options._replace(num_warps=warps, maxnreg=maxnreg)), target, tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("case", ["add", "softmax", "transpose", "running_sum"])
def test_memory_bound_kernels_move_sixteen_bytes_at_a_time(case):
    accesses = re.findall(r"(?:ld|st)\.global\S*", lower(*front_end(case, TARGETS["sm_80"])).ptx)
    assert set(accesses) == {"ld.global.v4.b32", "st.global.v4.b32"}


def test_every_operation_is_lowered():
    for asynchronous in MMA_LOWERINGS.values():
        left = SPECS.keys() - THREAD_LOCAL - LOWERINGS.keys() - asynchronous.keys()
        # Descriptors are expanded first, and only the interpreter calls back into Python.
        assert left == {*DESCRIPTOR_ACCESSES, "callback"}
