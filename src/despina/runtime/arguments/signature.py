"""A kernel with its arguments' types spelled out, which is how callers compile one without launching it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from despina.core.targets import Target
from despina.language.arguments import Argument, ConstantArgument, DescriptorArgument, ScalarArgument, TupleArgument
from despina.language.constants import constexpr
from despina.runtime import cache
from despina.runtime.arguments.binding import DIVISOR, argument_key, leaves, parse_type, signature_entry
from despina.runtime.errors import ArgumentError

Path = tuple[int, ...]
_DIVISIBILITY = "tt.divisibility"
# Triton does not specialise on these two properties of a descriptor, or keeps them out of its signatures.
_EXTENT_DIVISORS, _NAN_FILL = "despina.extent_divisors", "despina.nan_fill"


@dataclass(frozen=True)
class GPUTarget:
    """A target as Triton's callers name it. The interpreter has the `backend` "cpu"."""

    backend: str
    arch: int | str
    warp_size: int

    @classmethod
    def describing(cls, target: Target | None) -> GPUTarget:
        return cls("cuda", target.sm, 32) if target else cls("cpu", 0, 32)


class _NamedItems(tuple[Any, ...]):
    """Unlike a named tuple's class that is made on the spot, this can be pickled with a compiled kernel."""

    _fields: tuple[str, ...]

    def __new__(cls, items: Iterable[Any], fields: tuple[str, ...] = ()) -> _NamedItems:
        named = super().__new__(cls, items)
        named._fields = fields
        return named


def tuple_with_fields(items: Iterable[Any], fields: tuple[str, ...] | None) -> tuple[Any, ...]:
    return tuple(items) if fields is None else _NamedItems(items, fields)


def specialization_entry(argument: Argument, is_constexpr: bool) -> tuple[Any, Any]:
    """An argument as Triton's binder gives it: its type, with its value if it is constant and else with its letters.

    "D" is for a multiple of 16. A descriptor has "E" for each extent that is one, else "e", and "N" for NaN fill.
    """
    if isinstance(argument, TupleArgument):
        entries = [specialization_entry(item, is_constexpr) for item in argument.items]
        types = tuple_with_fields((kind for kind, _ in entries), argument.fields)
        return types, tuple(detail for _, detail in entries)
    if isinstance(argument, ConstantArgument):
        return "constexpr", _constant(argument, is_constexpr)
    if isinstance(argument, DescriptorArgument):
        extents = "".join("E" if divisor == DIVISOR else "e" for divisor in argument.extent_divisors)
        return signature_entry(argument), extents + ("N" if argument.nan_fill else "")
    return signature_entry(argument), "D" if argument.divisor == DIVISOR else ""


def parse_attr(desc: str) -> list[list[Any]]:
    """The attributes of an `ASTSource` that the letters of a specialisation stand for."""
    attrs: list[list[Any]] = [[_DIVISIBILITY, DIVISOR]] if "D" in desc else []
    if divisors := [DIVISOR if letter == "E" else 1 for letter in desc if letter in "Ee"]:
        attrs += [[_EXTENT_DIVISORS, divisors], [_NAN_FILL, "N" in desc]]
    return attrs


def _constant(argument: ConstantArgument, is_constexpr: bool) -> Any:
    """Outside a constexpr parameter, a bare 1 is an integer argument that was specialised."""
    is_one = type(argument.value) is int and argument.value == 1
    return constexpr(1) if is_one and argument.constexpr and not is_constexpr else argument.value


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
        signature = {name: specialization_entry(item, False)[0] for name, item in zip(kernel.arg_names, arguments)}
        constants: dict[Path, Any] = {}
        attrs: dict[Path, Any] = {}
        for path, leaf in leaves(arguments):
            if isinstance(leaf, ConstantArgument):
                constants[path] = _constant(leaf, kernel.params[path[0]].is_constexpr)
            elif isinstance(leaf, DescriptorArgument):
                attrs[path] = [[_EXTENT_DIVISORS, list(leaf.extent_divisors)], [_NAN_FILL, leaf.nan_fill]]
            elif isinstance(leaf, ScalarArgument) and leaf.divisor > 1:
                attrs[path] = [[_DIVISIBILITY, leaf.divisor]]
        return cls(kernel, signature, constants, attrs)

    @classmethod
    def of_specialization(cls, kernel: Any, specialization: Sequence[Any]) -> ASTSource:
        """From a `specialization_entry` for each parameter. Callers append more, for passes of Triton's own."""
        entries = dict(zip(kernel.arg_names, specialization))
        source = cls(kernel, {name: kind for name, (kind, _) in entries.items()})
        for index, (kind, detail) in enumerate(entries.values()):
            source._add_details((index,), kind, detail)
        return source

    def _add_details(self, path: Path, kind: Any, detail: Any) -> None:
        if isinstance(kind, tuple):
            for index, entry in enumerate(zip(kind, detail)):
                self._add_details((*path, index), *entry)
        elif kind == "constexpr":
            self.constants[path] = detail
        else:
            self.attrs[path] = parse_attr(detail or "")

    def constants_by_parameter(self) -> list[Any]:
        """None for a parameter that is not a constant."""
        return [self.constants.get((param.num,)) for param in self.fn.params]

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
        attrs = dict(self.attrs.get(path, ()))
        try:
            if descriptor := re.fullmatch(r"tensordesc<(\w+)(\[[\d, ]+\])>", entry):
                block_shape = tuple(json.loads(descriptor[2]))
                divisors = tuple(attrs.get(_EXTENT_DIVISORS, (1,) * len(block_shape)))
                return DescriptorArgument(parse_type(descriptor[1]), block_shape, divisors, attrs.get(_NAN_FILL, False))
            return ScalarArgument(parse_type(entry), attrs.get(_DIVISIBILITY, 1))
        except ValueError:
            raise ArgumentError(
                f"the signature gives `{param.name}` the type {entry!r}, which is none; types are spelled like "
                '"i32", "fp32", "*bf16", "tensordesc<fp16[64, 64]>" and "constexpr"'
            ) from None
