"""Fixes that the examination of a machine and the reading of a log both give."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from typing import NamedTuple

from despina.doctor.findings import Fix

_PYTORCH_WHEELS = "https://download.pytorch.org/whl"
# The first CUDA release that knows each architecture, and the first driver of each major release.
FIRST_CUDA = {89: (11, 8), 90: (12, 0), 100: (12, 8), 103: (12, 9), 110: (13, 0), 120: (12, 8), 121: (12, 9)}
_FIRST_DRIVER = {11: 450, 12: 525, 13: 580}
_OLDEST_SM_OF_CUDA_13 = 75
# PyPI has only the source of these extensions, whose setup imports PyTorch. The values are what to ask pip for.
_BUILT_ON_INSTALL = {"flash-attn": "flash-attn", "transformer-engine": "transformer-engine[pytorch]"}

DESPINA_RUN = "despina run YOUR_SCRIPT.py"
WITHOUT_TRITON = Fix("Or let Despina stand in for Triton", [DESPINA_RUN])
EXAMINE = Fix("Examine the environment where it failed", ["despina doctor"])


class Pip(NamedTuple):
    """Commands that change the environment of `python`, on `system`."""

    python: str = "python"
    uses_uv: bool = False
    system: str = "Linux"

    def quote(self, word: str) -> str:
        quoted = shlex.quote(word)
        if self.system != "Windows" or quoted == word:
            return quoted
        return f'"{word}"' if set(word) & set(" <>&|^,;") else word

    def _command(self, verb: str, *words: str) -> str:
        start = ["uv", "pip", verb, "--python", self.python] if self.uses_uv else [self.python, "-m", "pip", verb]
        return " ".join(map(self.quote, [*start, *words]))

    def install(self, *words: str) -> str:
        return self._command("install", *words)

    def reinstall(self, *words: str) -> str:
        """Only these packages: otherwise pip would replace PyTorch too."""
        return self.install("--force-reinstall", "--no-deps", *words)

    def uninstall(self, *names: str) -> str:
        return self._command("uninstall", *([] if self.uses_uv else ["-y"]), *names)

    def check(self) -> str:
        return self._command("check")

    def export(self, name: str, value: str) -> str:
        return f'$env:{name} = "{value}"' if self.system == "Windows" else f"export {name}={shlex.quote(value)}"

    def unset(self, name: str) -> str:
        return f"Remove-Item Env:{name}" if self.system == "Windows" else f"unset {name}"


def wheel_index(cuda: tuple[int, int]) -> list[str]:
    return ["--index-url", f"{_PYTORCH_WHEELS}/cu{cuda[0]}{cuda[1]}"]


def pytorch_for(pip: Pip, sms: Sequence[int], driver: tuple[int, int] | None, names: Sequence[str] = ("torch",)) -> Fix:
    """A build that has code for these GPUs, and that this driver runs."""
    needed = max([FIRST_CUDA.get(sm, (13, 0) if sm > max(FIRST_CUDA) else (11, 8)) for sm in sms], default=(11, 8))
    if driver and driver[0] < 12:
        build = (11, 8)
    elif (driver and driver[0] == 12) or any(sm < _OLDEST_SM_OF_CUDA_13 for sm in sms):
        build = (12, 6)
    else:
        build = (13, 0)
    build = max(build, needed)
    text = f"Install PyTorch's build for CUDA {build[0]}.{build[1]}"
    if driver and driver[0] < build[0]:
        text += f", which needs driver {_FIRST_DRIVER[build[0]]} or newer"
    plain_names = [name.partition("=")[0] for name in names]
    return Fix(text, [pip.uninstall(*plain_names), pip.install(*names, *wheel_index(build))])


def newer_driver(major: int | None, system: str = "Linux") -> Fix:
    first = _FIRST_DRIVER.get(major or 0)
    text = f"Install NVIDIA's driver {first} or newer" if first else "Install NVIDIA's current driver"
    if system == "Windows":
        return Fix(text)
    version = f" nvidia:{first}" if first else ""
    return Fix(
        f"{text} (on the host, if this is a container), and reboot. On Ubuntu",
        [f"sudo ubuntu-drivers install{version}"],
    )


def driver_fault(status: str) -> tuple[str, Fix]:
    """What a `CUresult` from starting the driver means."""
    reboot = Fix("Reboot, so that the module of the installed driver is loaded", ["sudo reboot"])
    fabric = Fix("Start the fabric manager, of the driver's version", ["sudo systemctl restart nvidia-fabricmanager"])
    compat = Fix(
        "Take the `compat` folder off LD_LIBRARY_PATH and out of /etc/ld.so.conf.d", ["ldconfig -p | grep libcuda.so"]
    )
    stubs = Fix("Take the `stubs` folder off LD_LIBRARY_PATH", ["echo $LD_LIBRARY_PATH"])
    reload = Fix(
        "Look for Xid errors, then reload the driver or reboot",
        ["sudo dmesg | grep -i -e xid -e nvrm", "sudo rmmod nvidia_uvm && sudo modprobe nvidia_uvm"],
    )
    return {
        "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": (
            "The driver's library and its kernel module are of different versions",
            reboot,
        ),
        "CUDA_ERROR_SYSTEM_NOT_READY": ("The NVSwitch fabric is not up", fabric),
        "CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE": (
            "A forward-compatibility libcuda is in use, which this GPU does not support",
            compat,
        ),
        "CUDA_ERROR_STUB_LIBRARY": ("The toolkit's stub of libcuda is loaded in place of the driver", stubs),
    }.get(status, ("The CUDA driver does not start", reload))


def triton_for_platform(pip: Pip, requirement: str = "triton-windows") -> list[Fix]:
    if pip.system == "Windows":
        return [Fix("Install the Windows port, or work in WSL 2", [pip.install(requirement)]), WITHOUT_TRITON]
    return [Fix("With no NVIDIA GPU the warning is harmless. Despina runs Triton kernels on the CPU", [DESPINA_RUN])]


def c_compiler(system: str = "Linux") -> Fix:
    if system == "Windows":
        return Fix("Install Visual Studio's Build Tools, or upgrade triton-windows, which now brings a compiler")
    return Fix("Install one. On Debian and Ubuntu", ["sudo apt-get install gcc libc6-dev"])


def python_headers(version: str) -> Fix:
    return Fix("Install them. On Debian and Ubuntu", [f"sudo apt-get install python{version or 3}-dev"])


def newer_ptxas(pip: Pip, sm: int, variable: str, found: str = "") -> Fix:
    """`found` is a ptxas of this machine that knows the card."""
    if found:
        return Fix("Point Triton at this machine's ptxas that knows the card", [pip.export(variable, found)])
    needed = "CUDA {}.{} or newer".format(*FIRST_CUDA[sm]) if sm in FIRST_CUDA else "a CUDA release that knows the card"
    return Fix(
        f"Install the toolkit of {needed}, and point Triton at it", [pip.export(variable, "/usr/local/cuda/bin/ptxas")]
    )


def install(pip: Pip, name: str) -> str:
    if name in _BUILT_ON_INSTALL:
        # pip's cache may hold a wheel that it built for an earlier PyTorch.
        return pip.install("--no-build-isolation", "--no-cache-dir", _BUILT_ON_INSTALL[name])
    return pip.install(name)


def fresh_install(pip: Pip, name: str) -> list[str]:
    if name == "transformer-engine":
        return [pip.uninstall(name, "transformer-engine-torch"), install(pip, name)]
    # Without this, its setup downloads a wheel, which may be the very one that failed.
    from_source = [pip.export("FLASH_ATTENTION_FORCE_BUILD", "TRUE")] if name == "flash-attn" else []
    return [pip.uninstall(name), *from_source, install(pip, name)]


def matching_build(pip: Pip, name: str, torch_version: str, cuda: tuple[int, int] | None) -> Fix:
    """With PyTorch held where it is, pip has to choose the release that was built for it."""
    if name in _BUILT_ON_INSTALL:
        return Fix(f"Build {name} again, against the PyTorch that is installed", fresh_install(pip, name))
    pinned = f"torch=={torch_version.partition('+')[0]}" if torch_version else "torch==YOUR_VERSION"
    index = wheel_index(cuda) if cuda and name == "xformers" else []
    return Fix(
        f"Install the {name} that was built for your PyTorch", [pip.uninstall(name), pip.install(name, pinned, *index)]
    )
