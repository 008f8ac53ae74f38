"""An activation, or its gradient, as a prologue of a cast. The values between the two are never stored."""

import functools
from typing import Any, NamedTuple

import torch

import despina.language as tl
from despina.ops.quantization.kernels import tiles
from despina.ops.quantization.kernels.cast_transpose import Sections, Source
from despina.ops.quantization.kernels.tiles import Corner, Shape
from despina.ops.rowwise.activation import Activation, activated
from despina.ops.rowwise.kernels import activations
from despina.runtime.jit import jit


class ActivationArgs(NamedTuple):
    """With `masks_padding`, the activation of zero is not zero, as for a sigmoid, and padding would reach the amax."""

    activation: str
    is_gated: bool
    masks_padding: bool
    patch: tuple[int, int]


@functools.cache
def of_activation(function: Activation, is_gradient: bool, patch: tuple[int, int]) -> tuple[Any, ActivationArgs]:
    """The prologue and its arguments. `patch` is the neighbours that one thread holds."""
    masks_padding = bool(activated(torch.zeros(2, device="cpu"), function).any())
    arguments = ActivationArgs(function.text, function.is_gated, masks_padding, patch)
    return activation_gradient if is_gradient else activation, arguments


@jit
def _load_half(
    source: Source, HALF: tl.constexpr, corner: Corner, shape: Shape, TILE: tl.constexpr, ARGS: tl.constexpr
) -> tl.tensor:
    """Half 0 of the columns is the activation's input or gate, and half 1 is what a gate multiplies."""
    first_column = source.x + HALF * tl.cast(shape[1], tl.int64) * source.strides[2]
    return tiles.load_tile(first_column, corner, shape, source.strides[1:], TILE, ARGS.patch)


@jit
def activation(source: Source, corner: Corner, shape: Shape, TILE: tl.constexpr, ARGS: tl.constexpr) -> Sections:
    x = _load_half(source, 0, corner, shape, TILE, ARGS)
    if ARGS.is_gated:
        y = activations.gated(x, _load_half(source, 1, corner, shape, TILE, ARGS), ARGS.activation)
    else:
        y = activations.plain(x, ARGS.activation)
    if ARGS.masks_padding:
        rows, columns = corner[0] + tl.arange(0, TILE[0]), corner[1] + tl.arange(0, TILE[1])
        y = tl.where((rows < shape[0])[:, None] & (columns < shape[1])[None, :], y, 0.0)
    return (y,)


@jit
def activation_gradient(
    source: Source, corner: Corner, shape: Shape, TILE: tl.constexpr, ARGS: tl.constexpr
) -> Sections:
    """`source.other` is the gradient of the activation's result. A gated one has a gradient for each half."""
    x = _load_half(source, 0, corner, shape, TILE, ARGS)
    gradient = tiles.load_tile(source.other, corner, shape, source.other_strides, TILE, ARGS.patch)
    if ARGS.is_gated:
        return activations.gated_gradients(
            gradient, x, _load_half(source, 1, corner, shape, TILE, ARGS), ARGS.activation
        )
    return (activations.plain_gradient(gradient, x, ARGS.activation),)
