"""The product's gradients, as further products. What an activation or a gamma was applied to is computed again."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from despina.ops.checks import OperandError
from despina.ops.gemm import operator
from despina.ops.gemm.in_pytorch import rows_at
from despina.ops.gemm.request import Matrix, Request
from despina.ops.quantization.tensor import QuantizedTensor
from despina.ops.rowwise import activate, activate_backward

_PLACES = {"a": 0, "b": 4, "bias": 8, "gammas": 13, "residual": 14}


def _product(a: Matrix, b: Matrix, dtype: torch.dtype, **options: Any) -> Tensor:
    return operator.run(Request(a, b, dtype, **options))


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    request = operator.remembered(ctx)
    shape_of_a = request.a.shape
    if request.epilogue is not None:
        raise OperandError("a product with an `epilogue` has no gradient; apply that function in PyTorch instead")
    wanted = {name for name, place in _PLACES.items() if ctx.needs_input_grad[place]}
    found = {"residual": gradient}
    if request.a.ndim == 1 and not isinstance(request.a, QuantizedTensor):
        request, gradient = request._replace(a=request.a[None]), gradient[..., None, :]
    gradient, found["gammas"] = _through_ending(request, gradient, "gammas" in wanted)
    dense = [matrix.dtype for matrix in (request.a, request.b) if not isinstance(matrix, QuantizedTensor)]
    gradient = gradient.to(dense[0]) if dense else gradient
    for name, function in (("a", _of_a), ("b", _of_b), ("bias", _of_bias)):
        if name in wanted:
            found[name] = function(request, gradient).sum_to_size(getattr(request, name).shape)
    if "a" in wanted:
        found["a"] = found["a"].reshape(shape_of_a)
    by_place = {_PLACES[name]: found[name] for name in wanted}
    return *[by_place.get(place) for place in range(15)], [None] * ctx.extra_count, *[None] * len(ctx.settings)


def _through_ending(request: Request, gradient: Tensor, of_gammas: bool) -> tuple[Tensor, Any]:
    """The gradients of the biased product, and of the gammas."""
    if request.scatter is not None:
        gradient = rows_at(gradient, request.scatter)
    activation, for_gammas = request.activation, None
    if activation is not None or of_gammas:
        bare = request._replace(activation=None, gammas=None, scatter=None, out_rows=None, constraints=())
        biased = operator.run(bare)
    if of_gammas:
        values = biased if activation is None else activate(biased, activation)
        for_gammas = (gradient.float() * values).sum(-1).sum_to_size(request.rows)
        if request.ragged_m is not None:
            for_gammas = for_gammas * _in_a_group(request)
    if request.gammas is not None:
        gradient = (gradient * request.gammas[:, None]).to(gradient.dtype)
    if activation is not None:
        gradient = activate_backward(gradient, biased, activation)[0]
    return gradient, for_gammas


def _in_a_group(request: Request) -> Tensor:
    assert request.ragged_m is not None
    rows = torch.arange(request.rows, device=request.ragged_m.device)
    return (rows >= request.ragged_m[0]) & (rows < request.ragged_m[-1])


def _of_a(request: Request, gradient: Tensor) -> Tensor:
    a, b, gather = request.a, request.b, request.gather
    dtype = a.dtype if gather is None else torch.float32
    if request.ragged_k is not None:
        result = _product(b, gradient.mT, dtype, ragged_m=request.ragged_k).mT
    else:
        result = _product(gradient, b.mT, dtype, ragged_m=request.ragged_m)
    if gather is None:
        return result
    rows = a.shape[0]
    places = torch.where((gather >= 0) & (gather < rows), gather, rows)
    return result.new_zeros(rows + 1, a.shape[1]).index_add_(0, places, result)[:rows]


def _of_b(request: Request, gradient: Tensor) -> Tensor:
    a, b = request.a, request.b
    if isinstance(a, QuantizedTensor) and (request.gather is not None or a.ndim == 1):
        a = torch.atleast_2d(a.dequantize(gradient.dtype))
    if request.gather is not None:
        a = rows_at(a, request.gather)
    if request.ragged_k is not None:
        return _product(a.mT, gradient, b.dtype, ragged_m=request.ragged_k)
    if b.ndim == 2 and not isinstance(a, QuantizedTensor):
        a, gradient = a.flatten(0, -2), gradient.flatten(0, -2)
    gradient = gradient[..., None, :] if request.a.ndim == 1 else gradient
    # A weight's gradient is written in the weight's own order, so that autograd need not copy it.
    if isinstance(b, Tensor) and b.stride(-2) == 1:
        return _product(gradient.mT, a, b.dtype, ragged_k=request.ragged_m).mT
    return _product(a.mT, gradient, b.dtype, ragged_k=request.ragged_m)


def _of_bias(request: Request, gradient: Tensor) -> Tensor:
    assert request.bias is not None
    if request.a.ndim == 1:
        return gradient
    if request.ragged_m is None:
        rows = gradient.shape[-2] if request.bias.ndim > 1 else math.prod(gradient.shape[:-1])
        gradient = gradient.reshape(*request.bias.shape[:-1], rows, gradient.shape[-1])
    ones = gradient.new_ones(gradient.shape[-2], 8).mT
    return _product(ones, gradient, torch.float32, ragged_k=request.ragged_m)[..., 0, :]


operator.matmul.register_autograd(_differentiate, setup_context=operator.remember)
