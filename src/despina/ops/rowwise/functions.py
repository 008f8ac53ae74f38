"""The public functions, which check their arguments and call the custom operators."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from despina.ops.checks import FLOATS, INDICES, OperandError, check_choice, check_shape, check_tensor, common_device
from despina.ops.replay import replayed
from despina.ops.rowwise import custom_ops
from despina.ops.rowwise.activation import Activation, activated_shape, as_activation, seam_of
from despina.ops.rowwise.output import needs_gradient

_ROPE_LAYOUTS = {
    "bshd": "[batch, tokens, heads, dim]",
    "bhsd": "[batch, heads, tokens, dim]",
    "sbhd": "[tokens, batch, heads, dim]",
    "thd": "[tokens, heads, dim]",
}


class Normalized(NamedTuple):
    """`total` is what was normalised: `x + residual`, or `x`. The statistics are FP32, one for each row."""

    out: Any
    total: Tensor
    mean: Tensor | None
    rstd: Tensor


@replayed
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    **options: Any,
) -> Any:
    """`x / sqrt(mean(x**2) + eps) * weight`. With a `residual` it normalises `x + residual`, and returns that sum too.

    The other keywords are those of `norm_forward`.
    """
    out, total, _, _ = norm_forward(x, weight, None, eps, subtract_mean=False, residual=residual, **options)
    return out if residual is None else (out, total)


@replayed
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    **options: Any,
) -> Any:
    """`(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias`, and otherwise like `rms_norm`."""
    out, total, _, _ = norm_forward(x, weight, bias, eps, subtract_mean=True, residual=residual, **options)
    return out if residual is None else (out, total)


@replayed
def norm_forward(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    subtract_mean: bool,
    residual: Tensor | None = None,
    zero_centered: bool = False,
    out_dtype: torch.dtype | None = None,
    out_format: str | None = None,
    **quantization: Any,
) -> Normalized:
    """Either norm, with what `norm_backward` needs. With `zero_centered` the gain is `1 + weight`.

    An `out_format`, with the keywords of `quantize`, makes `out` a `QuantizedTensor`.
    """
    _check_rows("x", x)
    _check_like("weight", weight, x.shape[-1:], "as long as the last axis of `x`")
    _check_like("bias", bias, x.shape[-1:], "as long as the last axis of `x`")
    _check_like("residual", residual, x.shape, "shaped like `x`")
    common_device(x=x, weight=weight, bias=bias, residual=residual)
    if not isinstance(eps, (int, float)) or not eps >= 0:
        raise OperandError(f"`eps` is {eps!r}, and must be a number that is not negative")
    out_dtype = out_dtype or x.dtype
    check_choice("out_dtype", out_dtype, FLOATS)
    operands = x, weight, bias, residual, eps, subtract_mean, zero_centered, out_dtype
    out, total, mean, rstd = custom_ops.norm(operands, (x.shape, out_dtype), out_format, quantization)
    if out_format is not None and residual is not None and needs_gradient(x, residual):
        # The sum goes on to later layers, and must not lose its gradient with the quantised result.
        total = x + residual
    return Normalized(out, x if residual is None else total, mean if subtract_mean else None, rstd)


@replayed
def norm_backward(
    gradient: Tensor,
    total: Tensor,
    weight: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor,
    *,
    zero_centered: bool = False,
    grad_total: Tensor | None = None,
    bias_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of `total`, of the weight and, given its dtype, of the bias, from that of `norm_forward`'s `out`.

    `grad_total` is the gradient that reaches `total` from its other uses, and is added to the first result.
    """
    _check_rows("total", total)
    check_tensor("gradient", gradient)
    check_shape("gradient", gradient.shape, total.shape, "shaped like `total`")
    _check_like("grad_total", grad_total, total.shape, "shaped like `total`")
    _check_like("weight", weight, total.shape[-1:], "as long as the last axis of `total`")
    _check_like("mean", mean, total.shape[:-1], "one number for each row of `total`")
    check_tensor("rstd", rstd, (torch.float32,))
    check_shape("rstd", rstd.shape, total.shape[:-1], "one number for each row of `total`")
    check_choice("bias_dtype", bias_dtype, (None, *FLOATS))
    common_device(total=total, gradient=gradient, weight=weight, mean=mean, rstd=rstd, grad_total=grad_total)
    weight_dtype = None if weight is None else weight.dtype
    grad_x, grad_weight, grad_bias = custom_ops.norm_backward(
        gradient, total, weight, mean, rstd, grad_total, zero_centered, weight_dtype, bias_dtype
    )
    return grad_x, grad_weight if weight_dtype else None, grad_bias if bias_dtype else None


