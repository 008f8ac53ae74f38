"""The product as a PyTorch operator."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from despina.ops.custom_op import custom_op, runs_directly
from despina.ops.device import device_info
from despina.ops.gemm import in_pytorch, launch
from despina.ops.gemm.request import Request
from despina.ops.quantization.custom_ops import Returned, empty_parts, returned
from despina.ops.quantization.formats import Scheme, as_scheme
from despina.ops.quantization.tensor import QuantizedTensor, flatten_operand, unflatten_operand
from despina.ops.rowwise.activation import as_activation
from despina.runtime.jit import JITFunction

# An operator's arguments cannot be functions, so a user's epilogue is passed by its name in here.
_epilogues: dict[str, Any] = {"": None}
_jitted: Callable[[Any], JITFunction[Any]] = functools.cache(JITFunction)


def compute(request: Request) -> Tensor:
    gpu = device_info(request.a.device)
    return in_pytorch.compute(request) if gpu is None else launch.compute(request, gpu)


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
    )


@torch.compiler.assume_constant_result
def _name_of(function: Any) -> str:
    """It takes the Python function, which every release of `torch.compile` holds to be a constant."""
    epilogue = _jitted(function)
    _epilogues[epilogue.cache_key] = epilogue
    return str(epilogue.cache_key)


def request_of(*arguments: Any) -> Request:
    """From the operator's arguments."""
    extra, a_text, b_text, out_dtype, out_rows, activation, epilogue, fast_accumulation, constraints = arguments[15:]
    operands = unflatten_operand(arguments[:4], a_text), unflatten_operand(arguments[4:8], b_text)
    ending = as_activation(activation) if activation else None, _epilogues[epilogue], extra
    schedule = fast_accumulation, ast.literal_eval(f"({constraints})")
    return Request._make([*operands, out_dtype, *arguments[8:15], out_rows, *ending, *schedule, None])


def _operand_schema(name: str) -> str:
    return f"Tensor {name}, Tensor? {name}_block_scales, Tensor? {name}_scale, Tensor? {name}_zero_points"


_ARGUMENTS = (
    f"{_operand_schema('a')}, {_operand_schema('b')}, Tensor? bias, Tensor? ragged_m, Tensor? ragged_k, "
    "Tensor? gather, Tensor? scatter, Tensor? gammas, Tensor? residual, Tensor[] epilogue_args, str a_text, "
    "str b_text, ScalarType out_dtype, SymInt? out_rows, str activation, str epilogue, bool fast_accumulation, "
    "str constraints"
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


def remember(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:14])
    ctx.extra_count, ctx.settings = len(inputs[15]), tuple(inputs[16:])


def remembered(ctx: Any) -> Request:
    """The request, without its residual, which no gradient depends on.

    Call it once in a backward pass: non-reentrant checkpointing gives each saved tensor out only once.
    """
    return request_of(*ctx.saved_tensors, None, (), *ctx.settings)
