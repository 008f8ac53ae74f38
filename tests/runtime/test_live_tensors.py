"""On the CPU, a pointer that is loaded from a table may reach any tensor that is alive."""

import gc
import weakref

import pytest
import torch

import despina
import despina.language as tl


@despina.jit
def follow(table, out):
    tl.store(out, tl.load(tl.load(table).to(tl.pointer_type(tl.float32))))


def read_through_a_table(tensor):
    out = torch.zeros(1)
    follow[(1,)](torch.tensor([tensor.data_ptr()]), out)
    return out.item()


@pytest.fixture
def thaw():
    yield
    gc.unfreeze()


def test_tensors_are_found_after_each_freeze_and_are_not_kept_alive(thaw):
    first = torch.tensor([1.0])
    gc.freeze()
    assert read_through_a_table(first) == 1
    second = torch.tensor([2.0])
    assert [read_through_a_table(tensor) for tensor in (first, second)] == [1, 2]
    gc.freeze()
    assert [read_through_a_table(tensor) for tensor in (second, first)] == [2, 1] and gc.get_freeze_count()
    reference = weakref.ref(first)
    del first
    assert reference() is None and read_through_a_table(second) == 2


def test_a_subclass_is_found_beside_tensors_that_have_no_memory():
    class Weight(torch.nn.Parameter):
        pass

    others = [torch.eye(2).to_sparse(), torch.empty(4, device="meta")]
    with torch._subclasses.FakeTensorMode():
        others.append(torch.empty(4))
    frozen = gc.get_freeze_count()
    assert read_through_a_table(Weight(torch.tensor([3.0]))) == 3 and gc.get_freeze_count() <= frozen
