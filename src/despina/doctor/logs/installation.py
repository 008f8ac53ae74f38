"""Packages that are missing, damaged or built for something else, as they appear in logs."""

from __future__ import annotations

import itertools
import re

from despina.doctor import remedies
from despina.doctor.findings import Fix, listed
from despina.doctor.hardware import release_of
from despina.doctor.logs.errors import LAYERS, MODULE
from despina.doctor.logs.rules import Case, Cause, rule, rules_in
from despina.doctor.remedies import EXAMINE, WITHOUT_TRITON

# The modules that hold each distribution's compiled code.
_EXTENSIONS = {
    "flash-attn": r"flash_attn(?:_[23])?_cuda",
    "transformer-engine": r"transformer_engine_(?:torch|extensions)",
    "vllm": r"vllm\._\w*C\w*",
    "xformers": r"xformers\._C\w*",
}
_EXTENSION = "|".join(_EXTENSIONS.values())
_NO_MATCH = r"A matching Triton is not available"
_TRITON_PIN = r"(?:pytorch-)?triton(?:\{[^}]{0,200}\})? ?(?P<pin>(?:[=<>!~]=?[\w.*+]*[\w*],?)+)"
_DEPENDS = rf"(?P<owner>[\w.-]{{1,60}}(?: |==)\d[\w.+]{{0,60}} depends on|user requested|you require) {_TRITON_PIN}"
_NEWER_LIBSTDCXX = Fix("Update the C++ library. Under conda", ["conda install -c conda-forge libstdcxx-ng"])


def _pytorchs_triton(case: Case) -> Fix:
    return Fix("Let pip bring the Triton that your PyTorch pins", [case.pip.install("torch")])


@rule(
    "torch-cpu-only",
    "PyTorch",
    r"Torch not compiled with CUDA enabled",
    r"libtorch_cuda\.so: cannot open shared",
    r"libc10_cuda\.so: cannot open shared",
)
def _cpu_only(case: Case) -> Cause:
    title = "PyTorch is a CPU-only build"
    if case.pip.system == "Darwin":
        return Cause(title, [Fix('macOS has no CUDA: use the device "mps" or "cpu"')])
    return Cause(title, [remedies.pytorch_for(case.pip, [], None)])


@rule(
    "torch-no-kernel-image",
    "PyTorch",
    r"with CUDA capability sm_(?P<sm>\d+) is not compatible with the current PyTorch",
    r"Found GPU\d+ .{1,80}? which is of (?:compute capability \(CC\)|cuda capability) (?P<sm>\d+\.\d)",
)
def _not_built_for_card(case: Case) -> Cause:
    sm = int(case("sm").replace(".", ""))
    evidence = case.log.quotes(r"PyTorch install supports CUDA capabilities", r"no kernel image is available")
    return Cause(f"This PyTorch has no kernels for sm_{sm}", [remedies.pytorch_for(case.pip, [sm], None)], "", evidence)


@rule(
    "no-kernel-image",
    "PyTorch",
    r"no kernel image is available for execution",
    r"FATAL: (?:this function|kernel \S{1,200}) is for sm[\w-]+, but was built for sm\d+",
    r"(?:CUDA error:|Cuda failure(?: \d+)?) '?invalid device function",
    unless=("torch-no-kernel-image",),
)
def _no_kernel_image(case: Case) -> Cause:
    rebuild = Fix(
        "If PyTorch itself works, rebuild the extension in the traceback on this machine",
        [case.pip.reinstall("--no-build-isolation", "--no-cache-dir", "--no-binary", ":all:", "PACKAGE")],
    )
    return Cause("PyTorch or an extension was built without code for this GPU", [EXAMINE, rebuild])


@rule(
    "cudnn-mismatch",
    "cuDNN",
    r"cuDNN version incompatibility",
    r"libcudnn\w{0,40}\.so[\d.]*: undefined symbol",
    r"CUDNN_STATUS_SUBLIBRARY_(?:LOADING_FAILED|VERSION_MISMATCH)",
)
def _cudnn_mismatch(case: Case) -> Cause:
    fix = Fix("Let PyTorch load the cuDNN that came with it", [case.pip.unset("LD_LIBRARY_PATH")])
    rebuild = Fix("If TransformerEngine raised it, rebuild that with CUDNN_PATH set to site-packages/nvidia/cudnn")
    return Cause("Another cuDNN is loaded than the one that the program was built with", [fix, rebuild])


