"""Kernels that a GPU cannot hold, assemble or be allowed to run, as they appear in logs."""

from __future__ import annotations

import itertools
import re

from despina.core.targets import KIB, TARGETS
from despina.doctor import remedies
from despina.doctor.findings import Fix, listed
from despina.doctor.hardware import OLDEST_SM
from despina.doctor.logs.rules import Case, Cause, rule, rules_in
from despina.doctor.remedies import DESPINA_RUN, WITHOUT_TRITON

_NEEDS = r",? Required: (?P<required>\d+)[, ]+Hardware limit\w*: ?(?P<limit>\d+)"
_REFUSED = (
    r"(?:Instruction|Feature|Modifier) '(?P<what>[^']{1,120})' "
    r"(?:not supported on \.target '(?P<target>sm_\w+)'|requires \.target (?P<least>sm_\d+))"
)
_CAPABILITY_OF = {
    "wgmma": "wgmma",
    "tcgen05": "tcgen05",
    "scatter4": "tcgen05",
    "block_scale": "block_scale",
    "block scale": "block_scale",
    "setmaxnreg": "setmaxnreg",
}
_EMULATES = Fix("If it is a Triton kernel, Despina compiles it with what the card has", [DESPINA_RUN])
_NEWER_CARD = Fix("Use an Ampere or newer GPU, or choose float16 and the framework's plain attention")


def _explain_for(target: str) -> Fix:
    return Fix("See what takes the space, and settings that fit", [f"despina explain YOUR_SCRIPT.py --target {target}"])


def _find_the_kernel(case: Case) -> Fix:
    return Fix(
        "Find the kernel: with this, the traceback points at its launch", [case.pip.export("CUDA_LAUNCH_BLOCKING", "1")]
    )


@rule("shared-memory", "GPU", rf"out of resource: (?:shared memory|triton_\w+){_NEEDS}")
def _shared_memory(case: Case) -> Cause:
    required, limit = int(case("required")), int(case("limit"))
    title = f"A kernel needs {required / KIB:.4g} KiB of shared memory, and the GPU gives a block {limit / KIB:.4g} KiB"
    owners = [target.name for target in TARGETS.values() if target.shared_limit == limit]
    roomy = [target.name for target in TARGETS.values() if target.shared_limit >= required]
    why = "This is the on-chip memory of an SM, so neither a smaller batch nor more VRAM helps."
    why += f" That limit is the one of {listed(owners)}." if owners else ""
    why += f" The kernel's tiles would fit {listed(roomy)}." if roomy else " No GPU has that much."
    fixes = [Fix("Lower `num_stages`, or halve a block size: each stage holds one tile of every operand")]
    if owners:
        fixes += [
            _explain_for(owners[0]),
            Fix("Or run it with Despina, which lowers `num_stages` to fit", [DESPINA_RUN]),
        ]
    return Cause(title, fixes, why)


@rule("tensor-memory", "GPU", rf"out of resource: tensor memory{_NEEDS}")
def _tensor_memory(case: Case) -> Cause:
    title = f"A kernel needs {case('required')} columns of tensor memory, and an SM has {case('limit')}"
    why = (
        "Each 128 rows of an FP32 accumulator take BLOCK_N columns, twice that if it is double-buffered in a "
        "persistent kernel. Block scales, and under Triton an operand that was expanded from FP4, take more."
    )
    return Cause(title, [Fix("Halve BLOCK_N, or make the kernel not persistent"), _explain_for("sm_100")], why)


@rule(
    "ptxas-too-old",
    "Assembler",
    r"ptxas(?P<blackwell>-blackwell)?\S{0,4} fatal ?: Value 'sm_(?P<sm>\d+)\w?' is not defined for option 'gpu-name'",
)
def _unknown_to_ptxas(case: Case) -> Cause:
    sm = int(case("sm"))
    title = f"This ptxas does not know sm_{sm}"
    if sm < 75:
        return Cause(
            title, [remedies.pytorch_for(case.pip, [sm], None)], "CUDA 13 dropped that GPU.", code="gpu-too-old"
        )
    variable = "TRITON_PTXAS_BLACKWELL_PATH" if case("blackwell") else "TRITON_PTXAS_PATH"
    why = "It is older than the card. Triton uses the one in its own wheel, whatever toolkit is installed."
    return Cause(title, [remedies.newer_ptxas(case.pip, sm, variable), remedies.WITHOUT_TRITON], why)


