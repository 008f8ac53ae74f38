"""Checked addresses, wrapping offsets, atomics and windows."""

import numpy as np
import pytest

from despina.core.dtypes import PointerType, float32, int1, int8, int32, int64, uint32
from despina.core.errors import Location
from despina.interp import MemoryAccessError

pytestmark = pytest.mark.filterwarnings("error")


def test_out_of_bounds_names_the_line_argument_index_and_program(sketch):
    kernel = sketch(x=float32)
    start = kernel.emit("mul", kernel.emit("program_id", axis=0), kernel.const(8, int32))
    offsets = kernel.emit("add", kernel.broadcast(start, (8,)), kernel.emit("iota", size=8))
    kernel.location = Location("kernel.py", 12)
    kernel.load(kernel.at("x", offsets))
    with pytest.raises(MemoryAccessError) as caught:
        kernel.launch(np.zeros(13, np.float32), grid=(2, 1, 1))
    for part in ("line 12", "index 13 of `x`", "program (1, 0, 0)", "0 to 12", "element [5]"):
        assert part in str(caught.value)


def test_a_pointer_may_not_wander_into_its_neighbour(sketch):
    kernel = sketch(x=int32, y=int32)
    kernel.store(kernel.at("x", kernel.const(4, int32)), kernel.const(1, int32))
    both = np.zeros(8, np.int32)
    with pytest.raises(MemoryAccessError, match="index 4 of `x`"):
        kernel.launch(both[:4], both[4:])
    kernel.launch(both, both[4:])
    assert both[4] == 1


def test_pointers_from_memory_reach_any_region(sketch):
    kernel = sketch(table=PointerType(int32), x=int32, y=int32)
    kernel.store(kernel.load(kernel.span("table", (2,))), kernel.const(7, int32, (2,)))
    x, y = np.zeros(2, np.int32), np.zeros(2, np.int32)
    kernel.launch(np.array([x.ctypes.data + 4, y.ctypes.data]), x, y)
    assert (x.tolist(), y.tolist()) == ([0, 7], [7, 0])
    with pytest.raises(MemoryAccessError, match="came from memory"):
        kernel.launch(np.array([0, y.ctypes.data]), x, y)


def test_misaligned_access(sketch):
    kernel = sketch(x=int8)
    kernel.load(kernel.emit("bitcast", kernel.at("x", kernel.const(2, int32)), dtype=PointerType(int32)))
    with pytest.raises(MemoryAccessError, match=r"misaligned load.*2 bytes into `x`"):
        kernel.launch(np.zeros(16, np.int8))


@pytest.mark.parametrize("dtype", [int32, uint32], ids=str)
def test_an_offset_wraps_before_it_is_added(sketch, dtype):
    """Element 1 has the offset 2**32 + 1."""
    kernel = sketch(x=int32)
    lanes, factor = kernel.cast(kernel.emit("iota", size=2), dtype), kernel.const(2**16, dtype, (2,))
    offsets = kernel.emit("add", kernel.emit("mul", kernel.emit("mul", lanes, factor), factor), lanes)
    kernel.store(kernel.at("x", offsets), kernel.const(1, int32, (2,)))
    kernel.launch(x := np.zeros(2, np.int32))
    assert x.tolist() == [1, 1]


def test_atomics_on_one_address_take_turns(sketch):
    kernel = sketch(counts=int32, seen=int32)
    bins = kernel.emit("rem", kernel.emit("iota", size=8), kernel.const(3, int32, (8,)))
    operands = kernel.at("counts", bins), kernel.const(2, int32, (8,)), kernel.const(1, int1, (8,))
    kernel.store(kernel.span("seen", (8,)), kernel.emit("atomic", *operands, kind="add", order="relaxed", scope="gpu"))
    counts, seen = np.zeros(3, np.int32), np.zeros(8, np.int32)
    kernel.launch(counts, seen)
    assert (counts.tolist(), seen.tolist()) == ([6, 6, 4], [0, 0, 0, 2, 2, 2, 4, 4])


def test_windows_fill_and_drop_what_lies_outside(sketch):
    kernel = sketch(x=float32, out=float32)
    extents = [kernel.const(number, int32) for number in (3, 6)]
    strides = [kernel.const(number, int64) for number in (8, 1)]
    starts = [kernel.const(number, int32) for number in (-1, 4)]
    geometry = [kernel.pointers["x"], *extents, *strides, *starts]
    kernel.store(kernel.span("out", (2, 4)), kernel.emit("descriptor_load", *geometry, shape=(2, 4), nan_fill=True))
    kernel.create("descriptor_store", [*geometry, kernel.const(-1, float32, (2, 4))], {"shape": (2, 4)})
    x, out = np.arange(24, dtype=np.float32), np.zeros((2, 4), np.float32)
    kernel.launch(x, out)
    np.testing.assert_array_equal(out, [[np.nan] * 4, [4, 5, np.nan, np.nan]])
    assert np.flatnonzero(x < 0).tolist() == [4, 5]
