"""The GEMM as a PyTorch operator, and its gradients as further GEMMs.

For `out = a @ b` they are `d_a = d_out @ b.T` and `d_b = a.T @ d_out`. A GEMM that is ragged in M has a `d_b` that is
ragged in K. What an activation or a gamma was applied to is computed again, and not kept.
"""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from despina.ops.checks import OperandError
from despina.ops.custom_op import custom_op, runs_directly
from despina.ops.device import device_info
from despina.ops.gemm import launch, reference
from despina.ops.gemm.reference import rows_at
from despina.ops.gemm.request import Matrix, Request
from despina.ops.quantization.custom_ops import Returned, empty_parts, returned
from despina.ops.quantization.formats import Scheme, as_scheme
from despina.ops.quantization.tensor import QuantizedTensor, flatten_operand, unflatten_operand
from despina.ops.rowwise import activate, activate_backward
from despina.ops.rowwise.activation import as_activation
from despina.runtime.jit import JITFunction

# The operator's first arguments are tensors: four for each operand, and then those of `Request.vectors`.
_TENSORS = 15
_POSITIONS = {"a": 0, "b": 4, "bias": 8, "gammas": 13, "residual": 14}
# An operator's arguments cannot be functions, so a user's epilogue is passed by its name in here.
_epilogues: dict[str, Any] = {"": None}
_jitted: Callable[[Any], JITFunction[Any]] = functools.cache(JITFunction)


def compute(request: Request) -> Tensor:
    gpu = device_info(request.a.device)
    if request.has_indices and request.a.device.type == "cpu":
        reference.check_values(request)
    return reference.compute(request) if gpu is None else launch.compute(request, gpu)


def run(request: Request) -> Tensor:
    return compute(request) if _runs_directly(request) else matmul(*_arguments_of(request))


def run_quantized(request: Request, scheme: Scheme, scale: Tensor | None) -> QuantizedTensor:
    """The kernel quantises each tile of the result."""
    if _runs_directly(request, scale):
        return _compute_quantized(request, scheme.text, scale)
    with torch.no_grad():
        parts = matmul_quantized(scheme.text, scale, *_arguments_of(request))
    return QuantizedTensor.from_parts(parts, scheme, request.out_shape, request.out_dtype)


def _compute_quantized(request: Request, scheme: str, scale: Tensor | None) -> QuantizedTensor:
    gpu = device_info(request.a.device)
    assert gpu is not None
    if request.has_indices and request.a.device.type == "cpu":
        reference.check_values(request)
    return launch.compute_quantized(request._replace(out_scheme=as_scheme(scheme)), gpu, scale)


def _runs_directly(request: Request, *others: Tensor | None) -> bool:
    # The arrays of a quantised tensor are all of one kind, and none has a gradient.
    operands = [matrix.data if isinstance(matrix, QuantizedTensor) else matrix for matrix in (request.a, request.b)]
    return runs_directly(*operands, *request.vectors.values(), *request.epilogue_args, *others)


def _arguments_of(request: Request) -> tuple[Any, ...]:
    (a_parts, a_text), (b_parts, b_text) = flatten_operand(request.a), flatten_operand(request.b)
    return (
        *a_parts,
        *b_parts,
        *request.vectors.values(),
        list(request.epilogue_args),
        a_text,
        b_text,
        request.out_dtype,
        request.out_rows,
        "" if request.activation is None else request.activation.text,
        "" if request.epilogue is None else _name_of(request.epilogue.fn),
        request.fast_accumulation,
        "".join([f"({name!r}, {value}), " for name, value in request.constraints]),
        request.rounds_b,
    )


@torch.compiler.assume_constant_result
def _name_of(function: Any) -> str:
    """It takes the Python function, which every release of `torch.compile` holds to be a constant."""
    epilogue = _jitted(function)
    _epilogues[epilogue.cache_key] = epilogue
    return str(epilogue.cache_key)


