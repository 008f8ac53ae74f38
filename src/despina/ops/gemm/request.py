"""One call of `matmul`: its arguments, their checks, and the shape of its result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from despina.ops.checks import FLOATS, INDICES, OperandError, check_choice, check_shape, check_tensor, common_device
from despina.ops.quantization.formats import Scheme
from despina.ops.quantization.tensor import QuantizedTensor
from despina.ops.rowwise.activation import Activation

Matrix: TypeAlias = torch.Tensor | QuantizedTensor
Constraints = tuple[tuple[str, int], ...]


class Request(NamedTuple):
    """The fields are the arguments of `matmul`, with its defaults filled in."""

    a: Matrix
    b: Matrix
    out_dtype: torch.dtype
    bias: torch.Tensor | None = None
    ragged_m: torch.Tensor | None = None
    ragged_k: torch.Tensor | None = None
    gather: torch.Tensor | None = None
    scatter: torch.Tensor | None = None
    gammas: torch.Tensor | None = None
    residual: torch.Tensor | None = None
    out_rows: int | None = None
    activation: Activation | None = None
    epilogue: Any = None
    epilogue_args: Sequence[torch.Tensor] = ()
    fast_accumulation: bool = False
    constraints: Constraints = ()
    # Set only where the kernel itself quantises the result.
    out_scheme: Scheme | None = None

    @property
    def rows(self) -> int:
        """Of one matrix of the product, before any scatter."""
        if self.gather is not None:
            return self.gather.shape[0]
        return self.a.shape[-2] if self.a.ndim > 1 else 1

    @property
    def batch(self) -> tuple[int, ...]:
        """The leading axes of the result."""
        if self.ragged_k is not None:
            return (self.ragged_k.shape[0] - 1,)
        if self.ragged_m is not None:
            return ()
        return tuple(self.a.shape[:-2]) if self.b.ndim == 2 else _broadcast(self.a.shape[:-2], self.b.shape[:-2])

    @property
    def out_shape(self) -> tuple[int, ...]:
        gated = self.activation is not None and self.activation.is_gated
        rows = (self.rows if self.out_rows is None else self.out_rows,) if self.a.ndim > 1 else ()
        return *self.batch, *rows, self.b.shape[-1] // 2 if gated else self.b.shape[-1]

    @property
    def vectors(self) -> dict[str, torch.Tensor | None]:
        """The optional tensors."""
        return {
            "bias": self.bias,
            "ragged_m": self.ragged_m,
            "ragged_k": self.ragged_k,
            "gather": self.gather,
            "scatter": self.scatter,
            "gammas": self.gammas,
            "residual": self.residual,
        }


def _broadcast(left: Sequence[int], right: Sequence[int]) -> tuple[int, ...]:
    length = max(len(left), len(right))
    pairs = list(zip(*[(1,) * (length - len(shape)) + tuple(shape) for shape in (left, right)]))
    if any([one != other and one != 1 and other != 1 for one, other in pairs]):
        raise OperandError(f"the leading axes of `a` and `b` are {list(left)} and {list(right)}, and do not broadcast")
    return tuple([other if one == 1 else one for one, other in pairs])


def check_matrix(name: str, matrix: Matrix, least_axes: int) -> None:
    if not isinstance(matrix, QuantizedTensor):
        check_tensor(name, matrix)
    if matrix.ndim < least_axes:
        raise OperandError(f"`{name}` has shape {list(matrix.shape)}, and needs {least_axes} or more axes")


def default_dtype(a: Matrix, b: Matrix) -> torch.dtype:
    return b.dtype if isinstance(a, QuantizedTensor) and not isinstance(b, QuantizedTensor) else a.dtype


def check(request: Request, a_name: str = "a", b_name: str = "b") -> None:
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
    _check_ending(request)


def _check_groups(request: Request, b_name: str) -> None:
    if request.ragged_m is not None:
        if request.ragged_k is not None:
            raise OperandError("a product is ragged in M or in K, but both are given; leave one out")
        check_shape(b_name, request.b.shape, (None, None, None), "a matrix for each group of `ragged_m`")
        check_shape("ragged_m", request.ragged_m.shape, (request.b.shape[0] + 1,), "[groups + 1] offsets")
    if request.ragged_k is not None and not request.ragged_k.shape[0]:
        raise OperandError("`ragged_k` is empty, and must be [groups + 1] offsets")


def _check_ending(request: Request) -> None:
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
