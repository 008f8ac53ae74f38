"""Assertions on the offsets and indices of a GEMM. They are kernels of their own, so that its main loop has none."""

import despina
import despina.language as tl

CHECKED_AT_ONCE = 1024
_BLOCK = tl.constexpr(CHECKED_AT_ONCE)


@despina.jit
def assert_offsets(offsets: tl.tensor, groups: tl.tensor, end: tl.tensor, GROUPS: tl.constexpr) -> None:
    each = tl.arange(0, GROUPS)
    first = tl.load(offsets + tl.minimum(each, groups))
    last = tl.load(offsets + tl.minimum(each + 1, groups))
    rises = (first >= 0) & (first <= last) & (last <= end)
    tl.device_assert(rises, "`ragged_m` or `ragged_k` must rise within 0 to the length of its axis")


@despina.jit(debug=True, do_not_specialize=["groups", "end"])
def check_offsets_kernel(offsets: tl.tensor, groups: tl.tensor, end: tl.tensor, GROUPS: tl.constexpr) -> None:
    assert_offsets(offsets, groups, end, GROUPS)


@despina.jit(debug=True, do_not_specialize=["groups", "m", "a_rows", "out_rows"])
def check_rows_kernel(
    gather: tl.tensor | None,
    scatter: tl.tensor | None,
    writers: tl.tensor | None,
    offsets: tl.tensor | None,
    groups: tl.tensor,
    m: tl.tensor,
    a_rows: tl.tensor,
    out_rows: tl.tensor,
) -> None:
    """`writers` is zero at first, and counts the rows of the product that go to each row of the result."""
    rows = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    used = rows < m
    if offsets is not None:
        used = used & (rows >= tl.load(offsets)) & (rows < tl.load(offsets + groups))
    if gather is not None:
        sources = tl.load(gather + rows, used, -1)
        tl.device_assert(sources < a_rows, "`gather` names a row past the last; use -1 for padding")
    if scatter is not None:
        targets = tl.load(scatter + rows, used, -1)
        tl.device_assert(targets < out_rows, "`scatter` names a row past the last; raise `out_rows`, or use -1")
        written = (targets >= 0) & (targets < out_rows)
        earlier = tl.atomic_add(writers + targets, 1, written, sem="relaxed")
        tl.device_assert(earlier == 0, "`scatter` names a row more than once", written)
