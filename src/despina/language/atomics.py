"""Atomic operations on global memory. Each gives the value that was there before."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from despina.core import dtypes
from despina.core.dtypes import PointerType
from despina.ir.table import pointee
from despina.language.arithmetic import where
from despina.language.assembly import inline_asm_elementwise
from despina.language.context import builder, primitive, require
from despina.language.conversions import as_bits, constant, convert, reinterpret
from despina.language.memory import addressable, as_mask, as_pointers, check_covers, operand_of, stored_as
from despina.language.reductions import reduce_or
from despina.language.values import effect, method, one_of, operation, tensor


def _ordering(sem: str | None, scope: str | None, orders: Sequence[str] = ()) -> dict[str, str]:
    """The first of `orders` is the default."""
    orders = orders or ("acq_rel", "acquire", "release", "relaxed")
    return {
        "order": one_of(sem, orders, "the memory order of this operation") or orders[0],
        "scope": one_of(scope, ("gpu", "cta", "sys"), "a scope") or "gpu",
    }


def _update(kind: str, pointer: Any, val: Any, mask: Any, sem: str | None, scope: str | None) -> tensor:
    name = "atomic_xchg" if kind == "exch" else f"atomic_{kind}"
    pointer = as_pointers(pointer, name, writes=True)
    dtype = pointee(pointer.dtype)
    if dtype.is_floating():
        supported = dtype.bits >= 16 if kind == "add" else dtype.bits >= 32 and kind in ("min", "max", "exch")
    else:
        supported = dtype.bits >= 32 and (dtype.integral or kind == "exch")
    require(supported, f"`tl.{name}` does not support {dtype}", "keep the data in a 32-bit type that it supports")
    check_covers(pointer, mask, "a mask")
    data, mask = operand_of(pointer, val, "a value"), as_mask(mask, pointer.shape)
    if dtype.is_floating() and kind in ("min", "max"):
        return _float_extreme(kind, pointer, data, mask, _ordering(sem, scope))
    return operation("atomic", pointer, data, mask, kind=kind, **_ordering(sem, scope))


def _float_extreme(kind: str, pointer: tensor, data: tensor, mask: tensor, ordering: dict[str, str]) -> tensor:
    """Floats without the sign bit order as signed integers do, and those with it in reverse of unsigned ones."""

    def attempt(signed: bool, kind: str, lanes: tensor) -> tensor:
        dtype = dtypes.integer_type(data.dtype.bits, signed)
        operands = reinterpret(pointer, PointerType(dtype)), reinterpret(data, dtype), mask & lanes
        return reinterpret(operation("atomic", *operands, kind=kind, **ordering), data.dtype)

    negative = reinterpret(data, dtypes.integer_type(data.dtype.bits, signed=True)) < 0
    upright = attempt(True, kind, ~negative)
    return where(negative, attempt(False, "min" if kind == "max" else "max", negative), upright)


def _repeat(step: Callable[..., Sequence[tensor]], *initial: tensor) -> list[tensor]:
    """Apply `step` to the state for as long as the first part of the state, a mask, is true anywhere."""
    types = [part.handle.type for part in initial]
    with builder().region(types) as test:
        test.yields = (reduce_or(tensor(test.args[0]), None).handle,)
    with builder().region(types) as body:
        body.yields = tuple(part.handle for part in step(*map(tensor, body.args)))
    return list(map(tensor, builder().create("while", [part.handle for part in initial], regions=(test, body))))


def update_by_exchange(kind: str, pointer: tensor, data: tensor, mask: tensor) -> None:
    """An atomic "min" or "max" of 16-bit floats, for which there is no instruction: retry a compare-and-swap."""
    words = reinterpret(pointer, PointerType(dtypes.uint16))

    def step(pending: tensor, expected: tensor) -> tuple[tensor, tensor]:
        wanted = as_bits(operation(kind, reinterpret(expected, data.dtype), data))
        found = operation("cas", words, expected, wanted, pending, order="relaxed", scope="gpu")
        return pending & (found != expected), found

    _repeat(step, mask, constant(0, dtypes.uint16, data.shape))


def _atomic(name: str, kind: str) -> Callable[..., tensor]:
    def update(pointer: Any, val: Any, mask: Any = None, sem: str | None = None, scope: str | None = None) -> tensor:
        """Combine `val` into memory where `mask` is true. The default order is "acq_rel", at the scope "gpu"."""
        return _update(kind, pointer, val, mask, sem, scope)

    update.__name__ = update.__qualname__ = name
    return method(primitive(update))


atomic_add, atomic_xchg = _atomic("atomic_add", "add"), _atomic("atomic_xchg", "exch")
atomic_min, atomic_max = _atomic("atomic_min", "min"), _atomic("atomic_max", "max")
atomic_and, atomic_or = _atomic("atomic_and", "and"), _atomic("atomic_or", "or")
atomic_xor = _atomic("atomic_xor", "xor")


@method
@primitive
def atomic_cas(pointer: Any, cmp: Any, val: Any, sem: str | None = None, scope: str | None = None) -> tensor:
    """Write `val` where memory holds the same bits as `cmp`."""
    pointer = as_pointers(pointer, "atomic_cas", writes=True)
    dtype = pointee(pointer.dtype)
    require(dtype.bits >= 16, f"`tl.atomic_cas` does not support {dtype}", "use elements of 16, 32 or 64 bits")
    operands = operand_of(pointer, cmp, "`cmp`"), operand_of(pointer, val, "a value"), as_mask(None, pointer.shape)
    return operation("cas", pointer, *operands, **_ordering(sem, scope))


@method
@primitive
def atomic_load(pointer: Any, mask: Any = None, sem: str | None = None, scope: str | None = None) -> tensor:
    """A load with the order "acquire", or "relaxed"."""
    wanted = pointee(as_pointers(pointer, "atomic_load").dtype)
    pointer, stored = addressable(pointer)
    operands = pointer, as_mask(mask, pointer.shape), constant(0, stored, pointer.shape)
    return convert(operation("load", *operands, **_ordering(sem, scope, ("acquire", "relaxed"))), wanted)


@method
@primitive
def atomic_store(pointer: Any, val: Any, mask: Any = None, sem: str | None = None, scope: str | None = None) -> None:
    """A store with the order "release", or "relaxed"."""
    val = stored_as(val, pointee(as_pointers(pointer, "atomic_store", writes=True).dtype))
    pointer, _ = addressable(pointer)
    operands = pointer, operand_of(pointer, val, "a value"), as_mask(mask, pointer.shape)
    effect("store", *operands, **_ordering(sem, scope, ("release", "relaxed")))


@method
@primitive
def atomic_poll(
    pointer: Any, expected_value: Any, sem: str | None = None, scope: str | None = None, timeout_ns: Any = None
) -> tensor:
    """Wait until an integer in memory equals `expected_value`. The result is false if the time ran out first."""
    pointer = as_pointers(pointer, "atomic_poll")
    dtype = pointee(pointer.dtype)
    require(
        not pointer.shape and dtype.integral and dtype.bits >= 16,
        f"`tl.atomic_poll` watches one integer of 16, 32 or 64 bits, and was given {pointer}",
    )
    expected = operand_of(pointer, expected_value, "the expected value")

    def clock() -> tensor:
        return inline_asm_elementwise("mov.u64 $0, %globaltimer;", "=l", (), dtypes.uint64, is_pure=False, pack=1)

    deadline = None if timeout_ns is None else clock() + convert(timeout_ns, dtypes.uint64)

    def step(waiting: tensor, seen: tensor) -> tuple[tensor, tensor]:
        seen = atomic_load(pointer, sem=sem, scope=scope) == expected
        return ~seen if deadline is None else ~seen & (clock() < deadline), seen

    return _repeat(step, constant(True, dtypes.int1), constant(False, dtypes.int1))[1]
