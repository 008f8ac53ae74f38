"""The operation table: what each operation means, its type rule and its effects.

Nothing is implicit: the operands of an elementwise operation have one shape and, unless its entry says otherwise, one
dtype. Integers wrap. 8-bit floats have no arithmetic. An attribute in [brackets] may be left out.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from despina.core import dtypes
from despina.core.dtypes import DType, PointerType
from despina.core.errors import InternalError
from despina.ir.nodes import Block, Type

Attrs = dict[str, Any]
Rule = Callable[[Sequence[Type], Attrs, Sequence[Block]], Sequence[Type]]


class Effect(enum.IntFlag):
    NONE = 0
    READS = 1
    WRITES = 2
    # Memory accesses may not move across it, and it is never removed, merged or repeated.
    ORDERS = 4
    # It has a visible effect, but none on the kernel's memory.
    REPORTS = 8


class OpSpec(NamedTuple):
    """`effects` may depend on attributes, and leaves out those of an operation's regions."""

    rule: Rule
    effects: Effect | Callable[[Attrs], Effect] = Effect.NONE
    elementwise: bool = False


def require(holds: object, rule: str) -> None:
    if not holds:
        raise InternalError(rule)


def _arithmetic(arity: int, *kinds: str) -> OpSpec:
    def rule(types: Sequence[Type], attrs: Attrs, regions: Sequence[Block]) -> list[Type]:
        first = types[0]
        require(len(types) == arity and types.count(first) == arity, f"takes {arity} operands of one type")
        dtype = first.dtype
        require(dtype.kind in kinds or dtype.name in kinds, "is not defined for this dtype")
        require(dtype.kind != "float" or dtype.bits > 8, "is not defined for 8-bit floats")
        return [first]

    return OpSpec(rule, elementwise=True)


def _compare(types: Sequence[Type], attrs: Attrs, regions: Sequence[Block]) -> list[Type]:
    left, right = types
    require(left == right and attrs["relation"] in ("eq", "ne", "lt", "le", "gt", "ge"), "compares operands of a type")
    require(left.dtype.kind != "float" or left.dtype.bits > 8, "is not defined for 8-bit floats")
    return [Type(dtypes.int1, left.shape)]


def _select(types: Sequence[Type], attrs: Attrs, regions: Sequence[Block]) -> list[Type]:
    condition, chosen, other = types
    require(chosen == other and condition == Type(dtypes.int1, chosen.shape), "takes a mask and two equal types")
    return [chosen]


def _cast(types: Sequence[Type], attrs: Attrs, regions: Sequence[Block]) -> list[Type]:
    (source,) = types
    for dtype in (source.dtype, attrs["dtype"]):
        convertible = dtype.kind != "float" or dtype.bits > 8 or dtype in (dtypes.float8e4nv, dtypes.float8e5)
        require(dtype.kind != "pointer" and convertible, "converts integers, booleans and standard floats")
    return [Type(attrs["dtype"], source.shape)]


def _bitcast(types: Sequence[Type], attrs: Attrs, regions: Sequence[Block]) -> list[Type]:
    (source,) = types
    require(source.dtype.bits == attrs["dtype"].bits, "keeps the width")
    return [Type(attrs["dtype"], source.shape)]


def _addptr(types: Sequence[Type], attrs: Attrs, regions: Sequence[Block]) -> list[Type]:
    pointer, offset = types
    require(pointer.dtype.kind == "pointer" and offset.dtype.integral, "takes a pointer and an integer")
    require(pointer.shape == offset.shape, "takes operands of one shape")
    return [pointer]


def _broadcast(types: Sequence[Type], attrs: Attrs, regions: Sequence[Block]) -> list[Type]:
    (source,), shape = types, attrs["shape"]
    fits = len(source.shape) == len(shape) and all(old in (1, new) for old, new in zip(source.shape, shape))
    require(fits or not source.shape, "stretches a scalar, or axes of extent 1")
    return [Type(source.dtype, shape)]


def _reshape(types: Sequence[Type], attrs: Attrs, regions: Sequence[Block]) -> list[Type]:
    require(types[0].size == math.prod(attrs["shape"]), "keeps the number of elements")
    return [Type(types[0].dtype, attrs["shape"])]


def _permute(types: Sequence[Type], attrs: Attrs, regions: Sequence[Block]) -> list[Type]:
    (source,) = types
    require(sorted(attrs["order"]) == list(range(len(source.shape))), "takes a permutation of the axes")
    return [Type(source.dtype, tuple(source.shape[axis] for axis in attrs["order"]))]


def _join(types: Sequence[Type], attrs: Attrs, regions: Sequence[Block]) -> list[Type]:
    left, right = types
    require(left == right, "takes two operands of one type")
    return [Type(left.dtype, (*left.shape, 2))]


