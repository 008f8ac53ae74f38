"""From PTX to a function on a card: with a `ptxas` whose output the driver loads, or else with the driver's JIT."""

from __future__ import annotations

import functools
import os
import re
import shutil
import sys
from typing import Any, NamedTuple

from despina.compiler.lowered import LoweredKernel
from despina.core.settings import Settings
from despina.core.targets import Target
from despina.runtime import cache
from despina.runtime.errors import AssemblerError
from despina.runtime.gpu import cuda

_LOG_BYTES = 1 << 16
_SHARED_WITHOUT_OPT_IN = 48 * 1024
# What a ptxas says when it is too old for this PTX or this GPU.
_TOO_OLD = re.compile(r"Unsupported \.version|not defined for option 'gpu-name'|Unsupported \.target")
_OCCUPANCY_HINT = re.compile(r"^\.minnctapersm \d+$", re.MULTILINE)
_MAX_REGISTERS = 255
# Stores and loads together. So few stay in L1, and cost less than a block that no longer fits.
_TOLERATED_SPILL_BYTES = 256
_WHEEL_FOLDERS = (("nvidia", "cu13", "bin"), ("nvidia", "cuda_nvcc", "bin"))


class Assembly(NamedTuple):
    """`assembler` is the path of a ptxas, or "driver", in which case there is no `cubin`.

    The driver writes no log for PTX that it has cached, so it is asked for the `usage`: registers and local bytes.
    """

    assembler: str
    log: str
    cubin: bytes = b""
    usage: tuple[int, int] | None = None

    @property
    def performance_messages(self) -> list[str]:
        """ptxas reports serialised wgmma and an ignored `setmaxnreg` as mere information."""
        return [line.strip() for line in self.log.splitlines() if re.search(r"\bC75\d\d\b", line)]

    @property
    def spilled_bytes(self) -> tuple[int, int]:
        """What each thread's code stores to local memory for want of registers, and what it loads back."""
        match = re.search(r"(\d+) bytes spill stores, (\d+) bytes spill loads", self.log)
        return (int(match[1]), int(match[2])) if match else (0, 0)

    @property
    def registers(self) -> int:
        match = re.search(r"[Uu]sed (\d+) registers", self.log)
        return self.usage[0] if self.usage else int(match[1]) if match else 0

    @property
    def troubles(self) -> tuple[int, int]:
        """Orders the assemblies of one kernel, the better first."""
        # Each spilled byte is stored and loaded at least once.
        return len(self.performance_messages), 2 * self.usage[1] if self.usage else sum(self.spilled_bytes)

    @property
    def is_troubled(self) -> bool:
        return self.troubles > (0, _TOLERATED_SPILL_BYTES)


class LoadedFunction(NamedTuple):
    """Modules are never unloaded, because a CUDA graph may outlive every reference to its kernels."""

    module: Any
    handle: Any
    registers: int
    local_bytes: int
    max_threads: int
    assembly: Assembly


def candidates(settings: Settings) -> tuple[str, ...]:
    """Every ptxas that may be used, the preferred one first."""
    if settings.ptxas.lower() == "none":
        return ()
    if settings.ptxas:
        if not (found := shutil.which(settings.ptxas)):
            raise AssemblerError(f"DESPINA_PTXAS is {settings.ptxas!r}, which is no program; give a path, or 'none'")
        return (found,)
    return _search(*(os.environ.get(name, "") for name in ("TRITON_PTXAS_PATH", "PATH", "CUDA_HOME", "CUDA_PATH")))


@functools.cache
def _search(named: str, path: str, *toolkits: str) -> tuple[str, ...]:
    folders = [path, *(os.path.join(toolkit, "bin") for toolkit in toolkits if toolkit)]
    folders += [os.path.join(entry, *parts) for entry in sys.path for parts in _WHEEL_FOLDERS]
    found = [shutil.which(named), *(shutil.which("ptxas", path=folder) for folder in folders)]
    return tuple(dict.fromkeys(program for program in found if program))


def _execute(*command: str) -> tuple[int, str]:
    import subprocess

    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        return 1, str(error)
    return done.returncode, done.stdout + done.stderr


@functools.cache
def release_of(program: str) -> tuple[int, int] | None:
    match = re.search(r"release (\d+)\.(\d+)", _execute(program, "--version")[1])
    return (int(match[1]), int(match[2])) if match else None


def machine_of(target: Target, gpu_sm: int | None = None) -> str:
    """The architecture to assemble for. PTX without an "a" is assembled for the card that will run it."""
    return target.arch if target.arch.endswith("a") else f"sm_{gpu_sm or target.sm}"


def assemble(ptx: str, machine: str, settings: Settings) -> Assembly | None:
    """None if no ptxas here is compatible. This needs no GPU."""
    programs = candidates(settings)
    if not programs:
        return None
    # A driver loads the cubins of every toolkit up to its own major release.
    newest = cuda.driver_version() // 1000
    stamps = [(program, (status := os.stat(program)).st_size, status.st_mtime_ns) for program in programs]
    name = cache.key_of(ptx, machine, newest, stamps) + ".cubin"
    if not settings.always_compile and (entry := cache.load(settings.cache_dir, name)):
        (program, log), cubin = entry
        return Assembly(program, log, cubin) if cubin else None
    usable = (program for program in programs if (found := release_of(program)) and found[0] <= (newest or found[0]))
    assembly = next(filter(None, (_run_ptxas(program, ptx, machine) for program in usable)), None)
    if assembly and (plain := _without_failed_hint(ptx, assembly)):
        again = _run_ptxas(assembly.assembler, plain, machine)
        assembly = again if again and again.troubles < assembly.troubles else assembly
    program, log, cubin, _ = assembly or Assembly("", "")
    cache.store(settings.cache_dir, name, [program, log], cubin)
    return assembly