@rule(
    "ptxas-too-old",
    "Assembler",
    r"Unsupported \.version (?P<ptx>[\d.]+); current version is '(?P<known>[\d.]+)'",
    r"Unsupported gpu architecture '(?P<arch>\w+)'",
)
def _toolkit_too_old(case: Case) -> Cause:
    title = (
        f"This nvcc does not know {case('arch')}"
        if case("arch")
        else f"This ptxas reads PTX up to {case('known')}, and was given {case('ptx')}"
    )
    fix = Fix(
        "Install the toolkit of PyTorch's CUDA release, and put it first",
        [case.pip.export("CUDA_HOME", "/usr/local/cuda"), 'export PATH="$CUDA_HOME/bin:$PATH"'],
    )
    return Cause(title, [fix])


@rule("unsupported-instruction", "GPU", _REFUSED)
def _unsupported_instruction(case: Case) -> Cause:
    others = {match["what"]: match for match in itertools.islice(re.finditer(_REFUSED, case.log.text), 200)}
    evidence, what = [case.log.quote(match) for match in others.values()][:4], case("what")
    if least := case("least"):
        fix = _NEWER_CARD if int(least[3:]) <= OLDEST_SM else _EMULATES
        return Cause(f"A kernel uses `{what}`, which needs {least} or newer", [fix], "", evidence)
    title, target = (
        f"A kernel uses `{what}`, which {case('target')} does not have",
        TARGETS.get(case("target").rstrip("af")),
    )
    capability = next((name for word, name in _CAPABILITY_OF.items() if word in what), None)
    if capability and target and target.has(capability) and case("target") == target.name:
        fix = Fix(f"Build for {target.arch}", [case.pip.export("TORCH_CUDA_ARCH_LIST", f"{target.sm / 10}a")])
        return Cause(
            f"`{what}` needs the target {target.arch}, and the kernel was built for {target.name}", [fix], "", evidence
        )
    owners = [target.name for target in TARGETS.values() if capability and target.has(capability)]
    why = (
        f"It is for {listed(owners)}. A higher number does not mean that a GPU has all that a lower one has."
        if owners
        else ""
    )
    return Cause(
        title, [_EMULATES, Fix("Otherwise choose another back end of the library that launched it")], why, evidence
    )


@rule(
    "unsupported-instruction",
    "GPU",
    r"type fp8e4nv not supported in this architecture",
    r"fp8e4nv data type is not supported on CUDA arch",
    r"f8e4m3nv is only supported on compute capability",
)
def _no_fp8(case: Case) -> Cause:
    fix = Fix("Despina emulates FP8 from SM80 on, with the same results", [DESPINA_RUN])
    return Cause(
        "A Triton kernel uses FP8 E4M3, which Triton does not offer on this GPU",
        [fix, Fix("Or load weights in another format")],
    )


@rule(
    "unsupported-instruction",
    "GPU",
    r"an illegal instruction was encountered",
    r"Arch conditional MMA instruction used without targeting",
)
def _illegal_instruction(case: Case) -> Cause:
    fixes = [
        _find_the_kernel(case),
        Fix("If Despina compiled it, this names the hardware path to turn off", ["despina doctor --selftest"]),
    ]
    return Cause(
        "A kernel reached an instruction that this GPU does not run",
        fixes,
        "Usually it was built for another architecture.",
    )


@rule(
    "gpu-too-old",
    "GPU",
    r"too old to be supported by the triton GPU compiler",
    r"FlashAttention only supports Ampere GPUs or newer",
    r"Bfloat16 is only supported on GPUs with compute capability of at least 8\.0",
    r"is an SM\d+ GPU, and Despina needs SM80",
    r"but your GPU has capability \([0-7], \d\) \(too old\)",
    r"'tt\.fp_to_fp' op operand #0 must be floating-point",
    r"Unexpected MMA layout version found",
    r"Expected is_sm\w+(?: \|\| is_sm\w+)* to be true",
    unless=("xformers-mismatch",),
)
def _gpu_too_old(case: Case) -> Cause:
    needed = "SM75 (Turing)" if "is_sm75" in case.match[0] else "SM80 (Ampere)"
    return Cause(f"The GPU is older than {needed}, which this code needs", [_NEWER_CARD])