@replayed
def activate(
    x: Tensor,
    activation: Activation | str,
    *,
    bias: Tensor | None = None,
    out_format: str | None = None,
    **quantization: Any,
) -> Any:
    """The activation of `x + bias`, computed in FP32. A gated one halves the last axis.

    An `out_format`, with the keywords of `quantize`, makes the result a `QuantizedTensor`, and `with_transpose=True`
    makes it the pair that `quantize_both` gives.
    """
    activation = _checked_activation(x, activation, bias)
    blank = activated_shape(x, activation), x.dtype
    return custom_ops.activate((x, bias, activation.text), blank, out_format, quantization)[0]


@replayed
def activate_backward(
    gradient: Tensor,
    x: Tensor,
    activation: Activation | str,
    *,
    bias: Tensor | None = None,
    bias_dtype: torch.dtype | None = None,
    out_format: str | None = None,
    **quantization: Any,
) -> tuple[Any, Tensor | None]:
    """The gradients of `x` and of the bias, from that of `activate`'s result. `out_format` applies to the first.

    If a bias was added to `x` earlier, as by a matmul, its dtype alone asks for its gradient.
    """
    activation = _checked_activation(x, activation, bias)
    check_tensor("gradient", gradient)
    check_shape("gradient", gradient.shape, activated_shape(x, activation), "shaped like the activation of `x`")
    check_choice("bias_dtype", bias_dtype, (None, *FLOATS))
    common_device(x=x, gradient=gradient)
    bias_dtype = bias_dtype or (None if bias is None else bias.dtype)
    operands = gradient, x, bias, activation.text, bias_dtype
    blank = x.shape, x.dtype
    grad_x, grad_bias = custom_ops.activate_backward(operands, blank, out_format, quantization, seam_of(x, activation))
    return grad_x, grad_bias if bias_dtype else None


def _checked_activation(x: Tensor, activation: Activation | str, bias: Tensor | None) -> Activation:
    activation = as_activation(activation)
    _check_rows("x", x)
    _check_like("bias", bias, x.shape[-1:], "as long as the last axis of `x`")
    common_device(x=x, bias=bias)
    if activation.is_gated and x.shape[-1] % 2:
        raise OperandError(
            f"`x` has shape {list(x.shape)}, but {activation.name!r} needs an even last axis, for its gate and up parts"
        )
    return activation


@replayed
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
    check_choice("layout", layout, _ROPE_LAYOUTS)
    check_tensor("q", q)
    check_shape("q", q.shape, [None] * len(layout), _ROPE_LAYOUTS[layout])
    if k is not None:
        check_tensor("k", k)
        like_q = [None if axis == "h" else size for axis, size in zip(layout, q.shape)]
        check_shape("k", k.shape, like_q, f"{_ROPE_LAYOUTS[layout]}, like `q` but for its heads")
    batch, tokens, _, head_size = custom_ops.as_bshd(q, layout).shape
    if positions is not None:
        check_tensor("positions", positions, INDICES)
        wanted = [tokens] if positions.ndim < 2 else [1 if positions.shape[0] == 1 else batch, tokens]
        check_shape("positions", positions.shape, wanted, "[tokens] or [batch, tokens]")
    _check_tables(cos, sin, batch, tokens, positions is not None)
    common_device(q=q, k=k, cos=cos, sin=sin, positions=positions)
    rotary_dim = _rotated_width(rotary_dim, cos.shape[-1], head_size)
    new_q, new_k = custom_ops.rope(q, k, cos, sin, positions, interleaved, rotary_dim, layout, False)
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


