"""Loads, stores and atomics. Every address is checked before any is touched.

A tile whose rows are contiguous is tested a row at a time, by the row's two ends, and is then moved as vectors. Only a
row that leaves its region has its mask looked at. Any other tile, or one that fails those tests, has its addresses
written out, and the support library checks and moves it an element at a time.
"""

from __future__ import annotations

from contextlib import AbstractContextManager

from despina.core import dtypes
from despina.ir import Op, Type, constant_of, operand
from despina.ir.table import pointee
from despina.native import indices
from despina.native.code import Vector, constant, constants
from despina.native.context import Context, word
from despina.native.elementwise import float_arithmetic
from despina.native.formats import kind_of
from despina.native.indices import Index, Nest, row_major
from despina.native.records import Evidence, Status, Table
from despina.native.rows import Rows, contiguous_rows, holds, surely_true
from despina.native.tiles import Buffer

_DESCRIPTOR_ALIGNMENT = 16


class Access:
    """One memory operation. The method that has the operation's name writes its code."""

    def __init__(self, context: Context, op: Op) -> None:
        self.context, self.code, self.tiles, self.op = context, context.code, context.tiles, op
        self.pointers, self.mask = op.operands[0], operand(op, "mask")
        self.is_masked = not constant_of(self.mask)
        self.type = Type(pointee(self.pointers.dtype), self.pointers.shape)
        self.size = self.type.dtype.bytes
        self.rows = contiguous_rows(self.tiles, self.pointers) if op.name in ("load", "store") else None
        self.order = self.rows.order if self.rows else row_major(self.type.shape)
        self.table = context.table(self.pointers, writes=op.name != "load")
        if op in context.descriptors:
            self._check_descriptor(context.descriptors[op])

    def load(self) -> None:
        code, tiles, rows, other = self.code, self.tiles, self.rows, self.op.operands[2]
        self._fence()
        if not self.type.shape:
            result = code.variable(tiles.scalar(other))
            with code.when(tiles.scalar(self.mask)):
                code.set(result, code.load(self._checked_scalar(), result.kind))
            tiles.scalars[self.op.result] = result
            self._fence()
            return
        buffer = tiles.allocate(self.type, self.order)
        is_direct = self._test_rows(rows) if rows else constant(0, "i1")
        with code.when(code.invert(is_direct), rarely=bool(rows)), tiles.temporaries():
            self._move_elements("gather", buffer, *self._checked_elements())
        if rows:
            buffer = self._load_rows(rows, is_direct, buffer)
        elif self.is_masked:
            with tiles.each_vector(self.type) as index:
                mask = tiles.vector(self.mask, index)
                tiles.write(buffer, index, code.select(mask, tiles.read(buffer, index), tiles.vector(other, index)))
        tiles.adopt(self.op.result, buffer)
        self._fence()

    def store(self) -> None:
        code, tiles, rows, data = self.code, self.tiles, self.rows, self.op.operands[1]
        self._fence()
        if self.context.can_pause:
            self.context.note_write(tiles.anywhere(self.type, lambda index: tiles.vector(self.mask, index)))
        if not self.type.shape:
            with code.when(tiles.scalar(self.mask)):
                code.store(self._checked_scalar(), tiles.scalar(data))
            return
        with tiles.temporaries():
            buffer = tiles.allocate(self.type, self.order)
            is_direct = self._test_rows(rows) if rows else constant(0, "i1")
            if rows:
                is_full = surely_true(tiles, self.mask, self.type.size)
                with rows.nest.run() as row:
                    start = self._row_start(row, is_direct, buffer)
                    with self._each_vector(rows) as index:
                        self._store_vector(self._along(rows, start, index), index, is_full)
            else:
                tiles.fill(buffer, data)
            with code.when(code.invert(is_direct), rarely=bool(rows)):
                self._move_elements("scatter", buffer, *self._checked_elements())

    def atomic(self) -> None:
        code, tiles = self.code, self.tiles
        result = tiles.allocate(self.type)
        with tiles.temporaries():
            addresses, mask = self._checked_elements()
            with tiles.each_element(self.type) as index:
                tiles.write(result, index, constant(0, kind_of(self.type.dtype)))
                with code.when(tiles.read(mask, index)):
                    address = code.convert("inttoptr", tiles.read(addresses, index), "ptr")
                    tiles.write(result, index, self._update(address, index))
        tiles.adopt(self.op.result, result)

    cas = atomic

    def _update(self, address: Vector, index: Index) -> Vector:
        """Swap in the new value, and try again if another thread changed the old one meanwhile."""
        code, kind = self.code, f"i{8 * self.size}"
        operands = [self.tiles.vector(value, index) for value in self.op.operands[1:-1]]
        again = code.label()
        code.enter(again)
        old_bits = code.emit(f"load atomic {kind}, {address} monotonic, align {self.size}", kind)
        old = code.convert("bitcast", old_bits, kind_of(self.type.dtype))
        new_bits = code.as_integer(self._updated(old, *operands))
        pair = code.emit(f"cmpxchg {address}, {old_bits}, {new_bits} seq_cst seq_cst", f"{{{kind}, i1}}")
        code.leave_unless(code.emit(f"extractvalue {pair}, 1", "i1"), again)
        if self.context.can_pause:
            self.context.note_write(code.compare("ne", old_bits, new_bits))
        return old

    def _updated(self, old: Vector, *operands: Vector) -> Vector:
        code, dtype, data = self.code, self.type.dtype, operands[-1]
        if self.op.name == "cas":
            return code.select(code.compare("eq", code.as_integer(old), code.as_integer(operands[0])), data, old)
        kind = self.op.attrs["kind"]
        if kind == "exch":
            return data
        if kind in ("min", "max"):
            return code.intrinsic(("s" if dtype.kind == "int" else "u") + kind, old, data)
        return float_arithmetic(code, "fadd", dtype, old, data) if dtype.kind == "float" else code.op(kind, old, data)

    def _fence(self) -> None:
        if self.op.attrs.get("order") or self.op.attrs.get("volatile"):
            self.code.line("fence seq_cst")

    # Checks

    def _check_descriptor(self, descriptor: Op) -> None:
        code, rank = self.code, len(self.type.shape)
        base, *geometry = descriptor.operands[: 1 + 3 * rank]
        amounts = self.tiles.scalar(base)
        for count in (*geometry[rank : 2 * rank - 1], geometry[-1]):
            amounts = code.op("or", amounts, code.op("mul", code.resize(self.tiles.scalar(count), "i64"), self.size))
        with code.when(code.compare("ne", code.op("and", amounts, _DESCRIPTOR_ALIGNMENT - 1), 0), rarely=True):
            self.context.fault(self.op, [base, *geometry])

    def _region(self, address: Vector) -> tuple[Vector, Vector]:
        """The first address and the end of the region that an access at this address most likely belongs to."""
        code, origins = self.code, self.context.origins.of(self.pointers)
        if origins is not None and len(origins) == 1:
            pair = word(code, self.table, Table.PAIRS)
        else:
            pair = code.call("despina_find", "ptr", self.table, address, constant(self.size))
        return code.load(pair, "i64"), code.load(word(code, pair, 1), "i64")

    def _lies_in(self, region: tuple[Vector, Vector], addresses: Vector, nbytes: int) -> Vector:
        code = self.code
        first, last = (code.splat(end, addresses.width) for end in (region[0], code.op("sub", region[1], nbytes)))
        return code.op("and", code.compare("sge", addresses, first), code.compare("sle", addresses, last))

    def _is_aligned(self, address: Vector) -> Vector:
        return self.code.compare("eq", self.code.op("and", address, self.size - 1), 0)

    def _checked_scalar(self) -> Vector:
        code, address = self.code, self.tiles.scalar(self.pointers)
        is_safe = code.op("and", self._lies_in(self._region(address), address, self.size), self._is_aligned(address))
        with code.when(code.invert(is_safe), rarely=True), self.tiles.temporaries():
            self._checked_elements()
        return code.convert("inttoptr", address, "ptr")

    def _checked_elements(self) -> tuple[Buffer, Buffer]:
        """Write out the addresses and the mask, and end the program unless every access is permitted."""
        code, tiles, context = self.code, self.tiles, self.context
        addresses = tiles.allocate(Type(dtypes.int64, self.type.shape), self.order)
        mask = tiles.allocate(self.mask.type, self.order)
        with tiles.each_vector(self.type, self.order) as index:
            tiles.write(addresses, index, tiles.vector(self.pointers, index))
            tiles.write(mask, index, tiles.vector(self.mask, index))
        arguments = tiles.address(addresses), tiles.address(mask), constant(self.type.size), constant(self.size)
        with code.when(code.compare("eq", code.call("despina_check", "i64", self.table, *arguments), 0), rarely=True):
            if self.op in context.descriptors:
                context.fault(self.op, context.descriptors[self.op].operands[: 1 + 3 * len(self.type.shape)])
            else:
                axis = self.rows.axis if self.rows else -1
                mask_at = 1 if self.op.name == "load" else len(self.op.operands) - 1
                evidence = Evidence(0, addresses.offset, axis), Evidence(mask_at, mask.offset, axis)
                context.leave(Status.FAULTED, self.op, evidence)
        return addresses, mask

    def _test_rows(self, rows: Rows) -> Vector:
        """Whether every row is contiguous and aligned, and has in one region all that its mask lets through."""
        code, tiles, length = self.code, self.tiles, 1 << rows.bits
        region = self._region(tiles.vector(self.pointers, (0,) * len(self.order)))
        passes = code.variable(constant(1, "i1"))
        for premise in rows.premises:
            if not premise.varies:
                code.update(passes, "and", holds(tiles, premise, length))
        with rows.nest.run() as row:
            for premise in rows.premises:
                if premise.varies:
                    code.update(passes, "and", holds(tiles, premise, length))
            start = tiles.vector(self.pointers, indices.first_lane(row))
            code.update(passes, "and", self._is_aligned(start))
            is_inside = self._lies_in(region, start, length * self.size)
            if not self.is_masked:
                code.update(passes, "and", is_inside)
            else:
                with code.when(code.invert(is_inside), rarely=True), self._each_vector(rows) as index:
                    width = indices.width_of(index)
                    first = code.op("add", start, code.op("mul", self._column(rows, index), self.size))
                    steps = constants(range(0, width * self.size, self.size), "i64")
                    is_outside = code.invert(
                        self._lies_in(region, code.op("add", code.splat(first, width), steps), self.size)
                    )
                    strays = code.any(code.op("and", is_outside, tiles.vector(self.mask, index)))
                    code.update(passes, "and", code.invert(strays))
        return code.get(passes)

    # Moves

    def _move_elements(self, direction: str, data: Buffer, addresses: Buffer, mask: Buffer) -> None:
        buffers = map(self.tiles.address, (data, addresses, mask))
        self.code.call(f"despina_{direction}{self.size}", "void", *buffers, constant(self.type.size))

    def _each_vector(self, rows: Rows) -> AbstractContextManager[Index]:
        """Along the row that the loops of `rows` are at."""
        along, bits = rows.order[: rows.bits], self.tiles.lane_bits
        return Nest(self.code, self.type.shape, along[bits:], along[:bits], rows.nest.index).run()

    def _column(self, rows: Rows, index: Index) -> Vector:
        return indices.position_of(self.code, tuple(index[position] for position in rows.order[: rows.bits]))

    def _along(self, rows: Rows, start: Vector, index: Index) -> Vector:
        return self.code.offset(start, self._column(rows, index), kind_of(self.type.dtype))

    def _row_start(self, row: Index, is_direct: Vector, buffer: Buffer) -> Vector:
        """A tile that is moved by elements passes through `buffer`, so that one loop serves both ways."""
        first = indices.first_lane(row)
        address = self.code.convert("inttoptr", self.tiles.vector(self.pointers, first), "ptr")
        return self.code.select(is_direct, address, self.tiles.address(buffer, first))

    def _load_rows(self, rows: Rows, is_direct: Vector, buffer: Buffer) -> Buffer:
        """One whole row of floats is used where it lies, if the launch writes nothing in its region."""
        code, tiles = self.code, self.tiles
        is_full, stays, result = surely_true(tiles, self.mask, self.type.size), constant(0, "i1"), buffer
        if rows.bits == len(self.order) and self.type.dtype.kind == "float" and not self.context.can_pause:
            is_unwritten = code.compare("ne", code.load(word(code, self.table, Table.UNWRITTEN), "i64"), 0)
            stays = code.op("and", code.op("and", is_direct, is_full), is_unwritten)
            result = buffer._replace(start=self._row_start(rows.nest.index, stays, buffer))
        with code.when(code.invert(stays)), rows.nest.run() as row:
            start = self._row_start(row, is_direct, buffer)
            with self._each_vector(rows) as index:
                tiles.write(buffer, index, self._load_vector(self._along(rows, start, index), index, is_full))
        return result

    def _load_vector(self, address: Vector, index: Index, is_full: Vector) -> Vector:
        """Only a partial vector takes a masked instruction, which is emulated or slow on most processors."""
        code, kind, width = self.code, kind_of(self.type.dtype), indices.width_of(index)
        if not self.is_masked:
            return code.load(address, kind, width)
        result, plain, end = code.variable(constant(0, kind, width)), code.label(), code.label()
        with code.when(code.invert(is_full)):
            mask, other = self.tiles.vector(self.mask, index), self.tiles.vector(self.op.operands[2], index)
            code.leave_unless(code.any(code.invert(mask)), plain)
            code.set(result, other)
            code.leave_unless(code.any(mask), end)
            code.set(result, code.masked_load(address, mask, other))
            code.leave(end)
        code.enter(plain)
        code.set(result, code.load(address, kind, width))
        code.enter(end)
        return code.get(result)

    def _store_vector(self, address: Vector, index: Index, is_full: Vector) -> None:
        code, data = self.code, self.tiles.vector(self.op.operands[1], index)
        plain, end = code.label(), code.label()
        if self.is_masked:
            with code.when(code.invert(is_full)):
                mask = self.tiles.vector(self.mask, index)
                code.leave_unless(code.any(code.invert(mask)), plain)
                code.leave_unless(code.any(mask), end)
                code.masked_store(address, mask, data)
                code.leave(end)
        code.enter(plain)
        code.store(address, data)
        code.enter(end)
