"""Activations as an operator of their own."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from despina.ops.checks import FLOATS, OperandError, check_choice, check_shape, check_tensor, common_device
from despina.ops.device import DeviceInfo, device_info, launching_on
from despina.ops.quantization.launch import add_rows
from despina.ops.rowwise.activation import Activation, activated, activation_gradient, as_activation
from despina.ops.rowwise.kernels import activating as kernels
from despina.ops.rowwise.output import Blank, FusingOperator, Output
from despina.ops.rowwise.rows import (
    WIDEST_TILE,
    Tile,
    cdiv,
    check_like,
    check_rows,
    power_of_two,
    strided,
)

# A strip holds whole blocks of every format.
_NARROWEST_STRIP = 128
_WIDEST_STRIP = 1024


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
    activation = _checked(x, activation, bias)
    blank = _activated_shape(x, activation), x.dtype
    return _activate((x, bias, activation.text), blank, out_format, quantization)[0]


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
    activation = _checked(x, activation, bias)
    check_tensor("gradient", gradient)
    check_shape("gradient", gradient.shape, _activated_shape(x, activation), "shaped like the activation of `x`")
    check_choice("bias_dtype", bias_dtype, (None, *FLOATS))
    common_device(x=x, gradient=gradient)
    bias_dtype = bias_dtype or (None if bias is None else bias.dtype)
    operands = gradient, x, bias, activation.text, bias_dtype
    blank = x.shape, x.dtype
    of_x, of_bias = _activate_backward(operands, blank, out_format, quantization, _seam(x, activation))
    return of_x, of_bias if bias_dtype else None


def _checked(x: Tensor, activation: Activation | str, bias: Tensor | None) -> Activation:
    activation = as_activation(activation)
    check_rows("x", x)
    check_like("bias", bias, x.shape[-1:], "as long as the last axis of `x`")
    common_device(x=x, bias=bias)
    if activation.is_gated and x.shape[-1] % 2:
        raise OperandError(
            f"`x` has shape {list(x.shape)}, but {activation.name!r} needs an even last axis, for its gate and up parts"
        )
    return activation


def _activated_shape(x: Tensor, activation: Activation | str) -> tuple[int, ...]:
    return (*x.shape[:-1], x.shape[-1] // 2 if as_activation(activation).is_gated else x.shape[-1])


def _seam(x: Tensor, activation: Activation | str) -> int:
    """The column at which the second of two halves starts, or 0."""
    activation = as_activation(activation)
    return x.shape[-1] // 2 if activation.is_gated and not activation.interleaved else 0


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x.float() if bias is None else x.float() + bias


def _tile(gpu: DeviceInfo, output: Output, rows: int, width: int, whole_rows: bool, sums: bool) -> Tile:
    columns = max(_NARROWEST_STRIP, power_of_two(width))
    if output.turned is not None:
        return Tile.of(4096, max(rows, 32), 64, per_thread=64)
    if sums:
        # Each band of tiles writes a row of FP32 sums, so they are tall.
        return Tile.of(8192, rows, _NARROWEST_STRIP, per_thread=32)
    if not whole_rows:
        # The widest strip that leaves at most a sixteenth of its threads beyond the row's end.
        columns = min(columns, _WIDEST_STRIP)
        while columns > _NARROWEST_STRIP and -width % columns > width // 16:
            columns //= 2
    if rows * width < gpu.sms * 4096:
        # Small tiles reach more SMs.
        return Tile.of(1024, rows, columns, per_thread=8)
    # An amax costs each tile an atomic and an exchange between its warps.
    per_thread = 16 if output.scheme is None and output.amax is None else 32
    return Tile.of(128 * per_thread, rows, columns, per_thread)


def _form(activation: str, tile: Tile, output: Output) -> dict[str, Any]:
    """A thread that holds 8 by 8 neighbours transposes them in its registers."""
    form = {"ACTIVATION": as_activation(activation), "TILE": tile[:2], "PATCH": (1, 8), "num_warps": tile.warps}
    return form if output.turned is None else {**form, "PATCH": (8, 8)}


def _forward_results(x: Tensor, bias: Tensor | None, activation: str) -> tuple[Blank]:
    return ((_activated_shape(x, activation), x.dtype),)


def _forward(output: Output, x: Tensor, bias: Tensor | None, activation: str) -> None:
    if (gpu := device_info(x.device)) is None or not x.numel():
        return output.write(activated(_biased(x, bias), activation))
    rows, width = x.numel() // x.shape[-1], output.shape[-1]
    whole_rows = output.needs_rows and width <= WIDEST_TILE
    tile = _tile(gpu, output, rows, width, whole_rows, sums=False)
    grid = (cdiv(rows, tile.rows) * cdiv(width, tile.columns),)
    operands = strided(x), strided(bias), rows, width
    with launching_on(x.device):
        for sink in output.launches(whole_rows):
            kernels.forward[grid](*operands, **sink, **_form(activation, tile, output))


def _backward_results(
    gradient: Tensor, x: Tensor, bias: Tensor | None, activation: str, bias_dtype: torch.dtype | None
) -> tuple[Blank, Tensor]:
    return (x.shape, x.dtype), x.new_empty(x.shape[-1] if bias_dtype else 0, dtype=bias_dtype)


def _backward(output: Output, of_bias: Tensor, gradient: Tensor, x: Tensor, *operands: Any) -> None:
    bias, activation, bias_dtype = operands
    if (gpu := device_info(x.device)) is None or not x.numel():
        values = activation_gradient(gradient.float(), _biased(x, bias), activation)
        if bias_dtype:
            of_bias.copy_(values.sum_to_size(of_bias.shape))
        return output.write(values)
    rows, width = x.numel() // x.shape[-1], gradient.shape[-1]
    tile = _tile(gpu, output, rows, width, whole_rows=False, sums=bias_dtype is not None)
    bands = cdiv(rows, tile.rows)
    sums = x.new_empty(bands, x.shape[-1], dtype=torch.float32) if bias_dtype else None
    operands = strided(gradient), strided(x), strided(bias), sums, rows, width
    with launching_on(x.device):
        for sink in output.launches(whole_rows=False, pieces=2 if _seam(x, activation) else 1):
            kernels.backward[(bands * cdiv(width, tile.columns),)](*operands, **sink, **_form(activation, tile, output))
        if sums is not None:
            add_rows(sums, of_bias)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, bias, ctx.activation = inputs
    ctx.save_for_backward(x, bias)


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x, bias = ctx.saved_tensors
    bias_dtype = bias.dtype if ctx.needs_input_grad[1] else None
    of_x, of_bias = _activate_backward.dense(gradient, x, bias, ctx.activation, bias_dtype)
    return of_x, of_bias if bias_dtype else None, None


_activate = FusingOperator(
    "activate", "Tensor x, Tensor? bias, str activation", _forward_results, _forward, others=0, transposes=True
)
_activate.dense.register_autograd(_differentiate, setup_context=_remember)
_activate_backward = FusingOperator(
    "activate_backward",
    "Tensor gradient, Tensor x, Tensor? bias, str activation, ScalarType? bias_dtype",
    _backward_results,
    _backward,
    others=1,
    transposes=True,
)
