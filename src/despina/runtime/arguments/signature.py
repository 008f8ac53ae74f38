"""A kernel with its arguments' types spelled out, which is how callers compile one without launching it."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from despina.language.arguments import Argument, ConstantArgument, DescriptorArgument, ScalarArgument, TupleArgument
from despina.language.constants import constexpr
from despina.runtime import cache
from despina.runtime.arguments.binding import argument_key, leaves, parse_type, signature_entry
from despina.runtime.errors import ArgumentError

Path = tuple[int, ...]
_DIVISIBILITY = "tt.divisibility"


@dataclass(frozen=True)
class GPUTarget:
    """A target as Triton's callers name it. The interpreter has the `backend` "cpu"."""

    backend: str
    arch: int | str
    warp_size: int


class ASTSource:
    """`signature` has a type for each parameter's name; `constexprs` and `attrs` are keyed by name or by path.

    A path is the parameter's index, followed by the indices of an item inside nested tuples.
    """

    def __init__(
        self,
        fn: Any,
        signature: Mapping[str, Any],
        constexprs: Mapping[Any, Any] | None = None,
        attrs: Mapping[Any, Any] | None = None,
    ) -> None:
        if not all(isinstance(name, str) for name in signature):
            raise ArgumentError("the keys of a signature are the names of the kernel's parameters")
        self.fn, self.name, self.signature = fn, fn.__name__, signature
        self.constants = {self._path(key): value for key, value in (constexprs or {}).items()}
        self.attrs = {self._path(key): value for key, value in (attrs or {}).items()}

    @classmethod
    def describing(cls, kernel: Any, arguments: Sequence[Argument]) -> ASTSource:
        signature = dict(zip(kernel.arg_names, map(signature_entry, arguments)))
        constants, attrs = {}, {}
        for path, leaf in leaves(arguments):
            if isinstance(leaf, ConstantArgument):
                constants[path] = leaf.value
            elif isinstance(leaf, ScalarArgument) and leaf.divisor > 1:
                attrs[path] = [[_DIVISIBILITY, leaf.divisor]]
        return cls(kernel, signature, constants, attrs)

    def _path(self, key: str | int | Path) -> Path:
        if not isinstance(key, str):
            return (key,) if isinstance(key, int) else tuple(key)
        if key not in self.fn.arg_names:
            raise ArgumentError(f"`{self.name}` has no parameter `{key}`; it has {', '.join(self.fn.arg_names)}")
        return (self.fn.arg_names.index(key),)

    def hash(self) -> str:
        return cache.key_of(self.fn.cache_key, list(map(argument_key, self.arguments())))

    def arguments(self) -> tuple[Argument, ...]:
        return tuple(self._argument((param.num,), self.signature.get(param.name)) for param in self.fn.params)

    def _argument(self, path: Path, entry: Any) -> Argument:
        param = self.fn.params[path[0]]
        if path in self.constants:
            value = self.constants[path]
            is_one = type(value) is int and value == 1 and not param.is_constexpr
            return ConstantArgument(value.value if isinstance(value, constexpr) else value, constexpr=not is_one)
        if isinstance(entry, (tuple, list)):
            items = tuple(self._argument((*path, index), item) for index, item in enumerate(entry))
            return TupleArgument(items, getattr(entry, "_fields", None))
        if entry in (None, "constexpr"):
            if param.has_default and len(path) == 1:
                return ConstantArgument(param.default)
            raise ArgumentError(f"`{param.name}` of `{self.name}` needs a type in the signature, or a constant value")
        try:
            if descriptor := re.fullmatch(r"tensordesc<(\w+)(\[[\d, ]+\])>", entry):
                block_shape = tuple(json.loads(descriptor[2]))
                return DescriptorArgument(parse_type(descriptor[1]), block_shape, (1,) * len(block_shape))
            return ScalarArgument(parse_type(entry), dict(self.attrs.get(path, ())).get(_DIVISIBILITY, 1))
        except ValueError:
            raise ArgumentError(
                f"the signature gives `{param.name}` the type {entry!r}, which is none; types are spelled like "
                '"i32", "fp32", "*bf16", "tensordesc<fp16[64, 64]>" and "constexpr"'
            ) from None
