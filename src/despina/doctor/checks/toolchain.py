"""The programs that compile kernels: ptxas, for Despina and for Triton, and the C compiler that Triton needs."""

from __future__ import annotations

import os
import re
import shutil
from typing import NamedTuple

from despina.core import settings
from despina.core.errors import DespinaError
from despina.doctor import processes, remedies
from despina.doctor.checks.stack import Results, Stack
from despina.doctor.environment import TRITON
from despina.doctor.findings import Finding, Fix, Row
from despina.doctor.hardware import OLDEST_SM, Gpu, Release, dotted, release_of
from despina.doctor.processes import Job, Outcome
from despina.doctor.remedies import WITHOUT_TRITON
from despina.runtime.gpu import assembler

_USUAL_TOOLKIT = "/usr/local/cuda/bin/ptxas"
_SETTINGS = ("DESPINA_TARGET", "DESPINA_DISABLE", "DESPINA_PTXAS", "TRITON_INTERPRET")


class _Ptxas(NamedTuple):
    """`refusal` is what it said of the card, if it does not know it."""

    path: str
    release: Release | None
    refusal: str

    def __str__(self) -> str:
        return f"{self.path} is of CUDA {dotted(self.release)}" if self.release else f"{self.path} does not run"

    def is_too_new(self, stack: Stack) -> bool:
        return bool(self.release and stack.hardware.cuda and self.release[0] > stack.hardware.cuda[0])

    def serves(self, stack: Stack) -> bool:
        return bool(self.release) and not self.refusal and not self.is_too_new(stack)


def check(stack: Stack) -> Results:
    programs: tuple[str, ...] = ()
    try:
        programs = assembler.candidates(settings.current())
    except DespinaError as error:
        names = [name for name in _SETTINGS[:3] if os.environ.get(name)]
        fix = Fix("Correct it, or do without", [stack.pip.unset(name) for name in names])
        evidence = [*(f"{name}={os.environ[name]}" for name in names), str(error)]
        yield Finding("invalid-setting", "broken", "Despina", "A setting of Despina is invalid", evidence, [fix])
    yield from _despinas_assembler(stack, programs)
    if stack.said(TRITON).get("has_jit"):
        for gpu in stack.hardware.kinds:
            yield from _tritons_assembler(stack, gpu, programs)
    yield from _c_compiler(stack)


def changed_settings() -> list[str]:
    return [f"{name}={os.environ[name]}" for name in _SETTINGS if os.environ.get(name)]


def _run(stack: Stack, program: str, *arguments: str) -> Outcome:
    return processes.run(Job([os.path.abspath(program), *arguments], stack.timeout))


def _ask(stack: Stack, program: str, gpu: Gpu | None) -> _Ptxas:
    version = re.search(r"release (\S+)", _run(stack, program, "--version").output)
    # It checks its options before it prints its version.
    trial = _run(stack, program, f"--gpu-name=sm_{gpu.sm}{'a' * (gpu.sm >= 90)}", "--version").output if gpu else ""
    refusal = next((" ".join(line.split()) for line in trial.splitlines() if "gpu-name" in line), "")
    return _Ptxas(program, release_of(version[1]) if version else None, refusal)


def _despinas_assembler(stack: Stack, programs: tuple[str, ...]) -> Results:
    gpu = next((gpu for gpu in stack.hardware.gpus if gpu.sm >= OLDEST_SM), None)
    passed_over = []
    for ptxas in (_ask(stack, program, gpu) for program in programs):
        if ptxas.release and ptxas.serves(stack):
            yield Row("Assembler", "ok", f"ptxas {dotted(ptxas.release)}", [ptxas.path])
            return
        passed_over.append(ptxas)
    if not gpu:
        yield Row("Assembler", "absent", "", ["no ptxas, which only a GPU would need"])
        return
    yield Row("Assembler", "ok", "driver JIT", ["Despina needs no ptxas"])
    for ptxas in passed_over[:1]:
        title = (
            "This ptxas is too new for the driver"
            if ptxas.is_too_new(stack)
            else f"This ptxas cannot assemble for {gpu.name}"
        )
        why = "Despina uses the driver's JIT instead. Whatever builds with that toolkit, as FlashInfer does, will fail."
        fix = Fix(
            "Install the CUDA toolkit of the driver's release, and put it first",
            ['export PATH="/usr/local/cuda/bin:$PATH"'],
        )
        code = "ptxas-too-new" if ptxas.is_too_new(stack) else "ptxas-too-old"
        yield Finding(code, "warning", "Assembler", title, list(filter(None, [str(ptxas), ptxas.refusal])), [fix], why)


