"""The facts about a Python environment: its packages, what they require, and what happens when they are imported."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from despina.core.errors import DespinaError
from despina.core.workers import cores
from despina.doctor import processes
from despina.doctor.probes import interpreter
from despina.doctor.processes import Job, Outcome
from despina.doctor.remedies import Pip


class Component(NamedTuple):
    """`distributions` are the names that it is published under. `modules` are it and the parts that load its code."""

    layer: str
    distributions: tuple[str, ...]
    modules: tuple[str, ...]

    @property
    def module(self) -> str:
        return self.modules[0]


_TRITONS = ("triton", "pytorch-triton", "triton-windows", "pytorch-triton-rocm", "triton-rocm", "triton-nightly")
PYTORCH = Component("PyTorch", ("torch",), ("torch",))
TRITON = Component("Triton", _TRITONS, ("triton", "triton.language", "triton.compiler"))
XFORMERS = Component("xFormers", ("xformers",), ("xformers", "xformers.ops"))
FRAMEWORKS = (
    XFORMERS,
    Component("FlashInfer", ("flashinfer-python", "flashinfer"), ("flashinfer",)),
    Component("TransformerEngine", ("transformer-engine",), ("transformer_engine", "transformer_engine.pytorch")),
    Component("vLLM", ("vllm",), ("vllm", "vllm._C")),
    Component("SGLang", ("sglang",), ("sglang", "sgl_kernel")),
)
COMPONENTS = (PYTORCH, TRITON, *FRAMEWORKS)


class Package(NamedTuple):
    name: str
    version: str
    requires: Sequence[str]
    folder: str

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    @property
    def pin(self) -> str:
        """A requirement for this very release."""
        return f"{self.name}=={self.version.partition('+')[0]}"


class Demand(NamedTuple):
    """A line of `owner`'s metadata. It does not apply if its marker names another platform."""

    owner: Package
    requirement: Requirement
    applies: bool

    @property
    def name(self) -> str:
        return canonicalize_name(self.requirement.name)

    def __str__(self) -> str:
        return f"{self.owner} requires {self.requirement.name}{self.requirement.specifier}"


@dataclass
class Environment:
    """`places` has the folder or file of each module that can be found, and `imports` the attempt to import it."""

    python: str
    markers: dict[str, str]
    packages: dict[str, Package]
    places: Mapping[str, str]
    headers: str
    imports: dict[str, Outcome] = field(default_factory=dict)
    system_libraries: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @property
    def system(self) -> str:
        return self.markers["platform_system"]

    @functools.cached_property
    def pip(self) -> Pip:
        on_path = self.python in (shutil.which("python"), shutil.which("python3"))
        uses_uv = "pip" not in self.places and bool(shutil.which("uv"))
        return Pip(os.path.basename(self.python) if on_path and not uses_uv else self.python, uses_uv, self.system)

    def installed(self, component: Component) -> list[Package]:
        return [self.packages[name] for name in component.distributions if name in self.packages]

    def version(self, component: Component) -> str:
        attempt, packages = self.imports.get(component.module), self.installed(component)
        imported = attempt.answers.get("version") if attempt else None
        # Only the module's version has PyTorch's `+cu130`.
        return (
            imported if imported and (component is PYTORCH or not packages) else packages[0].version if packages else ""
        )

    def imports_well(self, component: Component) -> bool:
        return component.module in self.imports and bool(self.imports[component.module].answers.get("imported"))

    @functools.cached_property
    def demands(self) -> list[Demand]:
        return [demand for package in self.packages.values() for demand in self._demands_of(package)]

    def _demands_of(self, package: Package) -> Iterator[Demand]:
        for line in package.requires:
            # pip tolerates requirements and markers that the standard does not.
            with contextlib.suppress(ValueError, KeyError):
                requirement = Requirement(line)
                marker = requirement.marker
                if not marker or "extra" not in str(marker):
                    yield Demand(package, requirement, not marker or marker.evaluate(self.markers))


def interpreter_at(given: str) -> str:
    """From a command, a file or an environment's folder. Links stay, as they are what makes an environment."""
    inside = [os.path.join(given, *parts) for parts in (("bin", "python"), ("Scripts", "python.exe"), ("python.exe",))]
    if found := next(filter(None, map(shutil.which, inside if os.path.isdir(given) else [given])), None):
        return os.path.abspath(found)
    raise DespinaError(f"there is no Python at {given!r}; give an interpreter, or a virtual environment's folder")


def survey(python: str, timeout: float, progress: Callable[[str], None]) -> Environment:
    def job(question: str, *arguments: str, limit: float = timeout) -> Job:
        return Job([python, interpreter.__file__, question, str(limit), *arguments], limit)

    progress("Reading the packages' metadata")
    outcome = processes.run(job("environment", *(component.module for component in COMPONENTS), limit=max(timeout, 60)))
    if "packages" not in (facts := outcome.answers):
        said = "".join(f"\n  {line}" for line in outcome.output.splitlines()[-5:])
        raise DespinaError(f"{python} is not a working Python 3.8 or newer: it {outcome.ending}{said}")
    # Of two installations, the one that is earlier on the path counts.
    packages = {canonicalize_name(fields[0]): Package(*fields) for fields in reversed(facts.pop("packages"))}
    environment = Environment(python, packages=dict(sorted(packages.items())), **facts)
    present = [
        component
        for component in COMPONENTS
        if component.module in environment.places or environment.installed(component)
    ]
    jobs = {component.module: job("import", *component.modules) for component in present}
    jobs["libraries"] = job("libraries")
    progress(f"Importing {', '.join(component.layer for component in present)}")
    environment.imports = dict(processes.run_all(jobs, max(2, cores())))
    environment.system_libraries = environment.imports.pop("libraries").answers.get("libraries", {})
    return environment
