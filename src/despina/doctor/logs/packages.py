"""Installations that fail before anything is compiled, and limits of the machine, as they appear in logs."""

from __future__ import annotations

from despina.doctor.findings import Fix
from despina.doctor.logs.rules import Case, Cause, rule, rules_in

_OURS = r"(?i:xformers|vllm|flash[-_]attn|flashinfer|transformer[-_]engine|torch|nvidia-)[\w.-]{0,40}"


@rule(
    "no-wheel",
    "Python",
    rf"No matching distribution found for (?P<name>{_OURS})",
    r"ERROR: (?P<name>[\w.]+)-\S{1,200}\.whl is not a supported wheel on this platform",
    rf"Distribution `(?P<name>{_OURS})==\S+ .{{0,120}}can't be installed because",
)
def _no_wheel(case: Case) -> Cause:
    fixes = [
        Fix("Choose a release, or a Python, that has one. This lists the tags that fit", ["python -m pip debug -v"]),
        Fix("A build such as +cu121, or a nightly, is only on its own index, and old nightlies are deleted"),
    ]
    return Cause(f"That release of {case('name')} has no wheel for this Python and platform on this index", fixes)


@rule(
    "requirement-unmet",
    "Python",
    rf"(?P<owner>{_OURS}) \S+ requires (?P<wanted>(?!triton)[\w.-]+[=<>~!]\S+?),?(?:; .{{0,100}}?,)? but you have",
)
def _requirement_unmet(case: Case) -> Cause:
    fix = Fix("Install them in one command, so that pip finds releases that agree")
    return Cause(f"{case('owner')} requires {case('wanted')}, and another release is installed", [fix])


@rule(
    "requirement-unmet",
    "Python",
    rf"The conflict is caused by:.{{0,400}}?(?P<owner>{_OURS}) \S+ depends on (?P<name>[\w.-]+)",
)
def _pins_conflict(case: Case) -> Cause | None:
    if "triton" in case("name"):
        return None
    fix = Fix("Drop your own pin, choose the release that was built for the other's, or use separate environments")
    return Cause(f"{case('owner')} pins {case('name')} to a release that another requirement excludes", [fix])


@rule(
    "platform-unsupported",
    "Python",
    r"unsupported option '-fopenmp'|vLLM only supports Linux|uvloop does not support Windows",
    r"No module named '(?:resource|fcntl|uvloop)'|RuntimeError: Unknown runtime environment",
)
def _platform_unsupported(case: Case) -> Cause:
    if "fopenmp" in case.match[0]:
        fix = Fix("Do without it on macOS, where it has no GPU kernels, or build with Homebrew's llvm and libomp")
        return Cause("The package is not made for macOS, whose compiler has no OpenMP", [fix])
    fix = Fix("Use Linux or WSL 2, with a CUDA build of PyTorch. vLLM's other devices need VLLM_TARGET_DEVICE")
    return Cause("The package needs Linux with a GPU that it knows", [fix])


@rule(
    "path-too-long",
    "Python",
    r"Filename too long|filename or extension is too long",
    r"Windows Long Path support|Cannot open compiler generated file",
)
def _path_too_long(case: Case) -> Cause:
    fix = Fix("Turn on LongPathsEnabled, and build in a short folder", ["git config --global core.longpaths true"])
    return Cause("A path is longer than the 260 characters that Windows allows", [fix])


@rule(
    "download-failed",
    "Python",
    r"<urlopen error|urllib\.error\.\w+|ContentTooShortError|CERTIFICATE_VERIFY_FAILED|couldn't connect to 'https://",
    r"Could not resolve host|Failed to connect to github\.com|HTTPSConnectionPool\(host=",
)
def _download_failed(case: Case) -> Cause:
    why = "The setups of Triton, FlashAttention and vLLM download compilers, wheels and sources as they run."
    fix = Fix("Set HTTPS_PROXY, or fetch the file elsewhere. A 404 means that there is none for this platform")
    return Cause("A download failed", [fix], why)


@rule("no-wheel", "Python", r"E: Version '(?P<version>[^']{1,60})' for '(?P<name>[\w.+-]+)' was not found")
def _no_such_deb(case: Case) -> Cause:
    fix = Fix("Pin one of those that it has, with its `+cuda` ending", [f"apt-cache madison {case('name')}"])
    return Cause(f"apt has no version {case('version')} of {case('name')}", [fix])


@rule("cross-device-link", "Python", r"Invalid cross-device link")
def _cross_device(case: Case) -> Cause:
    fix = Fix("Put TMPDIR on the file system of pip's cache, or pass --no-cache-dir")
    return Cause("The setup renames a file from one file system to another", [fix])


@rule(
    "version-mismatch",
    "Python",
    r"compiled using NumPy 1\.x cannot be run in|numpy\.dtype size changed|_ARRAY_API not found|Numpy is not available",
)
def _numpy_two(case: Case) -> Cause:
    fix = Fix("Upgrade that package, or go back", [case.pip.install("numpy<2")])
    return Cause("A package was built for NumPy 1, and NumPy 2 is installed", [fix])


@rule(
    "python-too-old",
    "Python",
    r"unsupported operand type\(s\) for \|: '(?:type|types\.GenericAlias)'",
    r"'(?:type|ABCMeta)' object is not subscriptable",
    r"requires a different Python",
)
def _python_too_old(case: Case) -> Cause:
    return Cause("A package needs another release of Python", [Fix("Use a newer Python, or an older package")])


@rule("disk-full", "Python", r"No space left on device|Disk quota exceeded", unless=("triton-cache", "nccl-shared"))
def _disk_full(case: Case) -> Cause:
    return Cause("A disk, or /dev/shm, is full", [Fix("Free some, or move TMPDIR and HF_HOME", ["df -h"])])


@rule("system-limit", "Python", r"Too many open files")
def _too_many_files(case: Case) -> Cause:
    return Cause("The process may open no more files or sockets", [Fix("Raise the limit", ["ulimit -n 65536"])])


@rule(
    "system-limit",
    "Python",
    r"killed due to the node running low on memory|\bOOMKilled|oom[-_]kill|DefaultCPUAllocator: (?:can't|not enough)",
)
def _ram_full(case: Case) -> Cause:
    fix = Fix("Give the job more RAM, or run fewer workers. Under vLLM, lower --swap-space")
    return Cause("The machine's RAM ran out, and not the GPU's memory", [fix])


RULES = rules_in(globals())
