"""Find what other projects ask of Triton's API, and report what Despina lacks.

    python tools/host_api.py PACKAGE... --triton path/to/triton

Each PACKAGE is a folder of Python source, such as an unpacked wheel's `vllm`. It is parsed, and never imported.
`--triton` is the `triton` folder of the release to compare with, which is only parsed too. Two things are reported:

- Dotted names under `triton` that a file imports or reads, which that release has and Despina has not.
- Attributes of that release's kernels, autotuners, drivers and back ends that Despina's lack, and that a file which
  imports Triton reads from anything. Types are not inferred, so these are candidates to look at.

The exit status is 1 if a name or an attribute is lacking that `ABSENT` does not account for.
"""

from __future__ import annotations

import argparse
import ast
import collections
import functools
import importlib
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import despina
import despina.language as tl

_MLIR = "Triton's MLIR, which PyTorch reads only where Despina has not answered for it"
_GLUON = "it serves Helion's back end for Gluon"
_INTERPRETER = "Helion's own tests patch the inside of Triton's interpreter"
_NAMESAKE = "the projects read this from objects of other classes"
# What is left out on purpose, and why.
ABSENT = {
    "triton._C.libtriton.ir": _MLIR,
    "triton.runtime.jit.native_specialize_impl": _MLIR,
    "triton.runtime.jit.specialize_impl": _MLIR,
    "ASTSource.make_ir": _MLIR,
    **{
        f"{backend}.{name}": _MLIR
        for backend in ("BaseBackend", "CUDABackend")
        for name in ("get_module_map", "load_dialects")
    },
    "CUDABackend.get_codegen_implementation": _MLIR,
    "triton.compiler.code_generator": _GLUON,
    "triton.language.core._unwrap_iterable": _GLUON,
    "triton.tools.triton_to_gluon_translator": _GLUON,
    "triton.runtime.interpreter._patch_lang": _INTERPRETER,
    "triton.runtime.interpreter.interpreter_builder": _INTERPRETER,
    "Autotuner.best_config": "it is set by the first launch, as in Triton",
    "ASTSource.parse_options": _NAMESAKE,
    **{
        f"CudaUtils.{name}": _NAMESAKE
        for name in (
            "cuOccupancyMaxActiveClusters",
            "get_current_device",
            "get_device_capability",
            "launch",
            "set_current_device",
        )
    },
    "JITFunction.kernel": _NAMESAKE,
    "JITFunction.type": _NAMESAKE,
}


class Use(NamedTuple):
    """`guarded` is whether the project expects that the name may be missing."""

    place: str
    guarded: bool


Uses = dict[str, list[Use]]


def parse(path: Path) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(path.read_bytes(), str(path))


def imported_names(tree: ast.Module) -> Iterator[tuple[ast.stmt, str, str, str]]:
    """Each import from Triton: its statement, the name imported, the variable that it binds, and what that holds."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                if alias.name.partition(".")[0] == "triton":
                    yield node, alias.name, alias.asname or "triton", alias.name if alias.asname else "triton"
        elif isinstance(node, ast.ImportFrom):
            from_triton = not node.level and (node.module or "").partition(".")[0] == "triton"
            for alias in node.names:
                # vLLM and Inductor import these two in one module, and everywhere else from that.
                passed_on = None if node.level else {"triton": "triton", "tl": "triton.language"}.get(alias.name)
                name = f"{node.module}.{alias.name}" if from_triton else passed_on
                if name and alias.name != "*":
                    yield node, name, alias.asname or alias.name, name


def dotted(node: ast.expr, variables: dict[str, str]) -> str | None:
    if isinstance(node, ast.Attribute):
        base = dotted(node.value, variables)
        return base and f"{base}.{node.attr}"
    return variables.get(node.id) if isinstance(node, ast.Name) else None


def guarded_lines(tree: ast.Module) -> set[int]:
    """The lines in the body of a `try` with a handler, or of an `if` that tests `hasattr` or `TYPE_CHECKING`."""
    lines: set[int] = set()
    for node in ast.walk(tree):
        tests = isinstance(node, ast.If) and any(
            word in ast.unparse(node.test) for word in ("hasattr", "TYPE_CHECKING")
        )
        if tests or (isinstance(node, ast.Try) and node.handlers):
            lines.update(range(node.body[0].lineno, node.body[-1].end_lineno + 1))
    return lines


def scan(packages: list[Path]) -> tuple[Uses, Uses]:
    """The dotted names that are used, and the attributes that are read from anything but `self` or Triton's modules."""
    names: Uses = collections.defaultdict(list)
    attributes: Uses = collections.defaultdict(list)
    for package in packages:
        for path in sorted(package.rglob("*.py")):
            if b"triton" not in path.read_bytes():
                continue
            try:
                tree = parse(path)
            except SyntaxError as error:
                print(f"skipped, as this Python cannot parse it: {error}", file=sys.stderr)
                continue
            imports = list(imported_names(tree))
            if not imports:
                continue
            variables, guarded = {variable: value for _, _, variable, value in imports}, guarded_lines(tree)
            found = [(names, name, node.lineno) for node, name, _, _ in imports]
            for node in ast.walk(tree):
                if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
                    if name := dotted(node, variables):
                        found.append((names, name, node.lineno))
                    elif getattr(node.value, "id", None) != "self":
                        found.append((attributes, node.attr, node.lineno))
            for uses, name, line in found:
                uses[name].append(Use(f"{path.relative_to(package.parent)}:{line}", line in guarded))
    return names, attributes


