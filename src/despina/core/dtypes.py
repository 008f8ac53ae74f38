"""Element types. They are interned, so `is` compares them, and they are the objects that kernels see as `tl.dtype`."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import ClassVar

# name: (kind, bits, stored mantissa bits, exponent bias)
_SCALARS: dict[str, tuple[str, int, int, int]] = {
    "void": ("void", 0, 0, 0),
    "int1": ("bool", 1, 0, 0),
    **{f"int{bits}": ("int", bits, 0, 0) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": ("uint", bits, 0, 0) for bits in (8, 16, 32, 64)},
    "fp8e4nv": ("float", 8, 3, 7),
    "fp8e5": ("float", 8, 2, 15),
    "fp8e4b15": ("float", 8, 3, 15),
    "fp8e4b8": ("float", 8, 3, 8),
    "fp8e5b16": ("float", 8, 2, 16),
    "fp16": ("float", 16, 10, 15),
    "bf16": ("float", 16, 7, 127),
    "fp32": ("float", 32, 23, 127),
    "fp64": ("float", 64, 52, 1023),
}


def _names(*kinds: str) -> list[str]:
    return [name for name, (kind, *_) in _SCALARS.items() if kind in kinds]


def _is_named(name: str) -> Callable[[DType], bool]:
    return lambda self: self.name == name


class DType:
    """A scalar type. `kind` is "bool", "int", "uint", "float", "pointer" or "void"."""

    _interned: ClassVar[dict[str, DType]] = {}
    # Code generators write a dtype's `repr` as source. An import alias sets this to the module that they will import.
    known_in: ClassVar[str] = ""
    name: str
    kind: str
    bits: int
    fp_mantissa_width: int
    exponent_bias: int

    SINT_TYPES: ClassVar[list[str]] = _names("int")
    UINT_TYPES: ClassVar[list[str]] = _names("bool", "uint")
    FP_TYPES: ClassVar[list[str]] = _names("float")
    STANDARD_FP_TYPES: ClassVar[list[str]] = ["fp16", "bf16", "fp32", "fp64"]
    OTHER_TYPES: ClassVar[list[str]] = ["void"]

    class SIGNEDNESS(enum.Enum):
        SIGNED = 0
        UNSIGNED = 1

    def __new__(cls, name: str) -> DType:
        if name not in cls._interned:
            if name not in _SCALARS:
                raise ValueError(f"{name!r} is not a dtype; choose from {', '.join(_SCALARS)}")
            made = object.__new__(cls)
            made.name = name
            made.kind, made.bits, made.fp_mantissa_width, made.exponent_bias = _SCALARS[name]
            cls._interned.setdefault(name, made)
        return cls._interned[name]

    def __reduce__(self) -> tuple[object, ...]:
        return DType, (self.name,)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        if self.known_in and self.kind != "pointer":
            return f"{self.known_in}.{self.codegen_name()}"
        return self.name

    @property
    def bytes(self) -> int:
        return (self.bits + 7) // 8

    @property
    def integral(self) -> bool:
        """True of signed and unsigned integers, but not of booleans."""
        return self.kind in ("int", "uint")

    def wrap(self, value: int) -> int:
        """The integer of this type that has the same low bits as `value`."""
        value &= (1 << self.bits) - 1
        if self.kind == "int" and value >> (self.bits - 1):
            value -= 1 << self.bits
        return value

    # The rest is what kernels ask of a `tl.dtype`. To them, a boolean is an unsigned integer of one bit.

    @property
    def scalar(self) -> DType:
        return self

    @property
    def primitive_bitwidth(self) -> int:
        return self.bits

    @property
    def itemsize(self) -> int:
        return self.bits // 8

    @property
    def int_bitwidth(self) -> int:
        if not self.is_int():
            raise AttributeError(f"{self} is not an integer type, so it has `primitive_bitwidth` only")
        return self.bits

    @property
    def int_signedness(self) -> SIGNEDNESS:
        return DType.SIGNEDNESS.SIGNED if self.kind == "int" else DType.SIGNEDNESS.UNSIGNED

    @property
    def cache_key_part(self) -> str:
        return self.name

    is_void, is_int1, is_bool = _is_named("void"), _is_named("int1"), _is_named("int1")
    is_int8, is_int16, is_int32, is_int64 = map(_is_named, ("int8", "int16", "int32", "int64"))
    is_uint8, is_uint16, is_uint32, is_uint64 = map(_is_named, ("uint8", "uint16", "uint32", "uint64"))
    is_fp16, is_bf16, is_fp32, is_fp64 = map(_is_named, ("fp16", "bf16", "fp32", "fp64"))
    is_fp8e4nv, is_fp8e5 = map(_is_named, ("fp8e4nv", "fp8e5"))
    is_fp8e4b15, is_fp8e4b8, is_fp8e5b16 = map(_is_named, ("fp8e4b15", "fp8e4b8", "fp8e5b16"))

    def is_fp8(self) -> bool:
        return self.kind == "float" and self.bits == 8

    def is_floating(self) -> bool:
        return self.kind == "float"

    def is_standard_floating(self) -> bool:
        return self.kind == "float" and self.bits > 8

    def is_int_signed(self) -> bool:
        return self.kind == "int"

    def is_int_unsigned(self) -> bool:
        return self.kind in ("bool", "uint")

    def is_int(self) -> bool:
        return self.kind in ("bool", "int", "uint")

    def is_ptr(self) -> bool:
        return self.kind == "pointer"

    def is_const(self) -> bool:
        return isinstance(self, PointerType) and self.const

    def is_block(self) -> bool:
        return False

    @staticmethod
    def is_dtype(name: str) -> bool:
        return name in _SCALARS

    def get_int_max_value(self) -> int:
        return (1 << (self.int_bitwidth - self.is_int_signed())) - 1

    def get_int_min_value(self) -> int:
        return -(1 << (self.int_bitwidth - 1)) if self.is_int_signed() else 0

    def codegen_name(self) -> str:
        """The name of this type in `tl`."""
        return self.name.replace("fp", "float").replace("bf", "bfloat")

    def with_element_ty(self, element_ty: DType) -> DType:
        return element_ty


class PointerType(DType):
    """A 64-bit address of `element_ty` values in global memory."""

    _pointers: ClassVar[dict[tuple[DType, bool], PointerType]] = {}
    element_ty: DType
    const: bool
    address_space = 1

    def __new__(cls, element_ty: DType, address_space: object = 1, const: bool = False) -> PointerType:
        element_ty = getattr(element_ty, "value", element_ty)
        if not isinstance(element_ty, DType):
            raise TypeError(f"a pointer type needs the dtype of its elements, and was given {element_ty!r}")
        if (element_ty, const) not in cls._pointers:
            made = object.__new__(cls)
            made.name = f"{'const_' * const}pointer<{element_ty.name}>"
            made.kind, made.bits, made.element_ty, made.const = "pointer", 64, element_ty, const
            cls._pointers.setdefault((element_ty, const), made)
        return cls._pointers[element_ty, const]

    def __reduce__(self) -> tuple[object, ...]:
        return PointerType, (self.element_ty, 1, self.const)


void, int1 = DType("void"), DType("int1")
int8, int16, int32, int64 = (DType(f"int{bits}") for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (DType(f"uint{bits}") for bits in (8, 16, 32, 64))
float8e4nv, float8e5 = DType("fp8e4nv"), DType("fp8e5")
float8e4b15, float8e4b8, float8e5b16 = DType("fp8e4b15"), DType("fp8e4b8"), DType("fp8e5b16")
float16, bfloat16, float32, float64 = DType("fp16"), DType("bf16"), DType("fp32"), DType("fp64")


def integer_type(bits: int, signed: bool) -> DType:
    return int1 if bits == 1 else DType(f"int{bits}" if signed else f"uint{bits}")
