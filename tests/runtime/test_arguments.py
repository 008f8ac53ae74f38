"""What a kernel may be given, what it is specialised on, and what is refused."""

import ctypes
import enum
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
import torch

import despina
import despina.language as tl
from despina.interp import DeviceAssertionError
from despina.runtime.errors import ArgumentError, GlobalChangedError, UnknownOptionError

FACTOR = tl.constexpr(2)


@despina.jit
def put(out, value):
    tl.store(out, value)


@despina.jit
def double(x, out, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    tl.store(out + offsets, 2 * tl.load(x + offsets).to(tl.float32))


def described(kernel, value):
    """The type of the second parameter, and whether it is known to be a multiple of 16."""
    source = kernel.warmup(np.zeros(1), value, grid=(1,)).src
    return list(source.signature.values())[1], (1,) in source.attrs


@despina.jit
def ignore(out, value):
    pass


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (0, ("i32", True)),
        (1, ("constexpr", False)),
        (-16, ("i32", True)),
        (2**31 - 1, ("i32", False)),
        (2**31, ("i64", True)),
        (2**63 + 1, ("u64", False)),
        (np.int64(32), ("i32", True)),
        (enum.IntEnum("Mode", "A B").B, ("i32", False)),
        (True, ("u1", False)),
        (1e300, ("fp32", False)),
        (np.float16(1), ("fp32", False)),
        (None, ("constexpr", False)),
        ((1, 2, 0.5), (("constexpr", "i32", "fp32"), False)),
        (torch.zeros(8, dtype=torch.bfloat16), ("*bf16", True)),
        (torch.zeros(8)[1:], ("*fp32", False)),
        (torch.float8_e5m2, ("*fp8e5", True)),
        (torch.float8_e8m0fnu, ("*u8", True)),
        (torch.zeros(4, dtype=torch.float8_e8m0fnu)[1:], ("*u8", False)),
        (despina.reinterpret(torch.zeros(8, dtype=torch.int16), tl.uint16), ("*u16", True)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_specialisation(value, expected):
    assert described(ignore, value) == expected


def test_specialisation_can_be_turned_off():
    never = despina.jit(do_not_specialize=["value"])(ignore.fn)
    unaligned = despina.jit(do_not_specialize_on_alignment=[1])(ignore.fn)
    assert [described(never, value) for value in (1, 16)] == [("i32", False)] * 2
    assert [described(unaligned, value) for value in (1, 16)] == [("constexpr", False), ("i32", False)]


def test_annotations_decide_the_type(backend):
    @despina.jit
    def kernel(out, wide: tl.int64, unsigned: tl.uint8, precise: tl.float64, brain: tl.bfloat16):
        tl.store(out, wide << 40)
        tl.store(out + 1, unsigned)
        tl.store(out + 2, precise)
        tl.store(out + 3, brain)

    out = torch.zeros(4, dtype=torch.float64, device=backend.device)
    kernel[(1,)](out, 1, -1, 0.1, 1.001)
    assert out.tolist() == [2**40, 255, 0.1, 1]


@pytest.mark.parametrize("value", [-3, 2**40, 0.5, float("inf"), True])
def test_numbers_arrive(backend, value):
    out = torch.zeros(1, dtype=torch.float64, device=backend.device)
    put[(1,)](out, value)
    assert out.item() == value


def test_named_tuples_keywords_and_defaults(backend):
    class Source(NamedTuple):
        pointer: torch.Tensor
        step: int

    @despina.jit
    def kernel(out, source, bias=5, *, SCALE: tl.constexpr = 10):
        tl.store(out, tl.load(source.pointer + source.step) * SCALE + bias)

    out = torch.zeros(1, device=backend.device)
    kernel[(1,)](source=Source(torch.arange(4.0, device=backend.device), 3), out=out)
    assert out.item() == 35


@pytest.mark.parametrize("dtype", [np.int8, np.uint32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, bool])
@pytest.mark.parametrize("backend", ["interpreter", "sm_90"], indirect=True)
def test_numpy_arrays(backend, dtype):
    x, out = np.arange(8).astype(dtype), np.zeros(8, np.float32)
    double[(1,)](x, out, 8)
    np.testing.assert_array_equal(out, 2 * x.astype(np.float32))


@pytest.mark.parametrize("make", [np.arange, torch.arange])
def test_a_view_reaches_the_rest_of_its_storage_and_no_further(make):
    storage, out = make(12), np.zeros(16, np.float32)
    double[(1,)](storage[4:6], out, 8)
    assert out[:8].tolist() == list(range(8, 24, 2))
    with pytest.raises(despina.DespinaError, match="out-of-bounds load"):
        double[(1,)](storage[4:6], out, 16)


def test_any_object_with_an_address_and_a_dtype():
    class Buffer:
        dtype, memory = tl.float32, (ctypes.c_float * 1)()

        def data_ptr(self):
            return ctypes.addressof(self.memory)

    with pytest.raises(ArgumentError, match="`out` does not tell its size"):
        put[(1,)](Buffer(), 2.5)
    Buffer.nbytes = 4
    put[(1,)](Buffer(), 2.5)
    assert Buffer.memory[0] == 2.5


def test_a_table_of_addresses_reaches_tensors_that_are_not_arguments(backend):
    @despina.jit
    def kernel(table):
        tl.store(tl.load(table).to(tl.pointer_type(tl.float32)), 3.0)

    hidden = torch.zeros(1, device=backend.device)
    kernel[(1,)](torch.tensor([hidden.data_ptr()], device=backend.device))
    assert hidden.item() == 3


def test_a_read_only_array_may_be_read_and_not_written():
    frozen, out = np.ones(8, np.float32), np.zeros(8, np.float32)
    frozen.flags.writeable = False
    double[(1,)](frozen, out, 8)
    with pytest.raises(ArgumentError, match="`out`, which is a read-only array"):
        double[(1,)](out, frozen, 8)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([1, 2], "(?s)`value`.*not list.*pass a tuple"),
        (object(), "(?s)not object.*tl.constexpr"),
        (2**64, "does not fit in 64 bits"),
        (np.zeros(1, np.complex64), "no element type for complex64"),
    ],
)
def test_unusable_arguments(value, message):
    with pytest.raises(ArgumentError, match=message):
        ignore[(1,)](np.zeros(1), value)


