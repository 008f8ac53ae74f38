"""The import hook that supplies `triton` and everything under it."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import despina
from despina.compat import SITE, pytorch
from despina.compat.names import ASSEMBLED, LANGUAGE_LEVEL, OUT_OF_SCOPE, SAME_MODULES
from despina.core.dtypes import DType


class _Loader:
    def __init__(self, execute: Callable[[ModuleType], None]) -> None:
        self.exec_module = execute

    def create_module(self, spec: ModuleSpec) -> None:
        return None


class _Finder:
    """It comes before every other finder, so that no part of a real Triton is ever mixed in."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name == "triton":
            return importlib.util.spec_from_file_location(name, os.path.join(SITE, "triton", "__init__.py"))
        if name in pytorch.ADAPTERS:
            return _adapted(name, path)
        if not name.startswith("triton."):
            return None
        execute = _provider(name)
        if execute is None:
            return None
        loader: Any = _Loader(execute)
        return ModuleSpec(name, loader, origin="despina", is_package=True)


_FINDER = _Finder()


def register() -> None:
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
        for name, adapt in pytorch.ADAPTERS.items():
            if name in sys.modules:
                adapt(sys.modules[name])


def _adapted(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    """A module of PyTorch, loaded as usual and then adapted."""
    spec = PathFinder.find_spec(name, path)
    if spec is not None and spec.loader is not None:
        execute = spec.loader.exec_module

        def execute_and_adapt(module: ModuleType) -> None:
            execute(module)
            pytorch.ADAPTERS[name](module)

        vars(spec.loader)["exec_module"] = execute_and_adapt
    return spec


def _provider(name: str) -> Callable[[ModuleType], None] | None:
    if name in ASSEMBLED:
        return populate
    if name in SAME_MODULES:
        return _replacement(SAME_MODULES[name])
    if _is_under(name, "triton.language") and _exists(own := "despina" + name.removeprefix("triton")):
        return _replacement(own)
    if any(_is_under(name, root) for root in OUT_OF_SCOPE):
        from despina.compat.out_of_scope import populate_refusing

        return populate_refusing
    return None


def _is_under(name: str, package: str) -> bool:
    return f"{name}.".startswith(f"{package}.")


def _exists(name: str) -> bool:
    try:
        return name in sys.modules or importlib.util.find_spec(name) is not None
    except ModuleNotFoundError:
        return False


def _replacement(own: str) -> Callable[[ModuleType], None]:
    """An import gives whatever `sys.modules` holds after the module has run, so the real one keeps its own spec."""

    def replace(module: ModuleType) -> None:
        real = sys.modules[module.__name__] = importlib.import_module(own)
        # Some projects run the spec themselves, and keep the module that they made from it.
        vars(module)["__getattr__"] = functools.partial(getattr, real)

    return replace


def populate(module: ModuleType) -> None:
    """Give a module the names that `ASSEMBLED` lists for it. Its submodules are imported when they are first read."""
    name = module.__name__

    def import_submodule(attribute: str) -> ModuleType:
        if attribute.startswith("__") or _provider(f"{name}.{attribute}") is None:
            raise AttributeError(f"module {name!r} has no attribute {attribute!r} (it is provided by Despina)")
        return importlib.import_module(f"{name}.{attribute}")

    vars(module)["__getattr__"] = import_submodule
    if name == "triton":
        vars(module).update(__version__=LANGUAGE_LEVEL, __despina__=despina.__version__)
        # PyTorch Inductor writes a constexpr dtype into generated code as its `repr`.
        DType.known_in = "triton.language"
    for source, entries in ASSEMBLED[name].items():
        origin = importlib.import_module(source)
        for entry in entries.split():
            public, _, own = entry.partition("=")
            # Importing a submodule later would overwrite an attribute of the same name, as with `runtime.driver`.
            if f"{name}.{public}" in ASSEMBLED:
                importlib.import_module(f"{name}.{public}")
            setattr(module, public, getattr(origin, own or public))
