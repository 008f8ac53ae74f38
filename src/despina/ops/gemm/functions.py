"""The public functions, which check their arguments and call the operator."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from despina.core.targets import Target
from despina.language.source import KernelFunction
from despina.ops.checks import FLOATS, INDICES, OperandError, check_choice, check_shape, check_tensor, common_device
from despina.ops.device import DeviceInfo, device_info, has_kernels
from despina.ops.gemm import custom_ops, expansion
from despina.ops.gemm.fp8_activations import in_fp8
from despina.ops.gemm.launch import Launch
from despina.ops.gemm.plans import Plan, checked_constraints
from despina.ops.gemm.request import Matrix, Request
from despina.ops.quantization import QuantizedTensor, quantize
from despina.ops.quantization.formats import Scheme, scheme_of
from despina.ops.replay import replayed
from despina.ops.rowwise.activation import Activation, as_activation
from despina.runtime.ahead import resolve_target


@replayed
def matmul(
    a: Matrix,
    b: Matrix,
    bias: torch.Tensor | None = None,
    *,
    ragged_m: torch.Tensor | None = None,
    ragged_k: torch.Tensor | None = None,
    gather: torch.Tensor | None = None,
    scatter: torch.Tensor | None = None,
    out_rows: int | None = None,
    gammas: torch.Tensor | None = None,
    activation: Activation | str | None = None,
    epilogue: Any = None,
    epilogue_args: Sequence[torch.Tensor] = (),
    residual: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out_format: str | None = None,
    out_scale: torch.Tensor | None = None,
    activation_format: str | None = None,
    activation_scale: torch.Tensor | float | None = None,
    fast_accumulation: bool | None = None,
    constraints: Mapping[str, int] | None = None,
) -> Any:
    """`out[scatter] = epilogue(activation(a[gather] @ b + bias) * gammas[:, None]) + residual[scatter]`

    `a` is [..., M, K] and `b` is [..., K, N]. Either may be a `QuantizedTensor`; a weight that was quantised as
    [N, K] is passed as `weight.mT`. Sums are FP32, and so is all that follows them.

    - `ragged_m`, `ragged_k`: [groups + 1] rising offsets. Rows `ragged_m[g]:ragged_m[g + 1]` meet `b[g]`. With
      `ragged_k` the result has a matrix for each group, summed over that range of K.
    - `gather`, `scatter`: a row's index for each row of the product. A negative one reads zeros, or writes
      nothing. One past the last row is an error, and so is a row that `scatter` names twice.
      The result has `out_rows` rows, and those that nothing reaches are zero.
    - `epilogue`: a `@jit` function `(values, rows, columns, mask, *epilogue_args)` that returns new values.
    - `out_format`: gives a `QuantizedTensor`. For "fp8" and "nvfp4", `out_scale` is a static scale.
    - `activation_format`: with "fp8", the tensor cores multiply an FP8 or 4-bit weight in FP8. A dense `a` is quantised
      first, with a scale for each token or with the given `activation_scale`, and a 4-bit weight is rounded to E4M3.
    - `fast_accumulation`: lets the tensor cores keep FP8 sums at their own precision, which is lower before SM100.
      By default it is on with an `activation_format`, and otherwise off.
    - `constraints`: fields of `Plan` to fix, as in `{"block_n": 256}`.
    """
    options = dict(
        ragged_m=ragged_m,
        ragged_k=ragged_k,
        gather=gather,
        scatter=scatter,
        out_rows=out_rows,
        gammas=gammas,
        activation=activation,
        epilogue=epilogue,
        epilogue_args=epilogue_args,
        residual=residual,
        out_dtype=out_dtype,
        activation_format=activation_format,
        activation_scale=activation_scale,
        fast_accumulation=fast_accumulation,
        constraints=constraints,
    )
    return _product(("a", "b"), a, b, out_format, out_scale, bias=bias, **options)


@replayed
def linear(
    x: Matrix,
    weight: Matrix,
    bias: torch.Tensor | None = None,
    *,
    out_format: str | None = None,
    out_scale: torch.Tensor | None = None,
    **options: Any,
) -> Any:
    """`matmul(x, weight.mT, bias, ...)`, for a weight of [..., out, in]."""
    check_matrix("weight", weight, 2)
    return _product(("x", "weight"), x, weight.mT, out_format, out_scale, bias=bias, **options)


def plan(
    a: Matrix,
    b: Matrix,
    bias: torch.Tensor | None = None,
    *,
    target: Target | str | None = None,
    sms: int | None = None,
    out_format: str | None = None,
    out_scale: torch.Tensor | None = None,
    **options: Any,
) -> Plan:
    """How `matmul` would run with these arguments. It runs nothing, so they may be on the "meta" device.

    `target` is a name such as "sm_100", by default that of the tensors' device. `sms` is by default that of a typical
    card. Constraints that cannot be kept raise `OutOfResources`, with the ledger.
    """
    request = _request(("a", "b"), a, b, bias=bias, **options)
    if target is None and a.device.type != "meta":
        gpu = device_info(a.device)
    else:
        resolved = resolve_target(target)
        gpu = None if resolved is None else DeviceInfo.typical(resolved)
    if gpu is None:
        raise OperandError('there is no GPU to plan for; name one, as in `target="sm_90"`')
    if sms is not None and (not isinstance(sms, int) or sms < 1):
        raise OperandError(f"`sms` is {sms!r}, and must be a positive integer")
    scheme = _out_scheme(request, out_format, out_scale)
    out = torch.empty(request.out_shape, dtype=request.out_dtype, device="meta")
    if scheme is not None and _can_fuse(request, scheme, out_scale):
        request = request._replace(out_scheme=scheme)
        out = QuantizedTensor.empty(out.shape, scheme, out.dtype, out.device)
    request = expansion.with_empty_copy(request) if expansion.pays(request) else request
    return Launch(request, gpu._replace(sms=sms or gpu.sms), out).plan


def _request(
    names: tuple[str, str],
    a: Matrix,
    b: Matrix,
    *,
    activation: Activation | str | None = None,
    out_dtype: torch.dtype | None = None,
    activation_format: str | None = None,
    activation_scale: torch.Tensor | float | None = None,
    fast_accumulation: bool | None = None,
    constraints: Mapping[str, int] | None = None,
    **options: Any,
) -> Request:
    check_matrix(names[0], a, 1)
    check_matrix(names[1], b, 2)
    for name in options:
        if name not in Request._fields or name in ("out_scheme", "rounds_b"):
            raise TypeError(f"`{name}` is not an argument of `matmul`")
    epilogue = options.get("epilogue")
    if epilogue is not None and not isinstance(epilogue, KernelFunction):
        raise OperandError(f"`epilogue` is a {type(epilogue).__name__}; decorate the function with `@despina.jit`")
    request = Request(
        a,
        b,
        out_dtype or _default_dtype(a, b),
        activation=None if activation is None else as_activation(activation),
        fast_accumulation=activation_format is not None if fast_accumulation is None else fast_accumulation,
        constraints=checked_constraints(constraints),
        **options,
    )
    _check(request, *names)
    if activation_format is None and activation_scale is None:
        return request
    return in_fp8(request, names, activation_format, activation_scale)


def _product(
    names: tuple[str, str], a: Matrix, b: Matrix, out_format: str | None, out_scale: torch.Tensor | None, **options: Any
) -> Matrix:
    request = _request(names, a, b, **options)
    if request.a is a and not request.rounds_b:
        return _result(request, out_format, out_scale)
    unrounded = request._replace(a=a, rounds_b=False, constraints=())
    tensors = [tensor for tensor in (a, *request.vectors.values()) if isinstance(tensor, torch.Tensor)]
    if out_format is not None or not torch.is_grad_enabled() or not any([each.requires_grad for each in tensors]):
        return _result(request, out_format, out_scale)
    # The straight-through estimator: the values of the product in FP8, with the gradients of the other.
    with torch.no_grad():
        values = _result(request, None, out_scale)
    other = custom_ops.run(unrounded)
    return values + (other - other.detach())


def _out_scheme(request: Request, out_format: str | None, out_scale: torch.Tensor | None) -> Scheme | None:
    if out_format is None:
        if out_scale is not None:
            raise OperandError('`out_scale` is given without an `out_format`; add "fp8" or "nvfp4", or leave it out')
        return None
    scheme = scheme_of(out_format, block=(1, 128) if out_format == "fp8_block" else None)
    if out_scale is not None:
        check_tensor("out_scale", out_scale)
        common_device(a=request.a, out_scale=out_scale)
        if not scheme.is_scaled or out_scale.numel() != 1:
            raise OperandError(
                f"`out_scale` has shape {list(out_scale.shape)} and the format is {out_format!r}; "
                'it is one number, for "fp8" or "nvfp4"'
            )
    return scheme


def _result(request: Request, out_format: str | None, out_scale: torch.Tensor | None) -> Matrix:
    scheme = _out_scheme(request, out_format, out_scale)
    if scheme is None:
        return custom_ops.run(request)
    if has_kernels(request.a.device) and _can_fuse(request, scheme, out_scale):
        return custom_ops.run_quantized(request, scheme, out_scale)
    return quantize(custom_ops.run(request), scheme.format, block=scheme.stored_block, scale=out_scale, layout="plain")


def _can_fuse(request: Request, scheme: Scheme, scale: torch.Tensor | None) -> bool:
    """A scale that depends on the whole result takes a second pass, and so do rows that hold only the residual."""
    keeps_residual = request.residual is not None and (request.ragged_m is not None or request.scatter is not None)
    return (scale is not None or not scheme.is_scaled) and not keeps_residual


def check_matrix(name: str, matrix: Matrix, min_axes: int) -> None:
    if not isinstance(matrix, QuantizedTensor):
        check_tensor(name, matrix)
    if matrix.ndim < min_axes:
        raise OperandError(f"`{name}` has shape {list(matrix.shape)}, and needs {min_axes} or more axes")


def _default_dtype(a: Matrix, b: Matrix) -> torch.dtype:
    return b.dtype if isinstance(a, QuantizedTensor) and not isinstance(b, QuantizedTensor) else a.dtype


def _check(request: Request, a_name: str = "a", b_name: str = "b") -> None:
    a, b = request.a, request.b
    if not isinstance(a, QuantizedTensor) and not isinstance(b, QuantizedTensor) and a.dtype != b.dtype:
        raise OperandError(f"`{a_name}` has dtype {a.dtype} and `{b_name}` {b.dtype}; convert one to the other's")
    if a.shape[-1] != b.shape[-2]:
        given = list(b.shape) if b_name == "b" else list(b.mT.shape)
        raise OperandError(
            f"`{a_name}` has shape {list(a.shape)} and `{b_name}` {given}, so they sum over {a.shape[-1]} and "
            f"{b.shape[-2]} elements; `matmul` takes b as [K, N], and `linear` its weight as [N, K]"
        )
    check_choice("out_dtype", request.out_dtype, FLOATS)
    vectors = {name: tensor for name, tensor in request.vectors.items() if tensor is not None}
    for name, tensor in vectors.items():
        check_tensor(name, tensor, FLOATS if name in ("bias", "gammas", "residual") else INDICES)
        if name not in ("bias", "residual"):
            check_shape(a_name, a.shape, (None, None), f"one matrix, since `{name}` is given")
            check_shape(name, tensor.shape, (None,), "a vector")
            if name != "ragged_m" and request.ragged_m is None:
                check_shape(b_name, b.shape, (None, None), f"one matrix, since `{name}` is given without `ragged_m`")
    for position, tensor in enumerate(request.epilogue_args):
        check_tensor(f"epilogue_args[{position}]", tensor, (getattr(tensor, "dtype", None),))
        vectors[f"epilogue_args[{position}]"] = tensor
    common_device(**{a_name: a, b_name: b}, **vectors)
    _check_groups(request, b_name)
    _check_epilogue(request)


def _check_groups(request: Request, b_name: str) -> None:
    if request.ragged_m is not None:
        if request.ragged_k is not None:
            raise OperandError("a product is ragged in M or in K, but both are given; leave one out")
        check_shape(b_name, request.b.shape, (None, None, None), "a matrix for each group of `ragged_m`")
        check_shape("ragged_m", request.ragged_m.shape, (request.b.shape[0] + 1,), "[groups + 1] offsets")
    if request.ragged_k is not None and not request.ragged_k.shape[0]:
        raise OperandError("`ragged_k` is empty, and must be [groups + 1] offsets")


def _check_epilogue(request: Request) -> None:
    columns, bias = request.b.shape[-1], request.bias
    if bias is not None:
        groups = request.batch if request.ragged_m is None else (request.b.shape[0],)
        wanted = (*groups, columns) if bias.ndim > 1 and groups else (columns,)
        check_shape("bias", bias.shape, wanted, "[N], or one such for each matrix or group")
    for name, tensor in (("scatter", request.scatter), ("gammas", request.gammas)):
        if tensor is not None:
            check_shape(name, tensor.shape, (request.rows,), "one number for each row of the product")
    if request.out_rows is not None and (request.scatter is None or request.out_rows < 0):
        raise OperandError(f"`out_rows` is {request.out_rows}; it counts the rows that `scatter` chooses from")
    if request.activation is not None and request.activation.is_gated and columns % 2:
        raise OperandError(f"a gated activation needs as many gates as values, but the product has {columns} columns")
    # This also finds leading axes that do not broadcast.
    shape = request.out_shape
    if request.residual is not None:
        check_shape("residual", request.residual.shape, shape, "that of the result")
    if len(request.epilogue_args) and request.epilogue is None:
        raise OperandError("`epilogue_args` are given without an `epilogue`; give one, or leave them out")
