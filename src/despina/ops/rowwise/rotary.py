"""Rotary position embeddings."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from despina.ops.checks import INDICES, OperandError, check_choice, check_shape, check_tensor, common_device
from despina.ops.custom_op import CustomOp
from despina.ops.device import device_info, launching_on
from despina.ops.rowwise.kernels import rotary as kernels
from despina.ops.rowwise.rows import cdiv, power_of_two

_AXES = {
    "bshd": "[batch, tokens, heads, dim]",
    "bhsd": "[batch, heads, tokens, dim]",
    "sbhd": "[tokens, batch, heads, dim]",
    "thd": "[tokens, heads, dim]",
}
_TILE_PAIRS = 1024
_PAIRS_PER_THREAD = 8


def rope(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    *,
    positions: Tensor | None = None,
    interleaved: bool = False,
    rotary_dim: int | None = None,
    layout: str = "bshd",
) -> Any:
    """Rotates the first `rotary_dim` elements of each head of `q` and `k`, and returns both, or `q` if `k` is None.

    Element i pairs with i + rotary_dim / 2, or with `interleaved` 2i with 2i + 1. A table is [tokens, W],
    [batch, tokens, W] or [tokens, 1, 1, W], and has an entry for each rotated element or for each pair. With
    `positions`, [tokens] or [batch, tokens], a token uses that row of the table.
    """
    check_choice("layout", layout, _AXES)
    check_tensor("q", q)
    check_shape("q", q.shape, [None] * len(layout), _AXES[layout])
    if k is not None:
        check_tensor("k", k)
        like_q = [None if axis == "h" else size for axis, size in zip(layout, q.shape)]
        check_shape("k", k.shape, like_q, f"{_AXES[layout]}, like `q` but for its heads")
    batch, tokens, _, head_size = _in_order(q, layout).shape
    if positions is not None:
        check_tensor("positions", positions, INDICES)
        wanted = [tokens] if positions.ndim < 2 else [1 if positions.shape[0] == 1 else batch, tokens]
        check_shape("positions", positions.shape, wanted, "[tokens] or [batch, tokens]")
    _check_tables(cos, sin, batch, tokens, positions is not None)
    common_device(q=q, k=k, cos=cos, sin=sin, positions=positions)
    rotary_dim = _rotated_width(rotary_dim, cos.shape[-1], head_size)
    new_q, new_k = _operator(q, k, cos, sin, positions, interleaved, rotary_dim, layout, False)
    return new_q if k is None else (new_q, new_k)


def _check_tables(cos: Tensor, sin: Tensor, batch: int, tokens: int, indexed: bool) -> None:
    check_tensor("cos", cos)
    check_tensor("sin", sin)
    check_shape("sin", sin.shape, cos.shape, "shaped like `cos`")
    if cos.ndim == 3 and not indexed:
        check_shape("cos", cos.shape, [1 if cos.shape[0] == 1 else batch, tokens, None], "[batch, tokens, width]")
    elif cos.ndim == 4:
        check_shape("cos", cos.shape, [None, 1, 1, None], "[positions, 1, 1, width]")
    else:
        check_shape("cos", cos.shape, [None, None], "[positions, width]")
    if cos.ndim != 3 and not indexed and cos.shape[0] < tokens:
        raise OperandError(f"`cos` has {cos.shape[0]} positions for {tokens} tokens; give a longer table")
    if torch.is_grad_enabled() and (cos.requires_grad or sin.requires_grad):
        raise OperandError("`cos` or `sin` requires a gradient, which `rope` does not compute; detach them")


def _rotated_width(given: int | None, table_width: int, head_size: int) -> int:
    if given is None and table_width != head_size:
        raise OperandError(
            f"`cos` is {table_width} wide and a head has {head_size} elements, so say how many rotate: `rotary_dim` is "
            f"{table_width} if the table has an entry for each of them, and {2 * table_width} if one for each pair"
        )
    width = head_size if given is None else given
    if not isinstance(width, (int, torch.SymInt)) or width % 2 or not 0 <= width <= head_size:
        raise OperandError(f"`rotary_dim` is {width!r}, and must be an even integer up to the head size, {head_size}")
    if table_width != width and 2 * table_width != width:
        raise OperandError(f"`cos` is {table_width} wide, and must be as wide as `rotary_dim`, {width}, or half of it")
    return width


def _in_order(x: Tensor, layout: str) -> Tensor:
    """A view as [batch, tokens, heads, dim]."""
    return x[None] if layout == "thd" else x.permute([layout.index(axis) for axis in "bshd"])


def _results(q: Tensor, k: Tensor | None, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(q), q.new_empty(0) if k is None else torch.empty_like(k)


def _rope(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    interleaved: bool,
    rotary_dim: int,
    layout: str,
    backward: bool,
) -> tuple[Tensor, Tensor]:
    results = _results(q, k)
    jobs = [
        (_in_order(x, layout), _in_order(out, layout)) for x, out in zip((q, k), results) if x is not None and x.numel()
    ]
    if not jobs:
        return results
    batch, tokens = jobs[0][0].shape[:2]
    cos, sin = ((table[:, 0, 0] if table.ndim == 4 else table).expand(batch, -1, -1) for table in (cos, sin))
    positions = None if positions is None else positions.expand(batch, tokens)
    rotate = _rotate_in_pytorch if device_info(q.device) is None else _launch
    rotate(jobs, cos, sin, positions, interleaved, rotary_dim, backward)
    return results


def _rotate_in_pytorch(
    jobs: list[tuple[Tensor, Tensor]],
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    interleaved: bool,
    width: int,
    backward: bool,
) -> None:
    first, second = slice(0, width // 2), slice(width // 2, width)
    if interleaved:
        first, second = slice(0, width, 2), slice(1, width, 2)

    def entries(table: Tensor) -> tuple[Tensor, Tensor]:
        if positions is None:
            rows = table[:, : jobs[0][0].shape[1], None].float()
        else:
            known = (positions >= 0) & (positions < table.shape[1])
            rows = torch.full((*positions.shape, 1, table.shape[-1]), torch.nan, dtype=torch.float32)
            rows[known] = table[0, positions[known], None].float()
        return (rows[..., first], rows[..., second]) if table.shape[-1] == width else (rows, rows)

    (cos_a, cos_b), (sin_a, sin_b) = entries(cos), entries(sin)
    if backward:
        sin_a, sin_b = -sin_b, -sin_a
    for x, out in jobs:
        a, b = x[..., first], x[..., second]
        out[..., first], out[..., second] = a * cos_a - b * sin_a, b * cos_b + a * sin_b
        out[..., width:] = x[..., width:]


def _launch(
    jobs: list[tuple[Tensor, Tensor]],
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    interleaved: bool,
    width: int,
    backward: bool,
) -> None:
    batch, tokens, _, head_size = jobs[0][0].shape
    pairs = power_of_two(cdiv(head_size, 2))
    heads = max(1, min(_TILE_PAIRS // pairs, power_of_two(min(x.shape[2] for x, _ in jobs))))
    rows = max(1, min(_TILE_PAIRS // (pairs * heads), power_of_two(batch * tokens)))
    head_tiles = sum(cdiv(x.shape[2], heads) for x, _ in jobs)
    with launching_on(cos.device):
        kernels.rotate[(cdiv(batch * tokens, rows) * head_tiles,)](
            tuple((_with_strides(x), _with_strides(out), x.shape[2]) for x, out in jobs),
            _with_strides(cos),
            _with_strides(sin),
            None if positions is None else _with_strides(positions),
            batch,
            tokens,
            cos.shape[1],
            head_tiles,
            HEAD_SIZE=head_size,
            WIDTH=width,
            PAIRED_TABLES=cos.shape[-1] != width,
            INTERLEAVED=interleaved,
            BACKWARD=backward,
            ROWS=rows,
            HEADS=heads,
            num_warps=max(1, min(rows * heads * pairs // (32 * _PAIRS_PER_THREAD), 4)),
        )


def _with_strides(tensor: Tensor) -> tuple[Any, ...]:
    return tensor, *(stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride()))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, k, cos, sin, positions, *ctx.form, ctx.backward_form = inputs
    ctx.has_k = k is not None
    ctx.save_for_backward(cos, sin, positions)


def _differentiate(ctx: Any, of_q: Tensor, of_k: Tensor) -> tuple[Tensor | None, ...]:
    of_q, of_k = _operator(of_q, of_k if ctx.has_k else None, *ctx.saved_tensors, *ctx.form, not ctx.backward_form)
    return of_q, of_k if ctx.has_k else None, *[None] * 7


_operator = CustomOp("rope", _rope)
_operator.register_fake(_results)
_operator.register_autograd(_differentiate, setup_context=_remember)
