"""Adapters for the places where `torch.compile` relies on Triton's insides. One whose place has moved warns."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any

from despina.core import settings
from despina.core.errors import DespinaError
from despina.language.constants import constexpr
from despina.language.source import SourceFunction
from despina.runtime.ahead import resolve_target
from despina.runtime.arguments.arrays import MockTensor
from despina.runtime.arguments.binding import slot_types, specialize
from despina.runtime.autotune.autotuner import Autotuner
from despina.runtime.errors import warn
from despina.runtime.jit import JITFunction
from despina.runtime.options import parse_options
from despina.runtime.variant import Variant

# What a symbolic size stands for: no value that a kernel is specialised on.
_ANY_SIZE = 2


def _has(module: ModuleType, *names: str, otherwise: str) -> bool:
    """Whether the module has one of these dotted names. `otherwise` says what is lost if it has none."""
    for name in names:
        with contextlib.suppress(AttributeError):
            operator.attrgetter(name)(module)
            return True
    _warn_of_move(f"{module.__name__}.{names[0]}", otherwise)
    return False


def _warn_of_move(name: str, consequence: str) -> None:
    version = getattr(sys.modules.get("torch"), "__version__", "")
    warn(f"PyTorch {version} has no `{name}`, which Despina adapts, so {consequence}; update Despina, or report this")


def _is_tensor(value: Any) -> bool:
    """True of PyTorch's tensors and of Inductor's, neither of which has data while a graph is traced."""
    return any(base.__name__ in ("Tensor", "TensorBox") for base in type(value).__mro__)


def _stand_in(value: Any) -> Any:
    if _is_tensor(value):
        return MockTensor(value.dtype)
    return _ANY_SIZE if type(value).__module__.partition(".")[0] in ("torch", "sympy") else value


def written_tensors(kernel: Any, given: Mapping[str, Any], descriptors: Mapping[str, Any]) -> list[str] | None:
    """The names of the tensors that a kernel may write, or None if that cannot be told."""
    from despina.runtime.accesses import accesses_of

    if descriptors:
        return None
    configs = [config.kwargs for config in kernel.configs] if isinstance(kernel, Autotuner) else [{}]
    function = kernel.fn if isinstance(kernel, Autotuner) else kernel
    options, target = parse_options({}, settings.current()), resolve_target(None)
    written: set[str | None] = set()
    for config in {repr(config): config for config in configs}.values():
        values = {**given, **config}
        try:
            arguments = tuple(specialize(p, _stand_in(values.get(p.name, p.default))) for p in function.params)
            accesses = accesses_of(Variant(function, arguments, options, target).build_ir())
        except DespinaError:
            return None
        owners = [name for name, each in zip(function.arg_names, arguments) for kind in slot_types([each]) if kind]
        written.update(None if index is None else owners[index] for index in accesses.written)
    return None if None in written else [name for name in given if name in written and _is_tensor(given[name])]


def _adapt_mutation_analysis(module: ModuleType) -> None:
    """PyTorch reads Triton's IR to learn what a kernel writes. Here it asks Despina."""

    def as_accesses(written: list[str], given: Mapping[str, Any]) -> Any:
        from torch._inductor.dependencies import ReadWrites, StarDep
        from torch.utils._ordered_set import OrderedSet

        read = [name for name, value in given.items() if _is_tensor(value)]
        reads, writes = (OrderedSet(map(StarDep, names)) for names in (read, written))
        return module.TensorAccesses(ReadWrites(reads, writes, OrderedSet()), can_fuse_epilogue=False)

    def replace(name: str, convert: Callable[[list[str], Mapping[str, Any]], Any]) -> None:
        original = getattr(module, name, None)

        def identify(kernel: Any, kwargs: Mapping[str, Any], *rest: Any, **keywords: Any) -> Any:
            written = written_tensors(kernel, kwargs, next(iter((*rest, *keywords.values())), {}))
            assert original is not None
            return original(kernel, kwargs, *rest, **keywords) if written is None else convert(written, kwargs)

        if original is not None:
            setattr(module, name, identify)

    # PyTorch's releases have one or the other.
    names = "identify_accessed_tensors", "identify_mutated_tensors"
    if _has(module, *names, otherwise="`torch.compile` may assume that your kernels write all their tensors"):
        replace(names[0], as_accesses)
        replace(names[1], lambda written, given: written)


