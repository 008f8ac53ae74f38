"""Failures of the GPU, the driver, and what Triton needs of the system, as they appear in logs."""

from __future__ import annotations

from despina.doctor import remedies
from despina.doctor.findings import Fix
from despina.doctor.logs.rules import Case, Cause, rule, rules_in
from despina.doctor.remedies import EXAMINE, WITHOUT_TRITON

_STATUSES = {
    "802": "CUDA_ERROR_SYSTEM_NOT_READY",
    "803": "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH",
    "804": "CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE",
    "Driver/library version mismatch": "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH",
    "CUDA driver is a stub library": "CUDA_ERROR_STUB_LIBRARY",
}
_CACHE = r"(?:[/\\]\.triton\b|/tmp/triton\b|triton[_-]cache|torchinductor_)"
_FILE_FAULT = (
    r"Permission denied|Read-only file system|No space left on device|Disk quota exceeded|Stale file handle"
    r"|Device or resource busy|No such file or directory"
)


@rule(
    "driver-fault",
    "Driver",
    r"Error (?P<status>80[234]): (?:system|forward)",
    r"(?P<status>Driver/library version mismatch|CUDA driver is a stub library)",
    r"(?P<status>CUDA_ERROR_(?:SYSTEM_NOT_READY|SYSTEM_DRIVER_MISMATCH|COMPAT_NOT_SUPPORTED_ON_DEVICE|STUB_LIBRARY))",
    r"CUDA unknown error - this may be due to an incorrectly set up environment",
)
def _driver_fault(case: Case) -> Cause:
    title, fix = remedies.driver_fault(_STATUSES.get(case("status"), case("status")))
    return Cause(title, [fix])


@rule(
    "gpu-fault",
    "GPU",
    r"uncorrectable (?:ECC|NVLink) error",
    r"GPU has fallen off the bus|GPU is lost|GPU requires reset",
)
def _gpu_fault(case: Case) -> Cause:
    commands = ["sudo dmesg | grep -i xid", "nvidia-smi -q -d ECC"]
    fix = Fix("See which GPU it is, and reboot. If it returns, take that GPU out of service", commands)
    return Cause("A GPU reported a fault of its hardware", [fix])