def _split(types: Sequence[Type], attrs: Attrs, regions: Sequence[Block]) -> list[Type]:
    (source,) = types
    require(source.shape[-1:] == (2,), "needs a last axis of extent 2")
    return [Type(source.dtype, source.shape[:-1])] * 2


def pointee(pointer: DType) -> DType:
    assert isinstance(pointer, PointerType), pointer
    return pointer.element_ty


def _access(result: bool, mask_at: int) -> Rule:
    def rule(types: Sequence[Type], attrs: Attrs, regions: Sequence[Block]) -> list[Type]:
        shape = types[0].shape
        data = Type(pointee(types[0].dtype), shape)
        require(data.dtype is not dtypes.int1, "cannot address single bits")
        expected = [Type(dtypes.int1, shape) if at == mask_at else data for at in range(1, len(types))]
        require(len(types) > mask_at and list(types[1:]) == expected, "takes a mask and data that match its pointers")
        return [data] if result else []

    return rule


def _window(stores: bool) -> Rule:
    def rule(types: Sequence[Type], attrs: Attrs, regions: Sequence[Block]) -> list[Type]:
        rank = len(attrs["shape"])
        tile = Type(pointee(types[0].dtype), attrs["shape"])
        geometry = [Type(dtype) for dtype in (dtypes.int32, dtypes.int64, dtypes.int32) for _ in range(rank)]
        require(list(types[1:]) == geometry + [tile] * stores, "takes a base, extents, strides and starts")
        return [] if stores else [tile]

    return rule


def _combine(keeps_axis: bool) -> Rule:
    def rule(types: Sequence[Type], attrs: Attrs, regions: Sequence[Block]) -> list[Type]:
        (combiner,), axis, shape = regions, attrs["axis"], types[0].shape
        scalars = [Type(type.dtype) for type in types]
        require(0 <= axis < len(shape) and all(type.shape == shape for type in types), "takes tiles of one shape")
        require(_types(combiner.args) == scalars * 2 and _types(combiner.yields) == scalars, "combines two sets to one")
        return [Type(type.dtype, shape if keeps_axis else shape[:axis] + shape[axis + 1 :]) for type in types]

    return rule


DOT_ACCUMULATORS = {
    dtypes.int8: (dtypes.int32,),
    dtypes.uint8: (dtypes.int32,),
    dtypes.float8e4nv: (dtypes.float32, dtypes.float16),
    dtypes.float8e5: (dtypes.float32, dtypes.float16),
    dtypes.float16: (dtypes.float32, dtypes.float16),
    dtypes.bfloat16: (dtypes.float32,),
    dtypes.float32: (dtypes.float32,),
    dtypes.float64: (dtypes.float64,),
}


def _dot(types: Sequence[Type], attrs: Attrs, regions: Sequence[Block]) -> list[Type]:
    a, b, total, *scales = types
    if scales:
        rows, columns = total.shape
        groups = scales[0].shape[1]
        require([scale.shape for scale in scales] == [(rows, groups), (columns, groups)], "takes scales for each row")
        require(a.shape == (rows, b.shape[0]) and b.shape[1] == columns, "needs shapes that agree")
        require(a.dtype.bits == b.dtype.bits == 8 and total.dtype is dtypes.float32, "scales bytes into fp32")
        return [total]
    require(len(a.shape) in (2, 3) and a.shape[:-2] == b.shape[:-2], "takes two matrices, or two batches of them")
    require(a.shape[-1] == b.shape[-2] and total.shape == (*a.shape[:-1], b.shape[-1]), "needs shapes that agree")
    require(a.dtype is b.dtype or a.dtype.bits == b.dtype.bits == 8, "mixes only 8-bit operands")
    require(all(total.dtype in DOT_ACCUMULATORS.get(side.dtype, ()) for side in (a, b)), "cannot accumulate in this")
    return [total]


def _gather(types: Sequence[Type], attrs: Attrs, regions: Sequence[Block]) -> list[Type]:
    (source, index), axis = types, attrs["axis"]
    others_agree = source.shape[:axis] + source.shape[axis + 1 :] == index.shape[:axis] + index.shape[axis + 1 :]
    require(others_agree and index.dtype is dtypes.int32, "takes int32 indices that match on the other axes")
    return [Type(source.dtype, index.shape)]


def _histogram(types: Sequence[Type], attrs: Attrs, regions: Sequence[Block]) -> list[Type]:
    values, mask = types
    require(values.dtype is dtypes.int32 and mask == Type(dtypes.int1, values.shape), "takes int32 values and a mask")
    return [Type(dtypes.int32, (attrs["bins"],))]