def _without_failed_hint(ptx: str, assembly: Assembly) -> str | None:
    """The compiler's occupancy hint rests on an estimate. Gives the PTX without it, if it may have cost a spill."""
    held_back = assembly.is_troubled and assembly.registers < _MAX_REGISTERS
    return _OCCUPANCY_HINT.sub("", ptx) if held_back and _OCCUPANCY_HINT.search(ptx) else None


def _run_ptxas(program: str, ptx: str, machine: str) -> Assembly | None:
    import tempfile

    try:
        with tempfile.TemporaryDirectory(prefix="despina-") as folder:
            source, output = os.path.join(folder, "kernel.ptx"), os.path.join(folder, "kernel.cubin")
            with open(source, "w", encoding="utf-8") as text:
                text.write(ptx)
            status, log = _execute(program, "-v", "-lineinfo", f"--gpu-name={machine}", source, "-o", output)
            if status == 0:
                with open(output, "rb") as binary:
                    return Assembly(program, log, binary.read())
    except OSError:
        # With no room for temporary files the driver's JIT still works.
        return None
    if _TOO_OLD.search(log):
        return None
    raise _refusal(program, log.replace(source, "kernel.ptx"), ptx)


def _refusal(assembler: str, log: str, ptx: str) -> AssemblerError:
    lines = ptx.splitlines()
    numbers = dict.fromkeys(int(number) for number in re.findall(r"line (\d+)", log))
    quoted = [f"  {number}: {lines[number - 1].strip()}" for number in list(numbers)[:8] if 0 < number <= len(lines)]
    remedy = "  Fix: check any inline assembly; otherwise set DESPINA_DUMP_DIR and report the PTX as a fault of Despina"
    return AssemblerError("\n".join([f"{assembler} refused the PTX:", *log.strip().splitlines()[:20], *quoted, remedy]))


def load(gpu: cuda.Device, lowered: LoweredKernel, assembly: Assembly | None) -> LoadedFunction:
    """Load a cubin, or with no `assembly` have the driver translate the PTX."""
    loaded = _load(gpu, lowered, assembly)
    if assembly is None and (plain := _without_failed_hint(lowered.ptx, loaded.assembly)):
        again = _load(gpu, lowered._replace(ptx=plain), None)
        return again if again.assembly.troubles < loaded.assembly.troubles else loaded
    return loaded


def _load(gpu: cuda.Device, lowered: LoweredKernel, assembly: Assembly | None) -> LoadedFunction:
    attributes = cuda.bindings().CUfunction_attribute
    with gpu.active():
        if assembly is None:
            module, assembly = _translate(lowered.ptx)
        else:
            module = cuda.call("cuModuleLoadData", assembly.cubin)
        handle = cuda.call("cuModuleGetFunction", module, lowered.name.encode())
        if lowered.shared_bytes > _SHARED_WITHOUT_OPT_IN:
            opt_in = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            cuda.call("cuFuncSetAttribute", handle, opt_in, lowered.shared_bytes)
        registers, local_bytes, max_threads = (
            int(cuda.call("cuFuncGetAttribute", getattr(attributes, f"CU_FUNC_ATTRIBUTE_{name}"), handle))
            for name in ("NUM_REGS", "LOCAL_SIZE_BYTES", "MAX_THREADS_PER_BLOCK")
        )
    if not assembly.cubin:
        assembly = assembly._replace(usage=(registers, local_bytes))
    return LoadedFunction(module, handle, registers, local_bytes, max_threads, assembly)


def _translate(ptx: str) -> tuple[Any, Assembly]:
    driver = cuda.bindings()
    information, errors = bytearray(_LOG_BYTES), bytearray(_LOG_BYTES)
    options = {
        "INFO_LOG_BUFFER": information,
        "INFO_LOG_BUFFER_SIZE_BYTES": _LOG_BYTES,
        "ERROR_LOG_BUFFER": errors,
        "ERROR_LOG_BUFFER_SIZE_BYTES": _LOG_BYTES,
        "LOG_VERBOSE": 1,
    }
    names = [getattr(driver.CUjit_option, f"CU_JIT_{name}") for name in options]
    status, module = driver.cuModuleLoadDataEx(ptx.encode() + b"\0", len(names), names, list(options.values()))
    log = "\n".join(bytes(text).split(b"\0")[0].decode(errors="replace") for text in (errors, information)).strip()
    if status == driver.CUresult.CUDA_ERROR_UNSUPPORTED_PTX_VERSION:
        raise AssemblerError(
            f"the driver is too old for this kernel's PTX: {log}\n"
            "  Fix: update the driver, or put a newer ptxas of the driver's major CUDA release on the PATH"
        )
    if status == driver.CUresult.CUDA_ERROR_INVALID_PTX:
        raise _refusal("the driver's JIT", log, ptx)
    if status:
        raise cuda.driver_error("cuModuleLoadDataEx", status)
    return module, Assembly("driver", log)


def disassemble(cubin: bytes) -> str:
    """The SASS of a cubin."""
    import tempfile

    program = shutil.which(os.environ.get("TRITON_NVDISASM_PATH") or "nvdisasm")
    if program is None:
        raise AssemblerError("listing SASS needs nvdisasm; put the CUDA toolkit's on the PATH")
    with tempfile.TemporaryDirectory(prefix="despina-") as folder:
        path = os.path.join(folder, "kernel.cubin")
        with open(path, "wb") as file:
            file.write(cubin)
        status, text = _execute(program, "--print-code", path)
    if status:
        raise AssemblerError(f"{program} failed: {text.strip()}")
    return text
