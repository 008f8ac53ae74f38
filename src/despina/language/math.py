"""`tl.math`: the elementwise functions of `tl`. Those that need a polynomial come from the math library."""

from __future__ import annotations

from typing import Any

from despina.core import dtypes
from despina.language.arithmetic import elementwise, library_call, promoted
from despina.language.context import primitive, require
from despina.language.conversions import as_bits, as_tensor, convert, reinterpret
from despina.language.values import method, operation, tensor

_LOG2_E = 1.4426950408889634


def _wide_float(name: str, x: Any) -> tensor:
    x = as_tensor(x)
    require(
        x.dtype in (dtypes.float32, dtypes.float64),
        f"`tl.{name}` takes fp32 or fp64, and was given {x.dtype}",
        "cast the operand with `.to(tl.float32)`",
    )
    return x


def _approximate(name: str, function: str, x: Any) -> tensor:
    x = _wide_float(name, x)
    return library_call(name, x) if x.dtype is dtypes.float64 else operation("approx", x, function=function, ftz=True)


@method
@primitive
def exp(x: Any) -> tensor:
    x = _wide_float("exp", x)
    return library_call("exp", x) if x.dtype is dtypes.float64 else operation("approx", x * _LOG2_E, function="ex2")


@method
@primitive
def exp2(x: Any) -> tensor:
    return _approximate("exp2", "ex2", x)


@method
@primitive
def rsqrt(x: Any) -> tensor:
    return _approximate("rsqrt", "rsqrt", x)


@method
@primitive
def sqrt(x: Any) -> tensor:
    """The hardware's approximation on fp32. `sqrt_rn` is exact."""
    x = _wide_float("sqrt", x)
    return operation("sqrt", x, mode="rn" if x.dtype is dtypes.float64 else "approx")


@method
@primitive
def sqrt_rn(x: Any) -> tensor:
    return operation("sqrt", _wide_float("sqrt_rn", x), mode="rn")


@method
@primitive
def log(x: Any) -> tensor:
    return library_call("log", _wide_float("log", x))


@method
@primitive
def log2(x: Any) -> tensor:
    return library_call("log2", _wide_float("log2", x))


@method
@primitive
def sin(x: Any) -> tensor:
    return library_call("sin", _wide_float("sin", x))


@method
@primitive
def cos(x: Any) -> tensor:
    return library_call("cos", _wide_float("cos", x))


@method
@primitive
def erf(x: Any) -> tensor:
    return library_call("erf", _wide_float("erf", x))


@method
@primitive
def floor(x: Any) -> tensor:
    return operation("round", _wide_float("floor", x), rounding="rm")


@method
@primitive
def ceil(x: Any) -> tensor:
    return operation("round", _wide_float("ceil", x), rounding="rp")


@method
@primitive
def abs(x: Any) -> tensor:
    x = as_tensor(x)
    require(x.dtype.kind != "pointer", f"`tl.abs` takes numbers, and was given {x}", "load through the pointer first")
    if x.dtype.is_fp8():
        return reinterpret(as_bits(x) & 0x7F, x.dtype)
    return x if x.dtype.is_int_unsigned() else operation("abs", x)


@primitive
def fdiv(x: Any, y: Any, ieee_rounding: bool = False, approx: bool = False) -> tensor:
    """Divide floats, keeping their type: within two ULP, correctly rounded, or by the faster approximation."""
    x, y = promoted(x, y, "tl.fdiv")
    require(x.dtype.is_floating(), f"`tl.fdiv` divides floats, and was given {x.dtype}", "use `/`")
    if x.dtype is dtypes.float64:
        return x / y
    mode = "rn" if ieee_rounding else "approx" if approx else "full"
    return convert(operation("fdiv", convert(x, dtypes.float32), convert(y, dtypes.float32), mode=mode), x.dtype)


@primitive
def div_rn(x: Any, y: Any) -> tensor:
    x, y = promoted(x, y, "tl.div_rn", weak=False)
    return operation("fdiv", _wide_float("div_rn", x), y, mode="rn")


@primitive
def fma(x: Any, y: Any, z: Any) -> tensor:
    """x * y + z, rounded once."""
    x, y = promoted(x, y, "tl.fma", weak=False)
    z, x = promoted(z, x, "tl.fma", weak=False)
    z, y = promoted(z, y, "tl.fma", weak=False)
    return elementwise("fma", x, y, z) if x.dtype.is_floating() else x * y + z


@primitive
def umulhi(x: Any, y: Any) -> tensor:
    """The upper half of the product of the operands, both read as unsigned."""
    x, y = promoted(x, y, "tl.umulhi", weak=False)
    require(x.dtype.integral and x.dtype.bits >= 32, f"`tl.umulhi` takes 32- or 64-bit integers, and not {x.dtype}")
    return reinterpret(operation("mulhi", as_bits(x), as_bits(y)), x.dtype)


@method
@primitive
def sigmoid(x: Any) -> tensor:
    return 1 / (1 + exp(-_wide_float("sigmoid", x)))