@rule(
    "device-gate",
    "TransformerEngine",
    r"Device compute capability [\d.x]+ (?:or higher )?required for (?P<format>\w+) execution",
    r"(?P<format>MXFP8) \(for all gemm layouts\) is not supported on 12\.0\+",
    r"(?P<format>FP8 block scaled) GEMM requires",
)
def _transformer_engine_gate(case: Case) -> Cause:
    fix = Fix("Despina's layers answer to the same imports, and run every recipe from SM80 on", [DESPINA_RUN])
    return Cause(f"TransformerEngine refuses {case('format')} on this GPU", [fix, Fix("Or choose another recipe")])


@rule(
    "device-gate",
    "xFormers",
    r"but your GPU has capability \((?P<major>\d+), (?P<minor>\d)\) \(too new\)",
    unless=("xformers-mismatch",),
)
def _xformers_gate(case: Case) -> Cause:
    why = "Each of its attention kernels refused the call, some only because the GPU is newer than they know."
    fixes = [
        Fix(
            "Use float16 or bfloat16 and no tensor bias, and a newer xFormers",
            [case.pip.install("--upgrade", "xformers")],
        ),
        Fix("Or call despina.ops.memory_efficient_attention, or PyTorch's scaled_dot_product_attention"),
    ]
    return Cause(f"xFormers has no attention kernel for this call on sm_{case('major')}{case('minor')}", fixes, why)


@rule(
    "device-gate",
    "FlashAttention",
    r"hopper[/\\]+flash_\w+_launch_template\.h:\d+\): invalid argument",
)
def _hopper_attention(case: Case) -> Cause:
    why = (
        "Its kernels are made for Hopper. xFormers, vLLM and SGLang each bring a copy, and may choose it on other GPUs."
    )
    fixes = [Fix("Choose another attention back end, or upgrade the library that chose this one")]
    return Cause("FlashAttention 3 was launched on a GPU that it does not fit", fixes, why)


@rule(
    "device-gate",
    "FlashInfer",
    r"FlashInfer requires (?:GPUs with )?sm75",
    r"No supported CUDA architectures found for major versions",
)
def _flashinfer_gate(case: Case) -> Cause:
    why = "It says so too when the GPU is newer than the CUDA toolkit that it compiles with: SM12x needs 12.9."
    fixes = [
        Fix("Point it at a newer toolkit", [case.pip.export("CUDA_HOME", "/usr/local/cuda")]),
        Fix("Or choose another back end"),
    ]
    return Cause(
        "FlashInfer found no architecture that it may build this kernel for",
        fixes,
        why,
        case.log.quotes(r"SM \d+\.x requires CUDA"),
    )


@rule(
    "device-gate",
    "GPU",
    r"Min(?:imum)? capability: (?P<needs>\d+)\. Current capability: (?P<has>\d+)",
    r"_scaled_mm is only supported on CUDA devices with compute capability",
    r"only supported on (?:GPUs|devices|CUDA devices) with compute capability",
    r"requires? (?:a )?GPUs? with [Cc]ompute [Cc]apability",
    r"No compiled \w+ for (?:CUDA device|a compute) capability",
    unless=("gpu-too-old",),
)
def _capability_gate(case: Case) -> Cause:
    title = (
        f"A library asks for sm_{case('needs')}, and this GPU is sm_{case('has')}"
        if case("needs")
        else "A library refuses this GPU by its compute capability"
    )
    fixes = [Fix("Choose a format or a back end that the library supports on this GPU")]
    if int(case("has") or OLDEST_SM) >= OLDEST_SM:
        fixes.append(Fix("Despina runs FP8 and FP4 models from SM80 on", ["despina serve MODEL"]))
    return Cause(title, fixes)


