"""Loads and stores, through tiles of pointers and through block pointers."""

from __future__ import annotations

import math
from typing import Any

from despina.core import dtypes
from despina.core.dtypes import DType, PointerType
from despina.core.errors import CompilationError
from despina.ir.table import pointee
from despina.language.context import must_use_result, primitive, require
from despina.language.conversions import as_tensor, constant, convert, reinterpret
from despina.language.shapes import common_shape, stretched
from despina.language.values import (
    Record,
    Shape,
    as_tuple,
    block_type,
    describe,
    effect,
    known,
    method,
    one_of,
    operation,
    static_int,
    static_shape,
    tensor,
)
from despina.language.windows import box, index_scalars

_EVICTIONS = ("evict_first", "evict_last")


def as_pointers(pointer: Any, user: str, writes: bool = False) -> tensor:
    if not isinstance(pointer, tensor) or pointer.dtype.kind != "pointer":
        raise CompilationError(
            f"`tl.{user}` needs pointers, and was given {describe(pointer)}",
            "pass a tensor argument plus offsets, or cast an address with `.to(tl.pointer_type(dtype))`",
        )
    if writes and pointer.dtype.is_const():
        raise CompilationError("Cannot store to a constant pointer", "remove `tl.const` from the parameter")
    return pointer


def as_mask(mask: Any, shape: Shape) -> tensor:
    if mask is None:
        return constant(True, dtypes.int1, shape)
    mask = as_tensor(mask)
    require(mask.dtype is dtypes.int1, f"a mask must be boolean, and this is {mask}", "compare it, as in `mask != 0`")
    return stretched(mask, shape)


def addressable(pointer: tensor) -> tuple[tensor, DType]:
    """Pointers that the IR can use, and what they point at: a boolean is stored as a byte."""
    if pointee(pointer.dtype) is dtypes.int1:
        pointer = reinterpret(pointer, PointerType(dtypes.int8))
    return pointer, pointee(pointer.dtype)


def operand_of(pointer: tensor, value: Any, role: str) -> tensor:
    """`value` as the elements that `pointer` points at, in its shape."""
    value = convert(value, pointee(pointer.dtype))
    check_covers(pointer, value, role)
    return stretched(value, pointer.shape)


def stored_as(value: Any, dtype: DType) -> tensor:
    """`value` as memory holds an element of `dtype`. A boolean is a byte that is 0 or 1."""
    value = convert(value, dtype)
    return convert(value, dtypes.int8) if dtype is dtypes.int1 else value


def check_covers(pointer: tensor, value: Any, role: str) -> None:
    if isinstance(value, tensor) and value.shape != pointer.shape and common_shape(pointer, value) != pointer.shape:
        raise CompilationError(
            f"{role} of shape {list(value.shape)} is larger than the pointers, of shape {list(pointer.shape)}",
            "give the pointers that shape by adding offsets to them",
        )


class BlockPointer(Record):
    """A box at `offsets` in a strided array. Its numbers stay Python integers for as long as they are constant."""

    runtime_fields = ("base", "extents", "strides", "offsets")

    def __init__(self, base: tensor, extents: Any, strides: Any, offsets: Any, block_shape: Shape) -> None:
        self.base, self.extents, self.strides, self.offsets = base, extents, strides, offsets
        self.block_shape = block_shape

    @property
    def type(self) -> BlockPointerType:
        return BlockPointerType(block_type(pointee(self.base.dtype), self.block_shape))

    @property
    def dtype(self) -> BlockPointerType:
        return self.type

    def __repr__(self) -> str:
        return f"block pointer to {self.type.element_ty}"

    def addresses(self, boundary_check: Any) -> tuple[tensor, tensor | None]:
        rank = len(self.block_shape)
        axes = [static_int(axis, "each axis of `boundary_check`") for axis in as_tuple(boundary_check)]
        require(all(0 <= axis < rank for axis in axes), f"`boundary_check={axes}` must name axes below {rank}")
        return box(self.base, self.extents, self.strides, self.offsets, self.block_shape, axes)

    @must_use_result("assign it, as in `pointer = pointer.advance(offsets)`")
    def advance(self, offsets: Any) -> BlockPointer:
        return advance(self, offsets)

    def load(self, **options: Any) -> tensor:
        return load(self, **options)

    def store(self, value: Any, **options: Any) -> None:
        store(self, value, **options)


class BlockPointerType:
    """Kernels reach the dtype as `pointer.dtype.element_ty`, and cast to that, or through one more `element_ty`."""

    def __init__(self, element_ty: block_type) -> None:
        self.element_ty, self.scalar = element_ty, self

    def is_ptr(self) -> bool:
        return True

    def is_block(self) -> bool:
        return False