def first_missing(name: str) -> str | None:
    """The shortest start of a dotted name that Despina cannot give."""
    parts = name.split(".")
    value: Any = importlib.import_module("triton")
    for count, part in enumerate(parts[1:], 2):
        start = ".".join(parts[:count])
        try:
            # `triton.runtime.driver` is both a module and an object, and a name may be read from either.
            owners = (value, sys.modules.get(start.rpartition(".")[0]))
            owner = next((each for each in owners if each is not None and hasattr(each, part)), None)
            if owner is None and not isinstance(value, ModuleType):
                return start
            value = importlib.import_module(start) if owner is None else getattr(owner, part)
        except ImportError:
            return start
        except (despina.DespinaError, RuntimeError):
            # The name is there, and this machine lacks the tool or the GPU that it describes.
            return None
    return None


class Release:
    """A release of Triton, as source."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def may_have(self, name: str) -> bool:
        """Whether this is one of its modules, or a word that it binds in the nearest package above."""
        *parents, last = name.split(".")[1:]
        place = self._root.joinpath(*parents)
        if (place / last).is_dir() or (place / f"{last}.py").is_file():
            return True
        while not (place.is_dir() or place.with_suffix(".py").is_file()):
            place = place.parent
        # What is under `_C` is compiled, so there is nothing to read.
        return "_C" in parents or last in _bound_in(
            place / "__init__.py" if place.is_dir() else place.with_suffix(".py")
        )

    def attributes_of(self, file: str, classes: str) -> set[str]:
        found = set()
        for definition in parse(self._root / file).body:
            if isinstance(definition, ast.ClassDef) and definition.name in classes.split():
                for node in definition.body:
                    found.add(getattr(node, "name", None) or getattr(getattr(node, "target", None), "id", "__"))
                for node in ast.walk(definition):
                    if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self":
                        found.add(node.attr)
        return {name for name in found if not name.startswith("__")}


@functools.cache
def _bound_in(path: Path) -> set[str]:
    names = set()
    for node in ast.walk(parse(path)) if path.is_file() else ():
        if isinstance(node, (ast.FunctionDef, ast.ClassDef, ast.alias)):
            names.add(getattr(node, "asname", None) or node.name)
        elif isinstance(node, (ast.Name, ast.Attribute)) and isinstance(node.ctx, ast.Store):
            names.add(node.id if isinstance(node, ast.Name) else node.attr)
    return names


@despina.jit
def _kernel(out):
    tl.store(out, 1)


def specimens() -> Iterator[tuple[str, str, Any]]:
    """A file of Triton, a class in it with its bases, and Despina's object of that class."""
    triton = importlib.import_module("triton")
    target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
    compiled = triton.compile(triton.compiler.ASTSource(_kernel, {"out": "*i32"}), target)
    backend = triton.compiler.make_backend(target)
    yield "runtime/jit.py", "JITFunction JITCallable KernelInterface", _kernel
    yield "runtime/jit.py", "KernelParam", _kernel.params[0]
    yield "runtime/autotuner.py", "Autotuner", triton.autotune([triton.Config({})], [])(_kernel)
    yield "runtime/autotuner.py", "Heuristics", triton.heuristics({})(_kernel)
    yield "runtime/autotuner.py", "Config", triton.Config({})
    yield "compiler/compiler.py", "CompiledKernel", compiled
    yield "compiler/compiler.py", "ASTSource", compiled.src
    yield "backends/compiler.py", "BaseBackend", backend
    yield "backends/nvidia/compiler.py", "CUDABackend", backend
    yield "backends/nvidia/compiler.py", "CUDAOptions", backend.parse_options({})
    yield "backends/nvidia/driver.py", "CudaDriver", triton.runtime.driver.active
    yield "backends/nvidia/driver.py", "CudaUtils", triton.runtime.driver.active.utils


def lacking(packages: list[Path], release: Release) -> Uses:
    names, attributes = scan(packages)
    missing: Uses = collections.defaultdict(list)
    for name, uses in names.items():
        if (start := first_missing(name)) and release.may_have(start):
            missing[start] += uses
    for file, classes, specimen in specimens():
        for attribute in release.attributes_of(file, classes) & attributes.keys() - set(dir(specimen)):
            missing[f"{classes.split()[0]}.{attribute}"] = attributes[attribute]
    return missing


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("packages", type=Path, nargs="+", metavar="PACKAGE")
    parser.add_argument("--triton", type=Path, required=True, help="the `triton` folder of a release")
    arguments = parser.parse_args()
    for folder in (*arguments.packages, arguments.triton / "runtime"):
        if not folder.is_dir():
            parser.error(f"{folder} is not a folder; unpack a wheel, and name the package inside it")
    despina.install()
    missing = lacking([package.resolve() for package in arguments.packages], Release(arguments.triton))
    unexplained = sorted(name for name in missing if name not in ABSENT)
    for name in sorted(missing.keys() - unexplained):
        print(f"absent   {name}: {ABSENT[name]}")
    for name in unexplained:
        uses = sorted(set(missing[name]), key=lambda use: (use.guarded, use.place))
        places = ", ".join(use.place + (" (guarded)" if use.guarded else "") for use in uses[:3])
        print(f"MISSING  {name}: {places}" + (f" and {len(uses) - 3} more" if len(uses) > 3 else ""))
    return int(bool(unexplained))


if __name__ == "__main__":
    sys.exit(main())