def test_a_number_that_does_not_fit_its_annotation():
    @despina.jit
    def kernel(out, count: int):
        pass

    with pytest.raises(ArgumentError, match=r"2147483648 does not fit.*tl\.int64"):
        kernel[(1,)](np.zeros(1), 2**31)


def test_unusable_calls():
    out = np.zeros(1)
    with pytest.raises(TypeError, match=r"put\(\) missing 1 required positional argument: 'value'"):
        put[(1,)](out)
    with pytest.raises(UnknownOptionError, match="num_warp was specified but unrecognised"):
        put[(1,)](out, 2, num_warp=4)
    with pytest.raises(ArgumentError, match="power of 2"):
        put[(1,)](out, 2, num_warps=3)
    with pytest.raises(ArgumentError, match="outside the GPU's limits"):
        put[(1, 65536)](out, 2)
    put[(0,)](out, 2, extern_libs={"libdevice": "ignored"})
    assert out[0] == 0


@pytest.mark.parametrize(
    ("tensor", "block_shape", "message"),
    [
        (torch.zeros(65)[1:], [16], "base must be 16-byte aligned"),
        (torch.zeros(8, 8).T, [8, 8], "last dimension must be contiguous"),
        (torch.zeros(8, 6), [8, 4], "multiple of 4 elements"),
        (torch.zeros(8, 8), [8], "one rank"),
        (torch.zeros(8, 8), [3, 8], "power of 2"),
    ],
)
def test_unusable_descriptors(tensor, block_shape, message):
    with pytest.raises(ArgumentError, match=message):
        despina.TensorDescriptor.from_tensor(tensor, block_shape)


def test_a_descriptor_fills_beyond_its_edges(backend):
    @despina.jit
    def kernel(source, destination):
        destination.store([0, 0], source.load([2, 0]))

    x, out = torch.ones(5, 12, device=backend.device), torch.full((8, 16), -1.0, device=backend.device)
    kernel[(1,)](*(despina.TensorDescriptor.from_tensor(tensor, [8, 16]) for tensor in (x, out)))
    assert out[:3, :12].eq(1).all() and out.sum() == 36


@pytest.mark.parametrize("grid", [(2, 3, 1, 1), [2, 3, 1, 5, 7], lambda meta: (2, 3, 1, 1)])
def test_only_three_entries_of_a_grid_count(backend, grid):
    @despina.jit
    def count(out):
        tl.atomic_add(out + tl.program_id(0) * 3 + tl.program_id(1), 1)

    out = torch.zeros(6, dtype=torch.int32, device=backend.device)
    for _ in range(3):
        count[grid](out)
    assert out.tolist() == [3] * 6


@pytest.mark.parametrize("target", [None, "sm_90"])
def test_assertions_are_checked_when_everything_is_interpreted(target):
    @despina.jit
    def check(x):
        assert tl.load(x) > 0, "must be positive"

    with despina.configure(target=target):
        check[(1,)](-np.ones(1))
        with despina.configure(interpret=True), pytest.raises(DeviceAssertionError, match="must be positive"):
            check[(1,)](-np.ones(1))


def test_a_compiled_kernel_refuses_arguments_that_it_would_get_wrong(backend):
    @despina.jit
    def strided(out, stride, sizes, BLOCK: tl.constexpr):
        at = tl.arange(0, BLOCK)
        tl.store(out + at * stride, 1, at < sizes[0])

    out = torch.zeros(64, device=backend.device)
    right = {"out": out, "stride": 1, "sizes": (16,), "BLOCK": 32}
    launch = strided.warmup(**right, grid=(1,))[(1,)]
    for name, value in [("out", out[1:]), ("out", out.half()), ("stride", 2), ("sizes", (17,)), ("BLOCK", 64)]:
        with pytest.raises(ArgumentError, match=f"in which `{name}`"):
            launch(*(right | {name: value}).values())
    assert not out.any()
    launch(out, None, (32,), tl.constexpr(32))
    assert out.sum() == 32


def test_a_changed_global_is_an_error_and_an_equal_one_is_not(monkeypatch):
    @despina.jit
    def kernel(out):
        tl.store(out, FACTOR)

    kernel[(1,)](np.zeros(1))
    monkeypatch.setitem(globals(), "FACTOR", tl.constexpr(2))
    kernel[(1,)](np.zeros(1))
    monkeypatch.setitem(globals(), "FACTOR", tl.constexpr(3))
    with pytest.raises(GlobalChangedError, match="FACTOR has changed"):
        kernel[(1,)](np.zeros(1))
