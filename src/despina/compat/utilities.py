"""Small helpers that Triton exports and that other projects import."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from despina.core.errors import DespinaError
from despina.language.parameters import KernelParam, annotation_text
from despina.runtime.arguments import binding
from despina.runtime.arguments.arrays import element_type
from despina.runtime.arguments.binding import parse_type, signature_entry
from despina.runtime.gpu.assembler import disassemble
from despina.runtime.jit import JITFunction

TRITON_MAX_TENSOR_NUMEL = 1 << 20

_LANGUAGE_TYPES = [
    "bool",
    "int1",
    "bfloat16",
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *(f"float{form}" for form in ("8e4nv", "8e5", "8e4b15", "8e4b8", "8e5b16", "16", "32", "64")),
]
_TORCH_TYPES = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]

type_canonicalisation_dict = {
    **{name: annotation_text(name) for name in (*_LANGUAGE_TYPES, "half", "float", "double", "int", "i1", "void")},
    **{name: annotation_text(element_type(name)) for name in _TORCH_TYPES},
    **{short: short for short in map(annotation_text, _LANGUAGE_TYPES)},
}


def canonicalize_dtype(dtype: Any) -> str:
    return type_canonicalisation_dict[str(dtype).rpartition(".")[2]]


def get_primitive_bitwidth(dtype: str) -> int:
    return parse_type(type_canonicalisation_dict[dtype]).bits


def mangle_type(arg: Any, specialize: bool = False) -> Any:
    """How a signature spells the type of a launch argument."""
    parameter = inspect.Parameter("argument", inspect.Parameter.POSITIONAL_ONLY)
    return signature_entry(binding.specialize(KernelParam(0, parameter, do_not_specialize=not specialize), arg))


def is_power_of_two(x: int) -> bool:
    return x & (x - 1) == 0


def validate_block_shape(shape: Sequence[int]) -> int:
    """The number of elements."""
    if not all(map(is_power_of_two, shape)) or math.prod(shape) > TRITON_MAX_TENSOR_NUMEL:
        raise ValueError(f"a block has power of 2 extents and at most {TRITON_MAX_TENSOR_NUMEL} elements, not {shape}")
    return math.prod(shape)


def find_paths_if(items: Any, accepts: Callable[..., bool], path: tuple[int, ...] = ()) -> list[tuple[int, ...]]:
    """The indices that lead to each accepted leaf of nested lists and tuples."""
    if not isinstance(items, (list, tuple)):
        return [path] if accepts(path, items) else []
    return [found for index, item in enumerate(items) for found in find_paths_if(item, accepts, (*path, index))]


def get_iterable_path(items: Any, path: Sequence[int]) -> Any:
    return get_iterable_path(items[path[0]], path[1:]) if path else items


def get_cache_invalidating_env_vars() -> dict[str, str]:
    """None do: every setting that changes a kernel is already part of its key."""
    return {}


def extract(file_path: str, fun: str | None = None) -> str:
    """The SASS of a cubin file."""
    with open(file_path, "rb") as file:
        return disassemble(file.read())


class InterpretedFunction(JITFunction[Any]):
    """`jit` never makes one, because every `JITFunction` can be interpreted. Projects test for the class."""


class NullAllocator:
    def __call__(self, size: int, alignment: int, stream: int | None) -> Any:
        raise DespinaError("no allocator is set, and Despina's kernels need none")


allocator: ContextVar[Any] = ContextVar("allocator", default=NullAllocator())  # noqa: B039