def _tritons_assembler(stack: Stack, gpu: Gpu, others: tuple[str, ...]) -> Results:
    """Triton takes the one that a variable names, or else its own. From 3.6 it has a second one for Blackwell."""
    root = stack.environment.places["triton"]
    folders = os.pathsep.join(
        os.path.join(root, *parts, "bin") for parts in (("backends", "nvidia"), ("third_party", "cuda"))
    )
    name = "ptxas-blackwell" if gpu.sm >= 100 and shutil.which("ptxas-blackwell", path=folders) else "ptxas"
    variable = f"TRITON_{name.upper().replace('-', '_')}_PATH"
    named = shutil.which(os.environ.get(variable, ""))
    if not (program := named or shutil.which(name, path=folders)) or (ptxas := _ask(stack, program, gpu)).serves(stack):
        return
    better = next((other for other in (*others, _USUAL_TOOLKIT) if _ask(stack, other, gpu).serves(stack)), "")
    evidence = list(filter(None, [f"{variable}={named}" if named else "", str(ptxas), ptxas.refusal]))
    fixes = [remedies.newer_ptxas(stack.pip, gpu.sm, variable, better), WITHOUT_TRITON]
    if ptxas.is_too_new(stack) and ptxas.release:
        fixes[: 0 if better else 1] = [remedies.newer_driver(ptxas.release[0], stack.pip.system)]
        yield Finding(
            "ptxas-too-new", "broken", "Triton", "The driver cannot load what Triton's ptxas makes", evidence, fixes
        )
    else:
        yield Finding("ptxas-too-old", "broken", "Triton", f"Triton's ptxas does not know {gpu.name}", evidence, fixes)


def _c_compiler(stack: Stack) -> Results:
    """As Triton looks for it on Linux. Its Windows port brings a compiler."""
    environment, chosen = stack.environment, os.environ.get("CC")
    program = shutil.which(chosen) if chosen is not None else shutil.which("gcc") or shutil.which("clang")
    if program:
        version = _run(stack, program, "-dumpfullversion", "-dumpversion").output.strip()
        yield Row("C compiler", "ok", version if release_of(version) else "", [program])
    else:
        yield Row("C compiler", "absent", "", ["none found; Despina needs none"])
    if not stack.is_present(TRITON) or environment.system != "Linux":
        return
    why = "Triton builds a small C module before its first launch."
    if not program:
        evidence = [
            f"CC={chosen}, which is no program"
            if chosen is not None
            else "CC is not set, and neither gcc nor clang is on the PATH"
        ]
        fix = remedies.c_compiler() if chosen is None else Fix("Let Triton look for one", [stack.pip.unset("CC")])
        yield Finding(
            "no-c-compiler",
            stack.needs_gpu,
            "C compiler",
            "Triton will find no C compiler",
            evidence,
            [fix, WITHOUT_TRITON],
            why,
        )
    trial = program and _run(
        stack, program, "-fsyntax-only", f"-I{environment.headers}", "-include", "Python.h", "-x", "c", os.devnull
    )
    said = [line for line in trial.output.splitlines() if "error" in line][:1] if trial else []
    if trial and trial.status == 0:
        return
    if not os.path.exists(os.path.join(environment.headers, "Python.h")):
        fix = remedies.python_headers(environment.markers["python_version"])
        evidence = [f"there is no Python.h in {environment.headers}", *said]
        yield Finding(
            "no-python-headers",
            stack.needs_gpu,
            "C compiler",
            "Python's C headers are missing",
            evidence,
            [fix, WITHOUT_TRITON],
            why,
        )
    elif trial:
        title = f"{program} cannot compile a Python module"
        yield Finding(
            "no-c-compiler",
            stack.needs_gpu,
            "C compiler",
            title,
            said or [f"it {trial.ending}"],
            [remedies.c_compiler(), WITHOUT_TRITON],
            why,
        )