@replayed
def sample(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor | None = 0,
    top_p: float | Tensor | None = 1.0,
    seed: int | Tensor | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """An int64 index into the last axis for each row, drawn from `softmax(logits / temperature)` over the kept tokens.

    `top_k` keeps a token if fewer than k are likelier. Of those, `top_p` keeps one if the likelier ones hold less than
    p of their probability. A temperature of 0 takes the first of the largest logits. Each setting is a number, or a
    tensor with one for all rows or for each.

    With no `seed`, randomness comes from `generator` or PyTorch's default one, and is fresh on each replay of a graph.
    """
    _check_rows("logits", logits)
    rows = logits.shape[:-1]
    if not logits.shape[-1]:
        raise OperandError(f"`logits` has shape {list(logits.shape)}, so there is no token to choose")
    if seed is not None and generator is not None:
        raise OperandError("both `seed` and `generator` were given; choose one of them")
    temperatures, temperature = _setting("temperature", temperature, logits, FLOATS, 1.0, 0, torch.inf)
    top_ks, top_k = _setting("top_k", top_k, logits, INDICES, 0, -1, 2**63 - 1)
    top_ps, top_p = _setting("top_p", top_p, logits, FLOATS, 1.0, 0, 1)
    seeds, number = _setting("seed", seed, logits, INDICES, 0, -(2**63), 2**64 - 1)
    if temperature == 0:
        seeds = None
    elif seed is None:
        if generator is not None and generator.device.type != logits.device.type:
            raise OperandError(
                f"`generator` is on {generator.device} and `logits` is on {logits.device}; "
                f'make it with `torch.Generator("{logits.device}")`'
            )
        source = {} if generator is None else {"generator": generator}
        seeds = torch.randint(2**62, rows, device=logits.device, **source)
    elif seeds is None:
        seeds = torch.full((), number - 2**64 if number >= 2**63 else number, dtype=torch.int64, device=logits.device)
    tensors = logits.detach(), seeds, temperatures, top_ks, top_ps
    return custom_ops.sample(*tensors, temperature, int(top_k), top_p)


def _setting(
    name: str,
    given: float | Tensor | None,
    logits: Tensor,
    dtypes: tuple[torch.dtype, ...],
    neutral: float,
    minimum: float,
    maximum: float,
) -> tuple[Tensor | None, float]:
    """A setting's tensor and its number, of which one has no effect."""
    if given is None:
        return None, neutral
    if isinstance(given, Tensor):
        check_tensor(name, given, dtypes)
        if given.ndim:
            check_shape(name, given.shape, logits.shape[:-1], "a scalar or one number for each row of `logits`")
        common_device(logits=logits, **{name: given})
        return given.detach(), neutral
    kind, types = ("an integer", (int,)) if dtypes == INDICES else ("a number", (int, float))
    if not isinstance(given, types) or not minimum <= given <= maximum:
        raise OperandError(
            f"`{name}` is {given!r}, and must be {kind} from {minimum} to {maximum}, or a tensor of those"
        )
    return None, given


def _check_rows(name: str, tensor: Tensor) -> None:
    check_tensor(name, tensor)
    if not tensor.ndim:
        raise OperandError(f"`{name}` is a scalar, and must have a last axis to work along")


def _check_like(name: str, tensor: Tensor | None, shape: tuple[int, ...], meaning: str) -> None:
    """For an optional floating-point operand."""
    if tensor is not None:
        check_tensor(name, tensor)
        check_shape(name, tensor.shape, shape, meaning)
