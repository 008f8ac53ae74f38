"""Describes loads and stores to TMA.

A tensor descriptor whose geometry the launcher knows becomes a tensor map directly. A tile of pointers becomes a
*floating* map, which knows only an argument's address and the strides:

- Two extra dimensions, with strides of 16 bytes and 8 GiB, let the coordinates spell out any aligned distance from
  the argument, so the tile can start anywhere. The base must be real memory, or boxes that leave the map fault.
- Each real dimension is exactly one tile long. To keep only the first n of 128 rows, the box starts at row 128 - n and
  the address moves back by as many rows, so that the rest falls outside the map. A bound may therefore be any scalar,
  even one loaded from memory.

Take a 128 by 64 tile of BF16 that starts at element 1,000,000 of its argument, with rows 4,096 elements apart, of which
the mask keeps 100. The map's extents are (64, 128, 2**29, 2**31) and its strides (8192, 16, 2**33) bytes. The box
starts at row 28, so the distance is 2 * (1,000,000 - 28 * 4096) = 1,770,624 bytes, and the coordinates are
(0, 28, 110664, 0). Rows 128 to 155 of the box lie outside the map, and arrive as zeros (PTX ISA 5.5.3.3).
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from despina.compiler.analysis import host_expressions as host
from despina.compiler.analysis.addresses import Addresses
from despina.compiler.analysis.axis_info import AxisInfoAnalysis
from despina.compiler.analysis.host_expressions import HostExpression
from despina.compiler.analysis.linear_forms import LinearForms, Polynomial, evaluate, iota_axis
from despina.compiler.analysis.masks import TilePredicate, bounds_of, kept_count, unclamped_address
from despina.compiler.schedule.layouts.vectorization import pattern_of
from despina.compiler.schedule.mma.dots import LOADS
from despina.compiler.schedule.pipelining.async_copies import fills_with_zeros
from despina.compiler.transforms.descriptors import DescriptorAccess
from despina.core import dtypes
from despina.core.tensor_map import TensorMap
from despina.ir import Function, Op, Value, operand
from despina.ir.buffers import Boxes
from despina.ir.rewrite import Rewriter
from despina.ir.table import pointee
from despina.layout.bits import Shape
from despina.layout.registers import VECTOR_BYTES

MAX_BOX_EXTENT = 256
_MAX_DIMENSIONS = 5
_UNKNOWN_BASE = "its pointer does not come from one argument"
_STRIDE_LIMIT = 1 << 40
# A coordinate has 31 bits, and these two dimensions span all 64 of an address. TMA's address arithmetic wraps around.
_FLOATING_FIELDS = ((4, 29), (33, 31))


class Transfer(NamedTuple):
    """An access that TMA can make, in launches that meet `conditions` and for tiles that pass `applies`.

    `coordinates` builds the tile's coordinates through a rewriter.
    """

    shape: Shape
    element_bytes: int
    axes: tuple[int | None, ...]
    base: str
    dims: tuple[str, ...]
    strides: tuple[str, ...]
    conditions: frozenset[str]
    coordinates: Callable[[Rewriter], list[Value]]
    applies: TilePredicate = TilePredicate()

    @property
    def inner_axis(self) -> int:
        assert self.axes[0] is not None
        return self.axes[0]

    def boxes(self, extents: Shape, swizzle_bytes: int, maps: list[TensorMap], kind: str = "uint") -> Boxes:
        """Registers, in `maps`, the map that moves `extents` of the tile at a time."""
        box = tuple(1 if axis is None else extents[axis] for axis in self.axes)
        spec = TensorMap(self.base, self.dims, self.strides, box, self.element_bytes, swizzle_bytes, kind)
        if spec not in maps:
            maps.append(spec)
        return Boxes(maps.index(spec), self.axes, box)


class Transfers:
    def __init__(self, function: Function) -> None:
        self.axis_info = AxisInfoAnalysis(function, may_assume=True)
        self.ranges, self.forms = self.axis_info.ranges, LinearForms(self.axis_info)

    def describe(self, access: Op) -> Transfer | str:
        """The transfer, or the reason that there is none."""
        found = self._window(access) if access.name.startswith("descriptor") else self._pointers(access)
        if isinstance(found, str):
            return found
        rows = [found.shape[axis] for axis in found.axes[1:] if axis is not None and found.shape[axis] > 1]
        if len(found.axes) > _MAX_DIMENSIONS or (len(rows) > 1 and max(rows) > MAX_BOX_EXTENT):
            return "its tile has too many axes, or too long a one"
        if found.shape[found.inner_axis] * found.element_bytes < VECTOR_BYTES:
            return "its rows are shorter than 16 bytes"
        return found

    def _window(self, access: Op) -> Transfer | str:
        shape = access.attrs["shape"]
        window = DescriptorAccess.of(access.operands, len(shape))
        element_bytes = pointee(window.base.dtype).bytes
        if access.attrs.get("nan_fill"):
            return "it is padded with NaN"
        row_alignment = self.axis_info.proved.divisibility(window.extents[-1]) * element_bytes
        if access.name == "descriptor_store" and row_alignment < VECTOR_BYTES:
            # TMA clips a store only at multiples of 16 bytes, and would write past the end of each row.
            return "its rows are not known to end on a multiple of 16 bytes"
        extents = [self.ranges.exact(extent) for extent in reversed(window.extents)]
        strides = [self.ranges.exact(stride) for stride in reversed(window.strides[:-1])]
        known = [bound for bound in extents + strides if bound is not None]
        if len(known) < len(extents + strides):
            return "its extents or strides do not follow from the launch arguments"
        dims = tuple(bound.text for bound in known[: len(extents)])
        byte_strides = tuple(f"{bound.text} * {element_bytes}" for bound in known[len(extents) :])
        conditions = _conditions(access, known, byte_strides) | {f"{dim} > 0" for dim in dims}
        axes: tuple[int | None, ...] = tuple(reversed(range(len(shape))))
        address = Addresses(self.axis_info).address(window.base)
        if (base := self.ranges.exact(address.base.value)) is None:
            return _UNKNOWN_BASE

        def coordinates(rewriter: Rewriter) -> list[Value]:
            starts = list(rewriter.all_new(reversed(window.starts)))
            offsets = [evaluate(rewriter, polynomial) for polynomial in address.offset.values()]
            return starts + [field for offset in offsets for field in _spelled(rewriter, offset, element_bytes)]

        conditions |= _aligned(base) | address.conditions
        transfer = Transfer(shape, element_bytes, axes, base.text, dims, byte_strides, conditions, coordinates)
        return _floating(transfer) if address.offset else transfer

    def _pointers(self, access: Op) -> Transfer | str:
        pattern = pattern_of(access, self.axis_info)
        shape, element_bytes = pattern.shape, pattern.element_bytes
        if access.name == "load" and not fills_with_zeros(access):
            return "`other` is not zero"
        if pattern.width * element_bytes < VECTOR_BYTES:
            return "it is not known to move 16 aligned bytes at a time"
        address, straight = unclamped_address(self.forms, access.operands[0])
        form = address.offset
        strides = {iota_axis(atom, shape): stride for atom, stride in form.items() if atom}
        outer = [axis for axis in reversed(range(len(shape))) if axis != pattern.axis and shape[axis] > 1]
        if address.base.value.shape or strides.keys() != {pattern.axis, *outer} or strides[pattern.axis] != {(): 1}:
            return "its addresses gather, and so form no box"
        if address.in_int32:
            return "its strides do not follow from the launch arguments"
        if (base := self.ranges.exact(address.base.value)) is None:
            return _UNKNOWN_BASE
        bounds = bounds_of(self.forms, operand(access, "mask"))
        if bounds is None:
            return "its mask is not linear in the indices"
        known = [bound for axis in outer if (bound := self._on_host(strides[axis])) is not None]
        if len(known) < len(outer):
            return "its strides do not follow from the launch arguments"
        byte_strides = tuple(f"{bound.text} * {element_bytes}" for bound in known)
        axes = (pattern.axis, *outer)

        def coordinates(rewriter: Rewriter) -> list[Value]:
            builder = rewriter.builder
            offset, starts = evaluate(rewriter, form.get(None, {})), []
            for axis in axes:
                # A tile that is masked off altogether is emptied along its innermost axis.
                any_kept = bounds.any_kept if axis == pattern.axis else TilePredicate()
                skipped = _skipped(rewriter, shape[axis], [b for at, b in bounds.limits if at == axis], any_kept)
                offset = builder.emit("sub", offset, builder.emit("mul", skipped, evaluate(rewriter, strides[axis])))
                starts.append(builder.cast(skipped, dtypes.int32))
            return starts + _spelled(rewriter, offset, element_bytes)

        dims = tuple(str(shape[axis]) for axis in axes)
        conditions = _conditions(access, known, byte_strides) | _aligned(base)
        conditions |= pattern.conditions | address.conditions | bounds.conditions
        transfer = Transfer(shape, element_bytes, axes, base.text, dims, byte_strides, conditions, coordinates)
        return _floating(transfer._replace(applies=straight.and_also(bounds.applies)))

    def _on_host(self, polynomial: Polynomial) -> HostExpression | None:
        total = host.number(0)
        for scalars, factor in polynomial.items():
            term = host.number(factor)
            for scalar in scalars:
                known = self.ranges.exact(scalar) if isinstance(scalar, Value) else None
                if known is None:
                    return None
                term = host.times(term, known)
            total = host.plus(total, term)
        return None if total.loose else total


def _floating(transfer: Transfer) -> Transfer:
    return transfer._replace(
        axes=(*transfer.axes, None, None),
        dims=transfer.dims + tuple(str(1 << bits) for _, bits in _FLOATING_FIELDS),
        strides=transfer.strides + tuple(str(1 << lowest) for lowest, _ in _FLOATING_FIELDS),
    )


def _aligned(base: HostExpression) -> set[str]:
    return {f"{base.text} > 0 and {base.text} % 16 == 0"}


def _conditions(access: Op, bounds: list[HostExpression], byte_strides: tuple[str, ...]) -> frozenset[str]:
    """A stride of zero, as of a broadcast batch, suits a load. A store's rows would be written in no known order."""
    least = 0 if access.name in LOADS else 1
    valid = frozenset(f"{least} <= {stride} < {_STRIDE_LIMIT} and {stride} % 16 == 0" for stride in byte_strides)
    return valid.union(*(bound.conditions for bound in bounds))


def _skipped(rewriter: Rewriter, extent: int, limits: list[Polynomial], any_kept: TilePredicate) -> Value:
    """How many elements at the end of an axis are masked off."""
    builder = rewriter.builder
    kept = kept_count(rewriter, extent, limits)
    kept = builder.emit("select", any_kept.build(rewriter), kept, builder.const(0, dtypes.int64))
    return builder.emit("sub", builder.const(extent, dtypes.int64), kept)


def _spelled(rewriter: Rewriter, offset: Value, element_bytes: int) -> list[Value]:
    """The coordinates of an offset in the two extra dimensions of a floating map."""
    builder = rewriter.builder
    distance = builder.emit("mul", offset, builder.const(element_bytes, dtypes.int64))
    fields = []
    for lowest, bits in _FLOATING_FIELDS:
        shifted = builder.cast(builder.emit("shr", distance, builder.const(lowest, dtypes.int64)), dtypes.int32)
        fields.append(builder.emit("and", shifted, builder.const((1 << bits) - 1, dtypes.int32)))
    return fields
