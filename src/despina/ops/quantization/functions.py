"""The public functions, which check their arguments and call the custom operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from despina.ops.checks import INDICES, OperandError, check_choice, check_tensor, common_device
from despina.ops.quantization import custom_ops, layouts
from despina.ops.quantization.formats import MIN_NORMAL, Scheme, scheme_of
from despina.ops.quantization.tensor import QuantizedTensor, checked_scale
from despina.ops.replay import replayed

Scale: TypeAlias = torch.Tensor | float
_MAX_FLOAT32 = torch.finfo(torch.float32).max
_COARSE_TO_FINE = ("tensor", "matrix", "row")


@replayed
def quantize(
    tensor: torch.Tensor,
    format: str,
    *,
    element: str = "e4m3",
    per: str = "tensor",
    block: int | Sequence[int] | None = None,
    scale: Scale | None = None,
    power_of_two: bool = False,
    symmetric: bool = True,
    stochastic_seed: torch.Tensor | int | None = None,
    hadamard: bool = False,
    amax: torch.Tensor | None = None,
    layout: str = "auto",
) -> QuantizedTensor:
    """Rounds a tensor to a low-precision format, in blocks along its last axis. No gradient flows through it.

    `per` says what shares the FP32 scale of "fp8" and "nvfp4". A given `scale` replaces the computed one and is copied;
    what it cannot reach saturates. `amax` is raised in place to the largest finite magnitude. With `hadamard`, the
    result holds the transformed values. `layout="auto"` is for weights; activations and files take "plain".
    """
    _check_input(tensor, 1)
    check_choice("layout", layout, ("auto", *layouts.LAYOUTS))
    options = {"power_of_two": power_of_two, "symmetric": symmetric, "hadamard": hadamard}
    scheme = scheme_of(format, element=element, per=per, block=block, columns=tensor.shape[-1], **options)
    scheme, scale = with_scale(scheme, scale, tensor)
    seed = checked_state(tensor, stochastic_seed, amax)
    parts = custom_ops.quantize(tensor.detach(), scheme.text, scale, seed, amax)
    return QuantizedTensor.from_parts(parts, scheme, tensor.shape, tensor.dtype).in_layout(layout)


@replayed
def quantize_both(
    tensor: torch.Tensor,
    format: str,
    *,
    element: str = "e4m3",
    per: str = "tensor",
    block: int | Sequence[int] | None = None,
    scale: Scale | tuple[Scale, Scale] | None = None,
    power_of_two: bool = False,
    symmetric: bool = True,
    stochastic_seed: torch.Tensor | int | None = None,
    hadamard: bool = False,
    amax: torch.Tensor | None = None,
    column_sums: bool = False,
) -> tuple[QuantizedTensor, QuantizedTensor] | tuple[QuantizedTensor, QuantizedTensor, torch.Tensor]:
    """`quantize(tensor)` and `quantize(tensor.mT)` in the plain layout, from one pass over the tensor.

    `hadamard` applies only to the second, whose blocks run along the axis that a weight's gradient sums over, and
    `amax` is that of the first. `scale` may be a pair. `column_sums` adds a third result, the FP32 `sum(-2)`.
    """
    _check_input(tensor, 2)
    options: dict[str, Any] = {"element": element, "per": per, "power_of_two": power_of_two, "symmetric": symmetric}
    rowwise_scheme = scheme_of(format, block=block, columns=tensor.shape[-1], **options)
    columnwise_scheme = scheme_of(format, block=block, columns=tensor.shape[-2], hadamard=hadamard, **options)
    if isinstance(scale, tuple):
        if len(scale) != 2 or scale[0] is None or scale[1] is None:
            raise OperandError("`scale` must be one scale, or a pair of them: the tensor's and its transpose's")
        rowwise_scheme, first = with_scale(rowwise_scheme, scale[0], tensor)
        columnwise_scheme, second = with_scale(columnwise_scheme, scale[1], tensor.mT)
    else:
        rowwise_scheme, first = with_scale(rowwise_scheme, scale, tensor)
        second = None
        if first is not None and first.ndim > 1 and first.shape[-2] != 1:
            raise OperandError("a `scale` for each row does not suit the transpose; give a pair of scales")
        columnwise_scheme = with_scale(columnwise_scheme, first, tensor.mT)[0]
    seed = checked_state(tensor, stochastic_seed, amax)
    results = custom_ops.quantize_both(
        tensor.detach(), rowwise_scheme.text, columnwise_scheme.text, first, second, seed, amax, column_sums
    )
    rowwise = QuantizedTensor.from_parts(results[:4], rowwise_scheme, tensor.shape, tensor.dtype)
    columnwise = QuantizedTensor.from_parts(results[4:8], columnwise_scheme, tensor.mT.shape, tensor.dtype)
    return (rowwise, columnwise, results[8]) if column_sums else (rowwise, columnwise)


@replayed
def amax(tensor: torch.Tensor, *, hadamard: bool = False) -> torch.Tensor:
    """The largest finite magnitude as an FP32 scalar, or 0 if there is none. `hadamard` is as in `quantize`."""
    _check_input(tensor, 1)
    return custom_ops.amax(tensor.detach(), hadamard)


def _check_input(tensor: torch.Tensor, axes: int) -> None:
    check_tensor("tensor", tensor)
    if tensor.ndim < axes:
        raise OperandError(
            f"`tensor` has shape {list(tensor.shape)}, and needs {axes} or more axes; add one with [None]"
        )


def with_scale(scheme: Scheme, scale: Scale | None, tensor: torch.Tensor) -> tuple[Scheme, torch.Tensor | None]:
    """The shape of a given scale decides `per`."""
    if scale is None:
        return scheme, None
    if not scheme.is_scaled:
        raise OperandError(f"{scheme.format!r} computes a scale for each block, and takes no `scale`; leave it out")
    if isinstance(scale, (int, float)):
        if not MIN_NORMAL <= scale <= _MAX_FLOAT32:
            raise OperandError(
                f"`scale` is {scale}, and must be positive and finite in FP32: it is amax / {scheme.max_value:g}"
            )
        scale = torch.full((), scale, dtype=torch.float32, device=tensor.device)
    checked, per = checked_scale(scale, tensor.shape)
    common_device(tensor=tensor, scale=checked)
    finer = per if _COARSE_TO_FINE.index(per) > _COARSE_TO_FINE.index(scheme.per) else scheme.per
    format, element, _, rows, columns, power_of_two, symmetric, hadamard = scheme
    return Scheme(format, element, finer, rows, columns, power_of_two, symmetric, hadamard), checked.detach()


def checked_state(
    tensor: torch.Tensor, seed: torch.Tensor | int | None, amax: torch.Tensor | None
) -> torch.Tensor | None:
    """Returns the seed as a tensor."""
    if isinstance(seed, int):
        if not -(1 << 63) <= seed < 1 << 64:
            raise OperandError(f"`stochastic_seed` is {seed}, and must fit in 64 bits")
        signed = seed if seed < 1 << 63 else seed - (1 << 64)
        seed = torch.full((), signed, dtype=torch.int64, device=tensor.device)
    given: Any
    for name, given, dtypes in (("stochastic_seed", seed, INDICES), ("amax", amax, (torch.float32,))):
        if given is not None:
            check_tensor(name, given, dtypes)
            if given.numel() != 1:
                raise OperandError(f"`{name}` has shape {list(given.shape)}, and must hold one number")
    common_device(tensor=tensor, stochastic_seed=seed, amax=amax)
    return seed
