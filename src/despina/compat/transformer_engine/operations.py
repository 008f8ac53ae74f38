"""`te.ops`: small modules for a `Sequential`. Each runs as its own operator, so none is fused with the next."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn import Dropout, Identity, Sequential

from despina import nn, ops
from despina.nn import parallel
from despina.nn.arguments import refuse, share_of
from despina.nn.layer import Device, default_device, in_compute_dtype
from despina.nn.mlp import activation_named
from despina.nn.norms import L2Normalization

__all__ = [
    "GEGLU",
    "GELU",
    "GLU",
    "QGEGLU",
    "QGELU",
    "AllGather",
    "AllReduce",
    "BasicLinear",
    "Bias",
    "ClampedSwiGLU",
    "ConstantScale",
    "Dropout",
    "FusibleOperation",
    "Identity",
    "L2Normalization",
    "LayerNorm",
    "Linear",
    "RMSNorm",
    "ReGLU",
    "ReLU",
    "ReduceScatter",
    "Reshape",
    "SReGLU",
    "SReLU",
    "Sequential",
    "SiLU",
    "SwiGLU",
]

FusibleOperation, LayerNorm, RMSNorm = torch.nn.Module, nn.LayerNorm, nn.RMSNorm


class Linear(nn.Linear):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        tensor_parallel_mode: str | None = None,
        tensor_parallel_group: Any = None,
        sequence_parallel: bool = False,
        rng_state_tracker_function: Callable[[], Any] | None = None,
        accumulate_into_main_grad: bool = False,
    ) -> None:
        super().__init__(
            in_features,
            out_features,
            sequence_parallel,
            accumulate_into_main_grad,
            _or_world(tensor_parallel_group) if tensor_parallel_mode else None,
            get_rng_state_tracker=rng_state_tracker_function,
            init_method=_as_torch_does,
            bias=bias,
            params_dtype=dtype,
            parallel_mode=tensor_parallel_mode,
            device=device,
        )


def _as_torch_does(weight: torch.Tensor) -> None:
    torch.nn.init.kaiming_uniform_(weight, a=5**0.5)


def _or_world(group: Any) -> Any:
    return torch.distributed.group.WORLD if group is None else group


class BasicLinear(Linear):
    def __init__(
        self, in_features: int, out_features: int, *, userbuffers_options: None = None, **options: Any
    ) -> None:
        refuse("BasicLinear", userbuffers_options=userbuffers_options)
        super().__init__(in_features, out_features, bias=False, **options)


class Bias(torch.nn.Module):
    def __init__(
        self,
        size: int,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        tensor_parallel: bool = False,
        tensor_parallel_group: Any = None,
    ) -> None:
        super().__init__()
        ranks = parallel.size_of(_or_world(tensor_parallel_group)) if tensor_parallel else 1
        device = default_device() if device is None else device
        self.bias = torch.nn.Parameter(torch.zeros(share_of("size", size, ranks), dtype=dtype, device=device))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.bias.to(x.dtype)


class ConstantScale(torch.nn.Module):
    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = scale

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.scale


class Reshape(torch.nn.Module):
    def __init__(self, shape: Iterable[int]) -> None:
        super().__init__()
        self.shape = tuple(shape)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.reshape(self.shape)


class _Activation(torch.nn.Module):
    def __init__(
        self, *, cache_quantized_input: bool = False, glu_interleave_size: int | None = None, **parameters: float
    ) -> None:
        super().__init__()
        refuse(
            type(self).__name__, cache_quantized_input=cache_quantized_input, glu_interleave_size=glu_interleave_size
        )
        self.activation = activation_named(self.kind, parameters)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return ops.activate(in_compute_dtype(x), self.activation)


def _activation(name: str, kind: str | None = None) -> type:
    return type(name, (_Activation,), {"kind": kind or name.lower(), "__module__": __name__})


GELU, QGELU, ReLU, SReLU, SiLU = map(_activation, ("GELU", "QGELU", "ReLU", "SReLU", "SiLU"))
GLU, GEGLU, QGEGLU, ReGLU, SReGLU, SwiGLU = map(_activation, ("GLU", "GEGLU", "QGEGLU", "ReGLU", "SReGLU", "SwiGLU"))
ClampedSwiGLU = _activation("ClampedSwiGLU", "clamped_swiglu")


class _Collective(torch.nn.Module):
    def __init__(self, process_group: Any = None) -> None:
        super().__init__()
        self.process_group = _or_world(process_group)


class AllReduce(_Collective):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return parallel.leave_rows(x, self.process_group, sequence_parallel=False)


class ReduceScatter(_Collective):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return parallel.leave_rows(x, self.process_group, sequence_parallel=True)


class AllGather(_Collective):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return parallel.enter_columns(x, self.process_group, sequence_parallel=True)