@rule("cuda-library-mismatch", "CUDA runtime", r"undefined symbol: (?P<library>__nvJitLink|nccl|cublas|cuda)[A-Z]\w+")
def _library_mismatch(case: Case) -> Cause:
    fixes = [
        Fix("If it comes from a system folder, let PyTorch load its own", [case.pip.unset("LD_LIBRARY_PATH")]),
        Fix("Otherwise restore the versions that PyTorch pins", [case.pip.install("torch")]),
    ]
    return Cause(f"An older lib{case('library').strip('_')} is loaded than PyTorch was built with", fixes)


@rule(
    "cuda-library-missing",
    "CUDA runtime",
    r"(?P<file>lib(?:cu(?!da\.)\w+|nccl|nv(?:rtc|JitLink|shmem|ToolsExt)[\w-]*)\.so(?:\.\d+)*): cannot open shared",
    r"(?P<file>cudnn|nvrtc|curand|cublas|cudart) shared object not found",
)
def _library_missing(case: Case) -> Cause:
    why = "A package was built for another CUDA release than the one installed, or NVIDIA's wheels were removed."
    fix = Fix(
        "Restore the libraries that PyTorch pins, and take every extension for that CUDA release",
        [case.pip.install("torch")],
    )
    return Cause(f"{case('file')} is not installed", [fix, EXAMINE], why)


@rule(
    "xformers-mismatch",
    "xFormers",
    r"xFormers was built for: PyTorch (?P<built>\S+) with CUDA \S+ \(you have (?P<torch>[^)\s]+)\)",
    r"xFormers can't load C\+\+/CUDA extensions",
    r"xFormers wasn't buil[dt] with CUDA support",
)
def _xformers_mismatch(case: Case) -> Cause:
    built, torch = case("built"), case("torch")
    if torch.endswith("+cpu"):
        fix = remedies.pytorch_for(case.pip, [], None, ["torch", "xformers"])
        return Cause(f"xFormers was built for PyTorch {built}, and yours is the CPU-only {torch}", [fix])
    tag = re.search(r"\+cu(\d+)(\d)$", torch)
    fix = remedies.matching_build(case.pip, "xformers", torch, release_of(".".join(tag.groups())) if tag else None)
    if built != torch:
        return Cause(f"xFormers was built for PyTorch {built}, and you have {torch}", [fix])
    return Cause(
        "xFormers was built for another PyTorch, CUDA or Python", [fix], "", case.log.quotes(r"Python \S+ \(you have")
    )


@rule(
    "extension-mismatch",
    "PyTorch",
    r"undefined symbol: _ZNK?\d(?:c10|at|torch|caffe2)\w*",
    r"operator (?P<module>torchvision)::nms does not exist",
    rf"DLL load failed while importing (?P<module>{_EXTENSION})",
    unless=("xformers-mismatch",),
)
def _extension_mismatch(case: Case) -> Cause:
    before = case.log.text[max(0, case.match.start() - 300) : case.match.end()]
    file = re.search(rf"(?:-packages/(\w+)|({_EXTENSION}))[^:]*: undefined", before)
    module = case("module") or (file and (file[1] or file[2]))
    name = _distribution_of(module) if module else "PACKAGE"
    title = f"{name if module else 'An extension'} was built for another PyTorch"
    return Cause(title, [remedies.matching_build(case.pip, name, "", None)])


@rule("extension-mismatch", "TransformerEngine", r"undefined symbol: nvte_\w+")
def _core_not_loaded(case: Case) -> Cause:
    fixes = [
        Fix("Import transformer_engine first, which loads that library"),
        Fix("If it is of another release, install both again", remedies.fresh_install(case.pip, "transformer-engine")),
    ]
    return Cause("TransformerEngine's extension was loaded without its own release of the core library", fixes)