@rule(
    "driver-too-old",
    "Driver",
    r"NVIDIA driver on your system is too old(?: \(found version (?P<found>\d+)\))?",
    r"CUDA driver version is insufficient for CUDA runtime version",
    r"PTX was compiled with an unsupported toolchain",
    r"cudaErrorInsufficientDriver|CUDA_ERROR_UNSUPPORTED_PTX_VERSION|the driver is too old for this kernel",
)
def _driver_too_old(case: Case) -> Cause:
    title, number = "The driver is older than the CUDA release that the program was built with", int(case("found") or 0)
    if not number:
        return Cause(title, [remedies.newer_driver(None, case.pip.system), EXAMINE])
    driver = (number // 1000, number % 1000 // 10)
    fixes = [remedies.pytorch_for(case.pip, [], driver), remedies.newer_driver(driver[0] + 1, case.pip.system)]
    return Cause(title, fixes, f"This driver runs CUDA up to {driver[0]}.{driver[1]}.")


@rule("ptxas-too-new", "Assembler", r"Triton Error \[CUDA\]: device kernel image is invalid", unless=("driver-",))
def _image_invalid(case: Case) -> Cause:
    why = "Triton assembles with the ptxas in its own wheel, which is usually of a newer CUDA than this driver."
    older = Fix(
        "Or point Triton at the ptxas of a toolkit that is no newer than the CUDA version in `nvidia-smi`",
        [case.pip.export("TRITON_PTXAS_PATH", "/usr/local/cuda/bin/ptxas")],
    )
    fixes = [remedies.newer_driver(None, case.pip.system), older]
    return Cause("The driver cannot load the code that Triton assembled", fixes, why)


@rule(
    "no-gpu",
    "GPU",
    r"Found no NVIDIA driver on your system",
    r"No CUDA GPUs are available",
    r"no CUDA-capable device is detected",
    r"libcuda\.so\.1: cannot open shared object file",
    r"0 active drivers \(\[\]\)",
    r"Failed to infer device type",
    unless=("driver-",),
)
def _no_gpu(case: Case) -> Cause:
    return Cause(
        "The program needs a GPU, and saw none",
        [
            Fix(
                "See whether the driver finds one, and whether it is hidden",
                ["nvidia-smi", "echo $CUDA_VISIBLE_DEVICES"],
            ),
            Fix("A container needs the GPUs passed to it", ["docker run --gpus all ..."]),
        ],
    )


@rule(
    "too-few-gpus",
    "GPU",
    r"invalid device ordinal",
    r"number of required \w+s exceeds the total number of available",
    r"is larger than the number of available GPUs|device >= 0 && device < num_gpus",
    unless=("no-gpu",),
)
def _too_few_gpus(case: Case) -> Cause:
    why = "Whatever CUDA_VISIBLE_DEVICES lists, a process numbers its GPUs from 0."
    fix = Fix("Start no more ranks on a node than it shows GPUs", ["nvidia-smi -L", "echo $CUDA_VISIBLE_DEVICES"])
    return Cause("The program asks for a GPU beyond those that it can see", [fix], why)


@rule(
    "no-c-compiler",
    "C compiler",
    r"Failed to find C compiler",
    r"No such file or directory: '(?:[\w/.-]{0,200}[/-])?(?:gcc|cc|clang)'",
    r"fatal error: std(?:lib|io)\.h: No such file",
)
def _no_c_compiler(case: Case) -> Cause:
    why = "Triton builds a small C module before its first launch. Despina does not."
    return Cause("Triton finds no working C compiler", [remedies.c_compiler(case.pip.system), WITHOUT_TRITON], why)


@rule(
    "no-python-headers",
    "C compiler",
    r"Python\.h: No such file",
    r"'Python\.h'(?: file)? not found",
    r"include file: 'Python\.h'|cannot open file 'python3\d*\.lib'",
)
def _no_python_headers(case: Case) -> Cause:
    fix = remedies.python_headers(case.log.value(r"/python(3\.\d+)"))
    if case.pip.system == "Windows":
        fix = Fix("An embedded Python has none: copy `include` and `libs` from a full Python of the same version")
    fixes = [fix] if case.log.search(r"torch.include|Building wheel") else [fix, WITHOUT_TRITON]
    why = "Extensions need them, and so does the launcher that Triton builds."
    return Cause("Python's C headers are missing", fixes, why)


@rule("libcuda-not-linked", "C compiler", r"cannot find -l:?(?:lib)?cuda\b", r"libcuda\.so cannot found")
def _libcuda_not_linked(case: Case) -> Cause:
    fix = Fix("Refresh the linker's cache, or name the folder of libcuda in TRITON_LIBCUDA_PATH", ["sudo ldconfig"])
    return Cause("Triton cannot find the driver's library to link its launcher with", [fix, WITHOUT_TRITON])


@rule(
    "launcher-not-built",
    "C compiler",
    r"Command '\['[^']{0,200}(?:gcc|cc|clang|cl)(?i:\.exe)?', '[^']{0,200}(?:main|cuda_utils|__triton_launcher)\.c'",
    unless=("no-c-compiler", "no-python-headers", "libcuda-not-linked"),
)
def _launcher_not_built(case: Case) -> Cause:
    why = "The compiler's own message is not in this log. Usually Python's headers are missing."
    fixes = [remedies.python_headers(case.log.value(r"/python(3\.\d+)")), EXAMINE, WITHOUT_TRITON]
    return Cause("The C compiler failed on Triton's launcher", fixes, why)


@rule(
    "triton-cache",
    "Triton",
    rf"(?P<reason>{_FILE_FAULT}): '[^']{{0,300}}{_CACHE}",
    rf"{_CACHE}\S{{0,300}}: (?P<reason>failed to map segment|file too short|invalid ELF header|cannot open shared)",
    r"DLL load failed while importing (?:__triton_launcher|cuda_utils)",
)
def _triton_cache(case: Case) -> Cause:
    why = "The folder is another user's, full, mounted noexec, shared over a network, or left by another installation."
    fixes = [
        Fix(
            "Name a new folder of your own on a local disk, and likewise TORCHINDUCTOR_CACHE_DIR under torch.compile",
            [case.pip.export("TRITON_CACHE_DIR", "FOLDER")],
        )
    ]
    return Cause("Triton cannot use its cache of compiled kernels", fixes, why)


@rule(
    "cuda-forked",
    "CUDA runtime",
    r"Cannot re-initialize CUDA in forked subprocess",
    r"CUDA error: initialization error",
)
def _cuda_forked(case: Case) -> Cause:
    fixes = [
        Fix('Start processes with multiprocessing.set_start_method("spawn"), or fork before anything touches CUDA'),
        Fix("Under vLLM", [case.pip.export("VLLM_WORKER_MULTIPROC_METHOD", "spawn")]),
    ]
    if "forked" in case.match[0]:
        return Cause("A process was forked after its parent had started CUDA", fixes, "An import can start it.")
    why = "Usually the process was forked after its parent had started CUDA, which an import can do."
    return Cause("CUDA cannot start in this process", [*fixes, EXAMINE], why)


@rule("main-unguarded", "Python", r"start a new process before the current process has finished its bootstrapping")
def _main_unguarded(case: Case) -> Cause:
    fix = Fix('Move what the script does under `if __name__ == "__main__":`')
    return Cause("Each worker imports the script, and so starts workers of its own", [fix])


RULES = rules_in(globals())