def _asm(types: Sequence[Type], attrs: Attrs, regions: Sequence[Block]) -> list[Type]:
    shape = types[0].shape if types else ()
    require(all(type.shape == shape for type in types), "takes operands of one shape")
    return [Type(dtype, shape) for dtype in attrs["dtypes"]]


def _types(values: Sequence[Any]) -> list[Type]:
    return [value.type for value in values]


def _for(types: Sequence[Type], attrs: Attrs, regions: Sequence[Block]) -> list[Type]:
    (body,), (start, stop, step, *carried) = regions, types
    require(start == stop == step and start.dtype.integral and not start.shape, "counts with integer scalars")
    require(_types(body.args) == [start, *carried] and _types(body.yields) == carried, "keeps the carried types")
    return carried


def _while(types: Sequence[Type], attrs: Attrs, regions: Sequence[Block]) -> list[Type]:
    (test, body), carried = regions, list(types)
    require(_types(test.args) == carried and _types(test.yields) == [Type(dtypes.int1)], "tests to one boolean")
    require(_types(body.args) == _types(body.yields) == carried, "keeps the carried types")
    return carried


def _if(types: Sequence[Type], attrs: Attrs, regions: Sequence[Block]) -> list[Type]:
    taken, otherwise = regions
    require(list(types) == [Type(dtypes.int1)], "takes one boolean scalar")
    require(_types(taken.yields) == _types(otherwise.yields), "yields the same types from both sides")
    return _types(taken.yields)


def nothing(types: Sequence[Type], attrs: Attrs, regions: Sequence[Block]) -> list[Type]:
    return []


def _int32_scalar(types: Sequence[Type], attrs: Attrs, regions: Sequence[Block]) -> list[Type]:
    return [Type(dtypes.int32)]


def _load_effects(attrs: Attrs) -> Effect:
    ordered = attrs.get("volatile") or attrs.get("order")
    return Effect.READS | Effect.ORDERS if ordered else Effect.READS


_EVERYTHING = Effect.READS | Effect.WRITES | Effect.ORDERS
_INTEGERS = ("int", "uint")
_NUMBERS = (*_INTEGERS, "float")