@rule(
    "extension-missing",
    "FlashAttention",
    r"import flash_attn (?:rotary|rms_norm) fail",
    r"No module named '(?:rotary_emb|dropout_layer_norm|fused_dense_lib|xentropy_cuda_lib)'",
)
def _optional_extension(case: Case) -> Cause:
    fix = Fix("Run `pip install --no-build-isolation .` in that folder of csrc, in the source of your release")
    return Cause("FlashAttention's wheel lacks its rotary, norm and dense extensions, which are built apart", [fix])


@rule("cuda-library-missing", "NCCL", r"Cannot find libnccl\.so|Failed to load NCCL library|name 'nccl\w+' is not def")
def _nccl_not_found(case: Case) -> Cause:
    fix = Fix("Name the one in site-packages/nvidia/nccl/lib", [case.pip.export("VLLM_NCCL_SO_PATH", "FILE")])
    return Cause("vLLM does not find NCCL's library where it looks, which may be another user's home", [fix])


@rule(
    "extension-mismatch",
    "Python",
    r"Error(?::|\(') ?\S{0,300}?/(?P<file>[\w.+-]{1,100}\.so[\d.]*): undefined symbol",
    unless=("cudnn-", "cuda-library-", "xformers-mismatch", "triton-broken"),
)
def _symbol_missing(case: Case) -> Cause | None:
    if case("file") == "libtriton.so":
        return None
    fixes = [
        Fix("If a system folder hides the environment's libraries", [case.pip.unset("LD_LIBRARY_PATH")]),
        Fix("Otherwise uninstall the package that owns it, and install it again with `--no-cache-dir`"),
    ]
    return Cause(f"{case('file')} was built against another version of a library than the one that is loaded", fixes)


def _distribution_of(module: str) -> str:
    owner = next((name for name, pattern in _EXTENSIONS.items() if re.match(pattern, module)), None)
    return owner or {"flashinfer": "flashinfer-python"}.get(module, module.replace("_", "-"))


@rule(
    "system-too-old",
    "Python",
    r"version [`'](?P<library>GLIBC|GLIBCXX|CXXABI)_(?P<version>[\d.]+)' not found"
    r"(?! \(required by \S{0,300}libtriton)",
)
def _system_too_old(case: Case) -> Cause:
    if case("library") == "GLIBC":
        fixes = [
            Fix("Use a newer distribution or container image. This shows the version", ["ldd --version"]),
            Fix("Or build the package from source on this machine, or take an older release of it"),
        ]
        return Cause(f"A package was built for glibc {case('version')}, and the system's is older", fixes)
    return Cause("A package needs a newer libstdc++ than the one that is loaded", [_NEWER_LIBSTDCXX])


@rule(
    "shadowed",
    "Python",
    rf"cannot import name '\w+' from '(?P<module>{MODULE})' \(unknown location\)",
    rf"from (?:partially initialized module )?'(?P<module>{MODULE})' \([^/\\]{{0,80}}\S{{0,300}}[/\\](?P=module)\.py\)",
    rf"'(?P<module>{MODULE})' is not a package",
)
def _shadowed(case: Case) -> Cause:
    module = case("module")
    where = f"import importlib.util as u; print(u.find_spec('{module}'))"
    fix = Fix("Rename it, or run from another folder. This shows what is imported", [f'python -c "{where}"'])
    why = "It may be your script, a checkout of the source, or what an uninstallation left behind."
    return Cause(f"A file or folder named `{module}` hides the package", [fix], why, layer=LAYERS[module])


@rule(
    "extension-missing",
    "Python",
    rf"No module named ['\"](?P<module>{_EXTENSION})['\"]",
    r"'_OpNamespace' '(?P<ops>_\w*C\w*|xformers)' object has no attribute|No such operator (?P<own>xformers)::",
    r"Could not find shared object file for Transformer Engine",
    r"transformer_engine.pytorch.__init__\.py\", line \d+, in _load_library .{0,120}StopIteration",
    unless=("extension-mismatch", "system-too-old", "shadowed", "cuda-library-", "xformers-mismatch"),
)
def _extension_missing(case: Case) -> Cause:
    operators = case("ops") or case("own")
    name = _distribution_of(case("module") or ("vllm" if "C" in operators else operators) or "transformer_engine")
    why = "A checkout of its source is imported, or it was installed without CUDA or for another Python."
    fixes = [Fix("Leave the checkout's folder, or install it again", remedies.fresh_install(case.pip, name))]
    return Cause(f"{name} is there without its compiled extension", fixes, why, layer=LAYERS[name.replace("-", "_")])