def _globals_of(kernel: SourceFunction, seen: set[str]) -> Iterator[tuple[str, Any]]:
    for name in kernel.fn.__code__.co_names:
        if name not in seen and name in kernel.fn.__globals__:
            seen.add(name)
            value = kernel.fn.__globals__[name]
            yield name, value
            if isinstance(value, JITFunction):
                yield from _globals_of(value, seen)


def _import_line(name: str, value: Any) -> str:
    """Empty unless `value` is one of Despina's own modules, functions or types."""
    if isinstance(value, ModuleType):
        return f"import {value.__name__} as {name}" if value.__name__.startswith("despina") else ""
    home = getattr(value, "__module__", None) or ""
    if not home.startswith("despina.") or isinstance(value, (constexpr, JITFunction)):
        return ""
    if type(value).__module__ == "despina.core.dtypes":
        return f"{name} = {value!r}"
    # A function that a factory made has the factory's module, and is exported by a package above that.
    own_name = getattr(value, "__name__", name)
    while home and getattr(sys.modules.get(home), own_name, None) is not value:
        home = home.rpartition(".")[0]
    return f"from {home} import {own_name} as {name}" if home else ""


def _adapt_source_copy(module: ModuleType) -> None:
    """Inductor copies a kernel's source, and imports for it only the names whose module begins with "triton"."""
    name = "user_defined_triton_kernel_transitive_closure_source_code"
    if not _has(module, name, otherwise="Inductor's copy of a kernel may lack the names that it imported"):
        return
    original = getattr(module, name)

    @functools.wraps(original)
    def copy_source(kernel: Any, *args: Any, **kwargs: Any) -> str:
        source: str = original(kernel, *args, **kwargs)
        source = re.sub(rf"(?m)^(\w+): {constexpr.__module__}\.constexpr =", r"\1: tl.constexpr =", source)
        lines = [_import_line(*item) for item in _globals_of(kernel, {"tl", "triton"})]
        return "\n".join([source, *filter(None, lines), ""])

    setattr(module, name, copy_source)


def _refuse_compiled_launchers(module: ModuleType) -> None:
    """Inductor's C++ launches a saved cubin with Triton's parameters and block size, which are not always ours."""

    def save_gpu_kernel(*args: Any, **kwargs: Any) -> None:
        raise DespinaError(
            "AOTInductor and `cpp_wrapper` launch kernels from C++ as Triton lays them out, and cannot launch ours\n"
            "  Fix: use `torch.compile` with its Python wrapper, or export the model with Triton itself"
        )

    consequence = "AOTInductor and `cpp_wrapper`, which cannot launch Despina's kernels, are not refused"
    if _has(module, "CachingAutotuner.save_gpu_kernel", otherwise=consequence):
        module.CachingAutotuner.save_gpu_kernel = save_gpu_kernel


def _check_modules(inductor: ModuleType) -> None:
    """An adapter runs when its module is imported, so it could not itself notice that the module is gone."""
    root = os.path.dirname(inductor.__path__[0])
    for name in ADAPTERS:
        folders = name.split(".")[1:-1]
        if folders and not PathFinder.find_spec(name, [os.path.join(root, *folders)]):
            _warn_of_move(name, "`torch.compile` may not work with its kernels")


ADAPTERS: dict[str, Callable[[ModuleType], None]] = {
    "torch._higher_order_ops.triton_kernel_wrap": _adapt_mutation_analysis,
    "torch._inductor": _check_modules,
    "torch._inductor.codegen.wrapper": _adapt_source_copy,
    "torch._inductor.runtime.triton_heuristics": _refuse_compiled_launchers,
}