def request_of(*arguments: Any) -> Request:
    """From the operator's arguments."""
    bias, ragged_m, ragged_k, gather, scatter, gammas, residual = arguments[8:_TENSORS]
    epilogue_args, a_text, b_text, out_dtype, out_rows = arguments[_TENSORS : _TENSORS + 5]
    activation, epilogue, fast_accumulation, constraints, rounds_b = arguments[_TENSORS + 5 :]
    return Request(
        a=unflatten_operand(arguments[:4], a_text),
        b=unflatten_operand(arguments[4:8], b_text),
        out_dtype=out_dtype,
        bias=bias,
        ragged_m=ragged_m,
        ragged_k=ragged_k,
        gather=gather,
        scatter=scatter,
        gammas=gammas,
        residual=residual,
        out_rows=out_rows,
        activation=as_activation(activation) if activation else None,
        epilogue=_epilogues[epilogue],
        epilogue_args=epilogue_args,
        fast_accumulation=fast_accumulation,
        constraints=ast.literal_eval(f"({constraints})"),
        rounds_b=rounds_b,
    )


def _operand_schema(name: str) -> str:
    return f"Tensor {name}, Tensor? {name}_block_scales, Tensor? {name}_scale, Tensor? {name}_zero_points"


_ARGUMENTS = (
    f"{_operand_schema('a')}, {_operand_schema('b')}, Tensor? bias, Tensor? ragged_m, Tensor? ragged_k, "
    "Tensor? gather, Tensor? scatter, Tensor? gammas, Tensor? residual, Tensor[] epilogue_args, str a_text, "
    "str b_text, ScalarType out_dtype, SymInt? out_rows, str activation, str epilogue, bool fast_accumulation, "
    "str constraints, bool rounds_b"
)


@custom_op("matmul", schema=f"({_ARGUMENTS}) -> Tensor")
def matmul(*arguments: Any) -> Tensor:
    return compute(request_of(*arguments))


@matmul.register_fake
def _(*arguments: Any) -> Tensor:
    request = request_of(*arguments)
    return arguments[0].new_empty(request.out_shape, dtype=request.out_dtype)


@custom_op(
    "matmul_quantized",
    schema=f"(str scheme, Tensor? scale, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)",
)
def matmul_quantized(scheme: str, scale: Tensor | None, *arguments: Any) -> Returned:
    return returned(_compute_quantized(request_of(*arguments), scheme, scale).parts)


@matmul_quantized.register_fake
def _(scheme: str, scale: Tensor | None, *arguments: Any) -> Returned:
    request = request_of(*arguments)
    return returned(empty_parts(as_scheme(scheme), request.out_shape, request.out_dtype, request.a.device))


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    """No gradient depends on the residual, which is the last of the tensors."""
    ctx.save_for_backward(*inputs[: _TENSORS - 1])
    ctx.epilogue_arg_count, ctx.settings = len(inputs[_TENSORS]), tuple(inputs[_TENSORS + 1 :])


def _gemm(a: Matrix, b: Matrix, dtype: torch.dtype, **options: Any) -> Tensor:
    return run(Request(a, b, dtype, **options))


def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    # Activation checkpointing lets the saved tensors be read only once.
    request = request_of(*ctx.saved_tensors, None, (), *ctx.settings)
    shape_of_a = request.a.shape
    if request.epilogue is not None:
        raise OperandError("a product with an `epilogue` has no gradient; apply that function in PyTorch instead")
    wanted = {name for name, position in _POSITIONS.items() if ctx.needs_input_grad[position]}
    found = {"residual": gradient}
    if request.a.ndim == 1 and not isinstance(request.a, QuantizedTensor):
        request, gradient = request._replace(a=request.a[None]), gradient[..., None, :]
    gradient, found["gammas"] = _epilogue_backward(request, gradient, "gammas" in wanted)
    dense = [matrix.dtype for matrix in (request.a, request.b) if not isinstance(matrix, QuantizedTensor)]
    gradient = gradient.to(dense[0]) if dense else gradient
    for name, function in (("a", _grad_a), ("b", _grad_b), ("bias", _grad_bias)):
        if name in wanted:
            found[name] = function(request, gradient).sum_to_size(getattr(request, name).shape)
    if "a" in wanted:
        found["a"] = found["a"].reshape(shape_of_a)
    gradients: list[Tensor | None] = [None] * _TENSORS
    for name in wanted:
        gradients[_POSITIONS[name]] = found[name]
    return *gradients, [None] * ctx.epilogue_arg_count, *[None] * len(ctx.settings)


