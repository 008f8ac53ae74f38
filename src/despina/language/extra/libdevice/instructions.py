"""The families of functions that are one or two instructions: rounded arithmetic, conversions and reinterpretations."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import despina.language as tl
from despina.core.dtypes import DType, float32, float64, int32, int64, uint32, uint64
from despina.language.extra.libdevice.blocks import integral, like
from despina.language.extra.libdevice.signatures import (
    Public,
    Tile,
    float_arguments,
    integer_arguments,
    is_tile,
    public,
)
from despina.language.intrinsics import emit

_ROUNDINGS = {"rn": "rn", "rz": "rz", "rd": "rm", "ru": "rp"}
_FLOATS = {"float": float32, "double": float64}
_INTEGERS = {"int": int32, "uint": uint32, "ll": int64, "ull": uint64}


def _operation(name: str, operation: str, arity: int, **attrs: Any) -> Public:
    return public(name, float_arguments, functools.partial(emit, operation, **attrs), arity)


def _reciprocal(name: str, rounding: str) -> Public:
    return public(name, float_arguments, lambda x: emit("fdiv", like(x, 1.0), x, mode=rounding), 1)


def _from(source: DType, name: str, body: Public) -> Public:
    def prepare(name: str, values: Sequence[Any]) -> list[Tile]:
        check = float_arguments if source.kind == "float" else integer_arguments
        return [check(name, values)[0].to(source) if is_tile(values[0]) else tl.full((), values[0], source)]

    return public(name, prepare, body, 1)


def _conversion(name: str, source: DType, target: DType, rounding: str) -> Public:
    def body(x: Tile) -> Tile:
        if target.kind == "float":
            return emit("cast", x, dtype=target, rounding=None if rounding == "rn" else rounding)
        # Triton gives even the unsigned conversions a signed type.
        return tl.where(x == x, integral(x, rounding).to(target), 0).to(int32 if target.bits == 32 else int64)

    return _from(source, name, body)


def _reinterpretation(name: str, source: DType, target: DType) -> Public:
    return _from(source, name, lambda x: x.to(target, bitcast=True))


def _any_number(name: str, values: Sequence[Any]) -> list[Tile]:
    is_float = values[0].dtype.kind == "float" if is_tile(values[0]) else isinstance(values[0], float)
    return (float_arguments if is_float else integer_arguments)(name, values)


def _define_all() -> None:
    for suffix, rounding in _ROUNDINGS.items():
        for name, arity in (("add", 2), ("sub", 2), ("mul", 2), ("fma", 3)):
            _operation(f"{name}_{suffix}", name, arity, rounding=rounding)
        _operation(f"div_{suffix}", "fdiv", 2, mode=rounding)
        _operation(f"sqrt_{suffix}", "sqrt", 1, mode=rounding)
        _reciprocal(f"rcp_{suffix}", rounding)
        _conversion(f"double2float_{suffix}", float64, float32, rounding)
        for float_name, float_type in _FLOATS.items():
            for integer_name, integer_type in _INTEGERS.items():
                _conversion(f"{float_name}2{integer_name}_{suffix}", float_type, integer_type, rounding)
                # A conversion that is always exact has only the one name.
                if rounding == "rn" or integer_type.bits >= float_type.bits:
                    _conversion(f"{integer_name}2{float_name}_{suffix}", integer_type, float_type, rounding)
    for name, rounding in {"rint": "rn", "nearbyint": "rn", "trunc": "rz", "floor": "rm", "ceil": "rp"}.items():
        _operation(name, "round", 1, rounding=rounding)
    _operation("fma", "fma", 3)
    _operation("sqrt", "sqrt", 1, mode="rn")
    _reciprocal("rcp64h", "rn")
    public("abs", _any_number, tl.abs, 1)
    _reinterpretation("int_as_float", int32, float32)
    _reinterpretation("uint_as_float", uint32, float32)
    _reinterpretation("float_as_int", float32, int32)
    _reinterpretation("float_as_uint", float32, int32)
    _reinterpretation("longlong_as_double", int64, float64)
    _reinterpretation("double_as_longlong", float64, int64)
    _from(float64, "double2loint", lambda x: x.to(int64, bitcast=True).to(int32))
    _from(float64, "double2hiint", lambda x: (x.to(int64, bitcast=True) >> 32).to(int32))


_define_all()