@rule(
    "package-absent",
    "Python",
    rf"ModuleNotFoundError: No module named '(?P<module>(?!triton){MODULE})'",
    r"the package (?P<module>flash_attn) seems to be not installed",
    r"not found in your environment: (?P<module>flash_attn|xformers)\b",
    unless=("build-requirement",),
)
def _package_absent(case: Case) -> Cause:
    module = case("module")
    fixes = [Fix("Install it for the Python that runs", [remedies.install(case.pip, _distribution_of(module))])]
    if module == "flash_attn":
        fixes.append(Fix('Or do without it. In transformers, pass attn_implementation="sdpa"'))
    return Cause(f"{LAYERS[module]} is not installed", fixes, layer=LAYERS[module])


@rule(
    "import-fails",
    "TransformerEngine",
    r"module 'transformer_engine' has no attribute 'pytorch'",
    unless=("extension-", "cuda-library-"),
)
def _import_error_hidden(case: Case) -> Cause:
    fix = Fix("Import it by its name, to see the error", ['python -c "import transformer_engine.pytorch"'])
    return Cause("TransformerEngine's PyTorch part failed to import, and the package hid the error", [fix, EXAMINE])


@rule("transformer-engine-empty", "TransformerEngine", r"Found empty `transformer-engine` meta package")
def _empty_transformer_engine(case: Case) -> Cause:
    fixes = [
        Fix("Install its PyTorch extension", [case.pip.install("--no-build-isolation", "transformer-engine[pytorch]")]),
        Fix("Or use Despina's layers, which answer to the same imports", [remedies.DESPINA_RUN]),
    ]
    return Cause("Only TransformerEngine's empty meta package is installed", fixes)


@rule(
    "triton-conflict",
    "Triton",
    r"conflicting dependencies|ResolutionImpossible|No solution found when resolving",
)
def _pins_conflict(case: Case) -> Cause | None:
    if len(pins := _pins(case.log.text)) < 2:
        return None
    fixes = [Fix("Keep these packages in separate environments, or drop your own pin of Triton"), WITHOUT_TRITON]
    return Cause(
        f"No Triton is both {listed(list(pins))}", fixes, "", [case.log.quote(match) for match in pins.values()]
    )


def _pins(text: str) -> dict[str, re.Match[str]]:
    return {match["pin"]: match for match in itertools.islice(re.finditer(_DEPENDS, text), 20)}


@rule("triton-version", "Triton", rf"requires {_TRITON_PIN}.{{0,200}}?, but you have (?:pytorch-)?triton (?P<have>\S+)")
def _pin_broken(case: Case) -> Cause:
    fix = Fix("Install that version", [case.pip.install(f"triton{case('pin').rstrip(',')}")])
    return Cause(f"Triton is {case('have')}, where {case('pin').rstrip(',')} is required", [fix, WITHOUT_TRITON])


@rule(
    "triton-broken",
    "Triton",
    r"DLL load failed while importing libtriton",
    r"No module named '?triton\._C\b(?!\.libtriton\.)",
    r"libtriton\.so: ",
    r"version `GLIBC\w*_[\d.]+' not found \(required by \S{0,300}libtriton",
    r"module 'triton' has no attribute '(?:jit|language|__version__)'",
    r"No module named 'triton\.language'",
    unless=("shadowed",),
)
def _triton_broken(case: Case) -> Cause:
    name = "triton-windows" if case.pip.system == "Windows" else "triton"
    fixes = [Fix("Reinstall it", [case.pip.uninstall(name), case.pip.install(name, "torch")]), WITHOUT_TRITON]
    why = "A file or folder of yours that is named `triton` has the same effect." if "module" in case.match[0] else ""
    if case.log.search(r"GLIBCXX_[\d.]+' not found"):
        fixes.insert(0, _NEWER_LIBSTDCXX)
    return Cause("Triton is installed, and does not load", fixes, why, case.log.quotes(_NO_MATCH))


