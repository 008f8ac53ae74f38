"""A product whose splits of K are left for the caller's next kernel to add, which saves the kernel that would."""

from __future__ import annotations

from typing import Any

import torch

from despina.ops.device import DeviceInfo, launching_on
from despina.ops.gemm.functions import _request
from despina.ops.gemm.launch import Launch
from despina.ops.gemm.request import Matrix


def linear_or_partials(gpu: DeviceInfo, x: Matrix, weight: Matrix, **options: Any) -> torch.Tensor:
    """`linear` of a matrix, with at most a `bias`, a `residual` and FP8 activations, and without gradients.

    Where the plan splits K, it gives the splits instead, as FP32 [splits, M, N or more], with no bias or residual yet.
    """
    request = _request(("x", "weight"), x, weight.mT, **options)
    out = torch.empty(request.out_shape, dtype=request.out_dtype, device=x.device)
    with launching_on(x.device):
        partials = Launch(request, gpu, out).run(None, leaves_partials=True)
    return out if partials is None else partials
