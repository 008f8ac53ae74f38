"""A length, offset or index that names no place is an error: on the host for CPU tensors, and else in a kernel."""

import math

import pytest
import torch

import despina
from despina import ops
from despina.interp import DeviceAssertionError
from despina.ops.flash_attention import reference as attention_reference
from despina.ops.gemm import reference as gemm_reference


def ones(*shape):
    return torch.ones(shape, dtype=torch.bfloat16)


def append(table=None, length=None, slots=None):
    """Three tokens, into two pages of four. Returns how many were written."""
    new, keys, values = ones(1, 3, 1, 16), 0 * ones(2 if table or slots else 1, 4, 1, 16), 0 * ones(2, 4, 1, 16)
    where = [None if given is None else torch.tensor([given]) for given in (table, length, slots)]
    ops.append_to_cache(new, new, keys, values[: len(keys)], *where[:2], slots=where[2])
    return int(keys.sum()) // 16


def paged(table, length, page_size=4, **options):
    cache = ones(2, page_size, 2, 16)
    table = None if table is None else torch.tensor(table)
    cache = cache[:1] if table is None else cache
    return ops.paged_attention(ones(1, 1, 2, 16), cache, cache, table, torch.tensor([length]), **options)


def attend(tokens, **given):
    x = ones(1, tokens, 1, 16)
    return ops.attention(x, x, x, **{name: torch.tensor(value) for name, value in given.items()})


def multiply(**given):
    b = ones(2, 16, 16) if "ragged_m" in given else ones(16, 16)
    return ops.matmul(ones(3, 16), b, **{name: torch.tensor(value) for name, value in given.items()})


def experts(index):
    weights = ones(2, 16, 16)
    return ops.experts(ones(1, 16), torch.tensor([[0, index]]), ones(1, 2), weights, weights, activation="relu")


# The call, and what the host and the kernel say.
WRONG = {
    "append past the table": (lambda: append([0, 1], 6), "3 more do not fit", "no page"),
    "append to an unallocated page": (lambda: append([0, -1], 2), "page -1", "no page"),
    "append to a page past the cache": (lambda: append([0, 2], 2), "page 2", "no page"),
    "append before the start": (lambda: append([0, 1], -1), "has -1 tokens", "no page"),
    "append past a plain cache": (lambda: append(None, 2), "room for 4", "do not fit"),
    "slot past the cache": (lambda: append(slots=[0, 1, 8]), "`slots` holds 8", "`slots`"),
    "length past the table": (lambda: paged([[0, 1]], 9), "length of 9", "length"),
    "length past a plain cache": (lambda: paged(None, 1 << 40), "room for 0 to 4", "length"),
    "page past the cache": (lambda: paged([[0, 2]], 5), "page 2", "page"),
    "missing page of a late split": (lambda: paged([[0] * 9 + [-1]], 577, 64, splits=3), "page -1", "page"),
    "table offsets": (lambda: paged([0, 1], 3, table_offsets=torch.tensor([0, 3])), "offsets", "offsets"),
    "key length": (lambda: attend(80, key_lengths=[81]), "length of 81", "length"),
    "negative query length": (lambda: attend(8, query_lengths=[-1]), "length of -1", "length"),
    "falling offsets": (lambda: attend(200, query_offsets=[0, 9, 5], key_offsets=[0, 5, 9]), "must rise", "must rise"),
    "ragged_m falls": (lambda: multiply(ragged_m=[0, 2, 1]), "`ragged_m`", "must rise"),
    "ragged_m past the rows": (lambda: multiply(ragged_m=[0, 2, 4]), "within 0 to 3", "must rise"),
    "ragged_k past K": (lambda: multiply(ragged_k=[0, 17]), "`ragged_k`", "must rise"),
    "gather": (lambda: multiply(gather=[0, 3]), "`gather` holds 3", "`gather`"),
    "scatter": (lambda: multiply(scatter=[0, 1, 3]), "`scatter` holds 3", "past the last"),
    "scatter twice": (lambda: multiply(scatter=[1, 0, 1]), "row 1 more than once", "more than once"),
    "logits of NaN": (lambda: ops.sample(math.nan * ones(1, 40)), "holds NaN", "holds NaN"),
}


@pytest.mark.parametrize("case", WRONG)
def test_the_host_refuses(case):
    call, message, _ = WRONG[case]
    with pytest.raises(ops.OperandError, match=message):
        call()


@pytest.mark.parametrize("case", WRONG)
def test_a_kernel_refuses(case, monkeypatch):
    """The host's checks are off, as they are for a GPU. The simulator fails any access that leaves a tensor."""
    for module, name in (
        (attention_reference, "check_values"),
        (attention_reference, "slots_of"),
        (gemm_reference, "check_values"),
    ):
        monkeypatch.setattr(module, name, lambda *arguments: None)
    call, _, message = WRONG[case]
    with despina.configure(target="sm_90"), pytest.raises(DeviceAssertionError, match=message):
        call()


@pytest.mark.parametrize("device", ["pytorch", "sm_90"], indirect=True)
def test_a_refused_append_writes_nothing(device):
    cache, new = 0 * ones(2, 4, 1, 16), ones(1, 3, 1, 16)
    with pytest.raises(ops.OperandError):
        ops.append_to_cache(new, new, cache, cache, torch.tensor([[0, 1]]), torch.tensor([7]))
    assert not cache.any()


def test_padding_is_no_error(device):
    with torch.device(device):
        assert (append([0, 1], 5), append([-1, -1], 9), append([-1, 1], 4), append(slots=[7, -1, 0])) == (3, 0, 3, 2)
        assert paged([[-1, 1, 99]], 8, window=(3, 0)).eq(1).all() and not paged([[-1, -1]], 0).any()
        rows = multiply(ragged_m=[0, 1, 2], gather=[2, -1, 99], scatter=[1, -1, 1])
        assert rows[:, 0].tolist() == [0, 16, 0]
        assert all(torch.equal(2 * experts(index), experts(1)) for index in (-1, 2, 3))


@pytest.mark.gpu
def test_a_replayed_graph_stops_at_an_append_past_the_table(python):
    script = """
import torch
from despina import ops

with torch.device("cuda"):
    new, keys, values = torch.ones(1, 1, 1, 16), torch.zeros(2, 4, 1, 16), torch.zeros(2, 4, 1, 16)
    table, lengths = torch.tensor([[0, 1]]), torch.tensor([0])
ops.append_to_cache(new, new, keys, values, table, lengths)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    lengths += 1
    ops.append_to_cache(new, new, keys, values, table, lengths)
for _ in range(8):
    graph.replay()
    print(int(keys.sum()) // 16, flush=True)
"""
    done = python("-c", script, check=False)
    assert done.returncode and done.stdout.split() == list("2345678")
    assert "`block_table` has no page" in done.stderr