@rule(
    "triton-version",
    "Triton",
    r"cannot import name '(?P<name>\w+)' from 'triton\b",
    r"No module named '(?P<name>triton\.[\w.]+)'",
    r"module 'triton[\w.]*' has no attribute '(?P<name>\w+)'",
    unless=("triton-broken", "shadowed"),
)
def _triton_version(case: Case) -> Cause:
    name, fixes = (
        case("name"),
        [_pytorchs_triton(case), Fix("If PyTorch is content, upgrade the package that asks for it")],
    )
    if name == "triton.ops":
        fixes = [
            Fix(
                "Triton 3.2 dropped it. Upgrade the package that asks for it, usually this one",
                [case.pip.install("--upgrade", "bitsandbytes")],
            )
        ]
    title = f"Triton is the wrong version: it has no `{name}`"
    return Cause(title, [*fixes, EXAMINE], "", case.log.quotes(_NO_MATCH))


@rule("triton-version", "Triton", r"Triton only support CUDA 10\.0 or higher, but got CUDA version: (?P<cuda>\d+\.\d+)")
def _ptxas_too_new(case: Case) -> Cause:
    fixes = [
        Fix("Let it use its own", [case.pip.unset("TRITON_PTXAS_PATH")]),
        Fix("Or upgrade PyTorch, and Triton with it", [case.pip.install("--upgrade", "torch")]),
        WITHOUT_TRITON,
    ]
    return Cause(f"This Triton is too old for the ptxas of CUDA {case('cuda')}", fixes)


@rule("triton-version", "Triton", r"computeCapability not supported")
def _triton_older_than_gpu(case: Case) -> Cause:
    fix = Fix("Upgrade PyTorch, and Triton with it", [case.pip.install("--upgrade", "torch")])
    return Cause("This Triton is older than the GPU, and does not know its tensor cores", [fix, WITHOUT_TRITON])


@rule(
    "triton-platform",
    "Triton",
    r"No matching distribution found for triton\b(?!-)",
    r"Distribution `triton==\S+ .{0,120}can't be installed because",
)
def _no_wheel(case: Case) -> Cause:
    if case.pip.system != "Linux":
        return _unsupported_platform(case)
    fixes = [
        Fix("On Windows, install the port", [case.pip.install("triton-windows")]),
        Fix("On Linux, use a Python for which that release has a wheel"),
        WITHOUT_TRITON,
    ]
    return Cause("Triton has no wheel for this platform or this Python", fixes)


@rule(
    "triton-absent",
    "Triton",
    r"No module named '?triton'?(?![\w.'])",
    r"Cannot find a working triton installation",
    unless=("triton-",),
)
def _triton_absent(case: Case) -> Cause:
    if case.pip.system != "Linux":
        return _unsupported_platform(case)
    fix = Fix("Install the release that your PyTorch pins", [case.pip.install("triton", "torch")])
    # PyTorch says the same of a Triton that lacks a name which it imports.
    title = "Triton is not installed" + (", or does not fit this PyTorch" if "working" in case.match[0] else "")
    return Cause(title, [fix, WITHOUT_TRITON], "", case.log.quotes(_NO_MATCH))


def _unsupported_platform(case: Case) -> Cause:
    title = f"Triton is not published for {'macOS' if case.pip.system == 'Darwin' else 'Windows'}"
    return Cause(title, remedies.triton_for_platform(case.pip), "", case.log.quotes(_NO_MATCH), "triton-platform")


@rule("triton-unavailable", "Triton", _NO_MATCH, unless=("triton-",))
def _reason_not_given(case: Case) -> Cause:
    why = "The log lacks the reason: Triton may be absent, damaged, of the wrong version, or not made for the platform."
    return Cause("xFormers could not import Triton", [EXAMINE], why)


RULES = rules_in(globals())
