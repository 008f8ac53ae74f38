"""Atomic additions of a dot's result, which TMA performs where nothing can tell."""

import pytest
import torch

import despina
import despina.language as tl

backends_with_tma = pytest.mark.parametrize(
    "backend", ["sm_90", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


@despina.jit
def add_products(A, B, SUMS, SEEN, rows, pitch, SEM: tl.constexpr, SCOPE: tl.constexpr, THEN: tl.constexpr):
    """Every program adds a product to each tile of rows."""
    down, across = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    b = tl.load(B + (tl.program_id(0) * 64 + down) * 64 + across)
    for first in range(0, rows, 64):
        inside = first + down < rows
        product = tl.dot(tl.load(A + (first + down) * 64 + across, mask=inside, other=0.0), b)
        sums = SUMS + (first + down) * pitch + across
        before = tl.atomic_add(sums, product.to(SUMS.dtype.element_ty), mask=inside, sem=SEM, scope=SCOPE)
        if THEN == "use the result":
            tl.store(SEEN + (first + down) * 64 + across, before, mask=inside)
    if THEN == "read the sums":
        tl.store(SEEN + down * 64 + across, tl.load(SUMS + down * pitch + across))


def run(device, programs, dtype=torch.float32, sem="relaxed", scope="gpu", then=""):
    """Checks the sums, and tells whether TMA made them."""
    generator, rows = torch.Generator().manual_seed(0), 150
    a, b = (torch.randint(-1, 2, (count, 64), generator=generator).half() for count in (rows, 64 * programs))
    sums, seen = torch.ones(192, 80, dtype=dtype, device=device), torch.zeros(rows, 64, dtype=dtype, device=device)
    kernel = add_products[(programs,)](a.to(device), b.to(device), sums, seen, rows, 80, sem, scope, then)
    expected = torch.ones(192, 80, dtype=torch.float64)
    expected[:rows, :64] += a.double() @ b.double().view(programs, 64, 64).sum(0)
    assert torch.equal(sums.cpu().double(), expected)
    if then == "use the result":
        assert (seen == 1).all()
    elif then == "read the sums":
        assert torch.equal(seen[:64].cpu().double(), expected[:64, :64])
    return "cp.reduce.async.bulk" in kernel.asm["ptx"]


@backends_with_tma
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int32])
def test_tma_adds_within_the_mask(backend, dtype):
    assert run(backend.device, 3, dtype) == (backend.device == "cpu" or torch.cuda.get_device_capability() >= (9, 0))


@backends_with_tma
@pytest.mark.parametrize(
    "options", [{"sem": "acq_rel"}, {"scope": "sys"}, {"then": "use the result"}, {"then": "read the sums"}], ids=str
)
def test_threads_add_where_the_order_could_be_seen(backend, options):
    assert not run(backend.device, 1, **options)