OPS: dict[str, OpSpec] = {
    # value, dtype: a scalar. A tile of constants is a broadcast of one.
    "const": OpSpec(lambda types, attrs, regions: [Type(attrs["dtype"])]),
    # size: 0, 1, ... as int32.
    "iota": OpSpec(lambda types, attrs, regions: [Type(dtypes.int32, (attrs["size"],))]),
    # axis.
    "program_id": OpSpec(_int32_scalar),
    "num_programs": OpSpec(_int32_scalar),
    # [rounding]: "rn", "rz", "rm" or "rp" for fp32 and fp64. An operation that names one is never fused into an fma.
    "add": _arithmetic(2, *_NUMBERS),
    "sub": _arithmetic(2, *_NUMBERS),
    "mul": _arithmetic(2, *_NUMBERS),
    "fma": _arithmetic(3, "float"),
    # The upper half of the double-width product.
    "mulhi": _arithmetic(2, "int32", "uint32", "int64", "uint64"),
    # These truncate toward zero. A zero divisor gives any value, but no fault.
    "div": _arithmetic(2, *_INTEGERS),
    "rem": _arithmetic(2, *_INTEGERS),
    # mode: a rounding, or for fp32 "full" (two ULP) or "approx".
    "fdiv": _arithmetic(2, "fp32", "fp64"),
    # mode: a rounding, or for fp32 "approx", which flushes subnormals.
    "sqrt": _arithmetic(1, "fp32", "fp64"),
    # [propagate_nan]: without it, a NaN loses to a number.
    "min": _arithmetic(2, *_NUMBERS),
    "max": _arithmetic(2, *_NUMBERS),
    # Of a float, these touch only the sign.
    "neg": _arithmetic(1, *_NUMBERS),
    "abs": _arithmetic(1, "int", "float"),
    "and": _arithmetic(2, "bool", *_INTEGERS),
    "or": _arithmetic(2, "bool", *_INTEGERS),
    "xor": _arithmetic(2, "bool", *_INTEGERS),
    # A count from the width up to 127 shifts every bit out; any other count outside the width gives any value.
    "shl": _arithmetic(2, *_INTEGERS),
    "shr": _arithmetic(2, *_INTEGERS),
    # function: "popc", "clz" or "brev".
    "bits": _arithmetic(1, "int32", "uint32", "int64", "uint64"),
    # function: "ex2", "lg2", "sin", "cos", "tanh", "rcp" or "rsqrt" of the special function unit. [ftz].
    "approx": _arithmetic(1, "fp32"),
    # rounding: to an integral float, by "rn" (ties to even), "rz", "rm" or "rp".
    "round": _arithmetic(1, "fp32", "fp64"),
    # relation. With a NaN, only "ne" is true.
    "cmp": OpSpec(_compare, elementwise=True),
    "select": OpSpec(_select, elementwise=True),
    # dtype, [rounding], [implicit]. To a float it rounds to nearest even ("rz" on request; to fp32 and fp64 also "rm"
    # and "rp"), and to FP8 it saturates. Float to integer truncates and saturates, and a NaN gives any value. To a
    # boolean it means "not zero". `implicit` marks an integer promotion that the kernel's author did not write.
    "cast": OpSpec(_cast, elementwise=True),
    # dtype. It also converts between pointers and 64-bit integers.
    "bitcast": OpSpec(_bitcast, elementwise=True),
    # (pointer, offset): the offset counts elements, and is extended according to its own signedness.
    "addptr": OpSpec(_addptr, elementwise=True),
    # kind: "multiple_of", "max_contiguous" or "max_constancy"; values: one for each axis, or one for a scalar.
    "hint": OpSpec(lambda types, attrs, regions: types),
    # shape.
    "broadcast": OpSpec(_broadcast),
    # shape, which may be (). Row-major order is kept.
    "reshape": OpSpec(_reshape),
    # order: axis i of the result is axis order[i] of the operand.
    "permute": OpSpec(_permute),
    # Stack along, and take apart, a last axis of extent 2.
    "join": OpSpec(_join),
    "split": OpSpec(_split),
    # (pointers, mask, other), [cache] such as ".cg", [eviction] such as "evict_last", [volatile], [order], [scope].
    "load": OpSpec(_access(True, 1), _load_effects),
    # (pointers, data, mask), [cache], [eviction], [order], [scope].
    "store": OpSpec(_access(False, 2), lambda attrs: _EVERYTHING if attrs.get("order") else Effect.WRITES),
    # (pointers, data, mask) gives the old values, and zero where masked. order: "relaxed", "acquire", "release" or
    # "acq_rel"; scope: "cta", "gpu" or "sys"; kind: "add" (32- and 64-bit integers, floats of 16 bits or more), "min",
    # "max", "and", "or", "xor" (32- and 64-bit integers) or "exch" (any 32 or 64 bits).
    "atomic": OpSpec(_access(True, 2), _EVERYTHING),
    # (pointers, expected, data, mask), order, scope. It compares 16, 32 or 64 bits.
    "cas": OpSpec(_access(True, 3), _EVERYTHING),
    # (base, *extents, *strides, *starts), shape, [nan_fill]: a box of a strided array, filled with zero or NaN outside
    # the extents. The last stride is 1; the base, the other strides and the last start are multiples of 16 bytes.
    "descriptor_load": OpSpec(_window(False), Effect.READS),
    # The same, followed by the data. Elements outside the extents are dropped.
    "descriptor_store": OpSpec(_window(True), Effect.WRITES),
    # axis, and a region from (*left, *right) scalars to one set. A reduction may combine in any order.
    # [fuses]: it is a sum, into which the product that it sums may be fused.
    "reduce": OpSpec(_combine(False)),
    # axis, [reverse]. Inclusive. `left` is the accumulated part, which in a reverse scan has the higher indices.
    "scan": OpSpec(_combine(True)),
    # (a, b, total), of any size. [precision] for fp32: "tf32" (operands truncated) or the default, "ieee".
    # [max_imprecise]: how many FP8 products may be summed at the tensor core's reduced precision; by default, all.
    # Two more operands are block scales of A's rows and B's columns, as E8M0 in uint8 or as E4M3; operands of uint8
    # then hold two E2M1 values each along K. [expanded]: why the operands of a scaled dot were decoded beforehand.
    "dot": OpSpec(_dot),
    # (source, index), axis.
    "gather": OpSpec(_gather),
    # (values, mask), bins. Values outside 0 to bins - 1 are not counted.
    "histogram": OpSpec(_histogram),
    # text, constraints, dtypes, pure, pack: as in `tl.inline_asm_elementwise`.
    "asm": OpSpec(_asm, lambda attrs: Effect.NONE if attrs["pure"] else _EVERYTHING),
    # prefix, [hex]: a line for each element of each operand, or one line where there is none.
    "print": OpSpec(nothing, Effect.REPORTS),
    # (condition), message.
    "assert": OpSpec(nothing, Effect.REPORTS),
    "barrier": OpSpec(nothing, _EVERYTHING),
    # (start, stop, step, *initial), and a region from (index, *carried) to the next carried values. It counts down
    # where the step is a negative constant, and otherwise up. [num_stages].
    "for": OpSpec(_for),
    # (*initial), a region that tests the carried values and a region that gives the next ones.
    "while": OpSpec(_while),
    # (condition), and two regions without arguments. [likely]: the first is the usual one.
    "if": OpSpec(_if),
}