def _epilogue_backward(request: Request, gradient: Tensor, needs_grad_gammas: bool) -> tuple[Tensor, Any]:
    """The gradients of the biased product, and of the gammas."""
    if request.scatter is not None:
        gradient = rows_at(gradient, request.scatter)
    activation, grad_gammas = request.activation, None
    if activation is not None or needs_grad_gammas:
        bare = request._replace(activation=None, gammas=None, scatter=None, out_rows=None, constraints=())
        biased = run(bare)
    if needs_grad_gammas:
        values = biased if activation is None else activate(biased, activation)
        grad_gammas = (gradient.float() * values).sum(-1).sum_to_size(request.rows)
        if request.ragged_m is not None:
            grad_gammas = grad_gammas * _in_a_group(request)
    if request.gammas is not None:
        gradient = (gradient * request.gammas[:, None]).to(gradient.dtype)
    if activation is not None:
        gradient = activate_backward(gradient, biased, activation)[0]
    return gradient, grad_gammas


def _in_a_group(request: Request) -> Tensor:
    assert request.ragged_m is not None
    rows = torch.arange(request.rows, device=request.ragged_m.device)
    return (rows >= request.ragged_m[0]) & (rows < request.ragged_m[-1])


def _grad_a(request: Request, gradient: Tensor) -> Tensor:
    a, b, gather = request.a, request.b, request.gather
    dtype = a.dtype if gather is None else torch.float32
    if request.ragged_k is not None:
        result = _gemm(b, gradient.mT, dtype, ragged_m=request.ragged_k).mT
    else:
        result = _gemm(gradient, b.mT, dtype, ragged_m=request.ragged_m)
    if gather is None:
        return result
    rows = a.shape[0]
    places = torch.where((gather >= 0) & (gather < rows), gather, rows)
    return result.new_zeros(rows + 1, a.shape[1]).index_add_(0, places, result)[:rows]


def _grad_b(request: Request, gradient: Tensor) -> Tensor:
    a, b = request.a, request.b
    if isinstance(a, QuantizedTensor) and (request.gather is not None or a.ndim == 1):
        a = torch.atleast_2d(a.dequantize(gradient.dtype))
    if request.gather is not None:
        a = rows_at(a, request.gather)
    if request.ragged_k is not None:
        return _gemm(a.mT, gradient, b.dtype, ragged_m=request.ragged_k)
    if b.ndim == 2 and not isinstance(a, QuantizedTensor):
        a, gradient = a.flatten(0, -2), gradient.flatten(0, -2)
    gradient = gradient[..., None, :] if request.a.ndim == 1 else gradient
    # A weight's gradient is written in the weight's own order, so that autograd need not copy it.
    if isinstance(b, Tensor) and b.stride(-2) == 1:
        return _gemm(gradient.mT, a, b.dtype, ragged_k=request.ragged_m).mT
    return _gemm(a.mT, gradient, b.dtype, ragged_k=request.ragged_m)


def _grad_bias(request: Request, gradient: Tensor) -> Tensor:
    assert request.bias is not None
    if request.a.ndim == 1:
        return gradient
    if request.ragged_m is None:
        rows = gradient.shape[-2] if request.bias.ndim > 1 else math.prod(gradient.shape[:-1])
        gradient = gradient.reshape(*request.bias.shape[:-1], rows, gradient.shape[-1])
    ones = gradient.new_ones(gradient.shape[-2], 8).mT
    return _gemm(ones, gradient, torch.float32, ragged_k=request.ragged_m)[..., 0, :]


matmul.register_autograd(_backward, setup_context=_setup_context)