@rule(
    "out-of-memory",
    "GPU",
    r"CUDA out of memory",
    r"CUDA error: out of memory",
    r"No available memory for the cache blocks",
    r"CUBLAS_STATUS_ALLOC_FAILED|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|Failed to CUDA (?:c|m)alloc",
    r"(?:Triton Error \[CUDA\]:|Cuda failure(?: \d+)?) '?out of memory",
)
def _out_of_memory(case: Case) -> Cause:
    fixes = [
        Fix("See what else is using it", ["nvidia-smi"]),
        Fix("See what fits", ["despina estimate MODEL --batch max"]),
    ]
    return Cause("The GPU's memory is full", fixes)


@rule(
    "illegal-access",
    "GPU",
    r"an illegal memory access was encountered",
    r"CUDA_ERROR_ILLEGAL_ADDRESS|cudaErrorIllegalAddress",
)
def _illegal_access(case: Case) -> Cause:
    why = (
        "The log does not say which: the error surfaces at a later call, often NCCL's. Usual reasons are a missing "
        "mask, an offset that overflows 32 bits in a large tensor, and a tensor on another GPU than the current one."
    )
    fixes = [
        _find_the_kernel(case),
        Fix("If a library launched it, try a smaller batch, and the library's newest release"),
    ]
    return Cause("A kernel read or wrote outside its tensors", fixes, why)


@rule("device-assert", "GPU", r"device-side assert triggered")
def _device_assert(case: Case) -> Cause:
    why = "Usually a token, a label or a position is beyond the table that it indexes. Every later call fails too."
    fixes = [_find_the_kernel(case), Fix("Or run the same input on the CPU, where the error names the index")]
    return Cause("An assertion failed inside a kernel", fixes, why, case.log.quotes(r"Assertion `"))


@rule(
    "compiler-crash",
    "Triton",
    r"PassManager::run failed|LLVM ERROR: |Failed to translate TritonGPU|IndexError: map::at",
    r"Pipeline failed while executing",
    r"(?:mlir|triton)::.{0,600}?Assertion [`'\"].{0,300}? failed",
    unless=("gpu-too-old", "triton-version", "unsupported-instruction"),
)
def _pass_failed(case: Case) -> Cause:
    why = "It is a bug in this Triton, or the GPU is older than SM80, which new releases of Triton do not support."
    fixes = [Fix("Upgrade PyTorch, and Triton with it", [case.pip.install("--upgrade", "torch")]), WITHOUT_TRITON]
    evidence = case.log.quotes(r"\berror: (?!Failures have been)\S+", r"Assertion `")
    return Cause("A pass of Triton's compiler failed on a kernel", fixes, why, evidence)


@rule(
    "invalid-launch",
    "GPU",
    r"invalid configuration argument",
    r"Triton Error \[CUDA\]: invalid argument",
    r"too many resources requested for launch|out of resource: threads",
)
def _launch_refused(case: Case) -> Cause:
    why = "A grid's second and third axes end at 65535, which a large batch times heads passes, and none may be 0."
    fix = Fix("Split the batch, skip empty inputs, or lower the kernel's block sizes and warps")
    return Cause("A kernel's grid, block or shared memory is beyond what the GPU launches", [fix], why)


@rule(
    "graph-capture",
    "CUDA runtime",
    r"operation not permitted when stream is capturing|operation failed due to a previous error during capture",
    r"during CUDA graph capture|cudaErrorStreamCapture\w+",
    unless=("out-of-memory",),
)
def _not_capturable(case: Case) -> Cause:
    why = "A read on the host, such as `.item()`, a first compilation and autotuning all wait for the GPU."
    fix = Fix("Run the step once before the capture, or turn graphs off, as vLLM's --enforce-eager does")
    return Cause("Code that waits for the GPU ran while a CUDA graph was captured", [fix], why)


@rule(
    "wrong-device", "Triton", r"Triton Error \[CUDA\]: (?:invalid device context|context is destroyed|invalid resource)"
)
def _other_context(case: Case) -> Cause:
    fix = Fix("Call torch.cuda.set_device for the tensors' GPU in the thread that launches")
    return Cause("Triton launched on another GPU than its tensors', or in a thread with no current GPU", [fix])


RULES = rules_in(globals())
