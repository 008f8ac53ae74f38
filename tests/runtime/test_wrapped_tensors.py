"""Objects that pass a PyTorch tensor to a kernel under a shape of their own, as packed formats do."""

from types import SimpleNamespace

import pytest
import torch

import despina
import despina.language as tl
from despina.core.errors import DespinaError
from despina.runtime.arguments.arrays import storage_bounds


def wrapped(data, logical_length):
    return SimpleNamespace(
        data=data,
        shape=[logical_length],
        dtype=data.dtype,
        device=data.device,
        data_ptr=data.data_ptr,
        stride=data.stride,
    )


@despina.jit
def fetch(source, out, index):
    tl.store(out, tl.load(source + index))


@pytest.mark.parametrize("logical_length", [8, 128])
def test_accesses_are_checked_against_the_tensor_inside(logical_length):
    source, out = wrapped(torch.arange(64, dtype=torch.uint8), logical_length), torch.zeros(1, dtype=torch.uint8)
    fetch[(1,)](source, out, 63)
    assert out.item() == 63
    with pytest.raises(DespinaError, match="source"):
        fetch[(1,)](source, out, 64)


@pytest.mark.parametrize("logical_length", [8, 128])
def test_overlap_is_judged_by_the_tensor_inside(logical_length):
    memory = torch.zeros(128, dtype=torch.uint8)
    first_half = wrapped(memory[:64], logical_length)
    assert storage_bounds(first_half) == (memory.data_ptr(), memory.data_ptr() + 128)