@primitive
def make_block_ptr(base: Any, shape: Any, strides: Any, offsets: Any, block_shape: Any, order: Any) -> BlockPointer:
    """Point at a box of an array. `order` is checked and then unused: the strides say which axis is contiguous."""
    base = as_pointers(base, "make_block_ptr")
    require(not base.shape, f"the base of a block pointer is one pointer, and this is {base}")
    block_shape, order = static_shape(block_shape), known(as_tuple(order))
    rank = len(block_shape)
    require(sorted(order) == list(range(rank)), f"`order={list(order)}` is not a permutation of {rank} axes")
    extents, strides = index_scalars(shape, rank, "`shape`"), index_scalars(strides, rank, "`strides`")
    return BlockPointer(base, extents, strides, index_scalars(offsets, rank, "`offsets`"), block_shape)


@must_use_result("assign it, as in `pointer = tl.advance(pointer, offsets)`")
@primitive
def advance(base: BlockPointer, offsets: Any) -> BlockPointer:
    """A block pointer that is moved by `offsets`. The original stays where it is."""
    require(isinstance(base, BlockPointer), f"`tl.advance` moves a block pointer, and was given {describe(base)}")
    steps = index_scalars(offsets, len(base.offsets), "`offsets`")
    moved = []
    for start, step in zip(base.offsets, steps):
        if isinstance(start, tensor) and isinstance(step, tensor):
            step = convert(step, start.dtype, implicit=True)
        moved.append(start if isinstance(step, int) and step == 0 else start + step)
    return base.replaced(offsets=tuple(moved))


def _no_block_options(boundary_check: Any, padding_option: str) -> None:
    require(
        boundary_check in ((), None) and not padding_option,
        "`boundary_check` and `padding_option` apply only to block pointers",
        "use `mask` and `other`, or `tl.make_block_ptr`",
    )


def fill_value(padding_option: str | None, dtype: DType) -> float:
    if one_of(padding_option, ("zero", "nan"), "`padding_option`") != "nan":
        return 0
    require(dtype.is_floating(), f"`padding_option='nan'` needs floats, and the elements are {dtype}", "pad with zero")
    return math.nan


@primitive
def load(
    pointer: Any,
    mask: Any = None,
    other: Any = None,
    boundary_check: Any = (),
    padding_option: str = "",
    cache_modifier: str = "",
    eviction_policy: str = "",
    volatile: bool = False,
) -> tensor:
    """The values at `pointer`. Where `mask` is false nothing is read, and the result is `other`, or zero."""
    if isinstance(pointer, BlockPointer):
        require(mask is None and other is None, "a block pointer takes no `mask` or `other`", "use `boundary_check`")
        other = fill_value(padding_option, pointee(pointer.base.dtype))
        pointer, mask = pointer.addresses(() if boundary_check is None else boundary_check)
        # As in Triton, booleans come through a block pointer as int8.
        pointer, _ = addressable(pointer)
    else:
        _no_block_options(boundary_check, padding_option)
        require(mask is not None or other is None, "`other` cannot be provided without `mask`", "leave it out")
    pointer = as_pointers(pointer, "load")
    wanted = pointee(pointer.dtype)
    if pointer.shape:
        tiles = [part for part in (pointer, mask, other) if isinstance(part, tensor)]
        pointer = stretched(pointer, common_shape(*tiles))
    check_covers(pointer, mask, "a mask")
    pointer, stored = addressable(pointer)
    fill = constant(0, stored) if other is None else stored_as(other, wanted)
    loaded = operation(
        "load",
        pointer,
        as_mask(mask, pointer.shape),
        operand_of(pointer, fill, "`other`"),
        cache=one_of(cache_modifier, (".ca", ".cg", ".cs", ".cv"), "the cache modifier of a load"),
        eviction=one_of(eviction_policy, _EVICTIONS, "an eviction policy"),
        volatile=bool(volatile) or None,
    )
    return convert(loaded, wanted)


@method
@primitive
def store(
    pointer: Any,
    value: Any,
    mask: Any = None,
    boundary_check: Any = (),
    cache_modifier: str = "",
    eviction_policy: str = "",
) -> None:
    """Write `value`, converted to the pointers' element type, wherever `mask` is true."""
    if isinstance(pointer, BlockPointer):
        require(mask is None, "a block pointer takes no `mask`", "use `boundary_check`")
        pointer, mask = pointer.addresses(() if boundary_check is None else boundary_check)
    else:
        _no_block_options(boundary_check, "")
    value = stored_as(value, pointee(as_pointers(pointer, "store", writes=True).dtype))
    pointer, _ = addressable(pointer)
    check_covers(pointer, mask, "a mask")
    effect(
        "store",
        pointer,
        operand_of(pointer, value, "a stored value"),
        as_mask(mask, pointer.shape),
        cache=one_of(cache_modifier, (".wb", ".cg", ".cs", ".wt"), "the cache modifier of a store"),
        eviction=one_of(eviction_policy, _EVICTIONS, "an eviction policy"),
    )
