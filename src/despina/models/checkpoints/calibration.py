"""What a checkpoint asks of the activations and the KV cache, and the scales that it was calibrated with."""

from __future__ import annotations

import dataclasses
import re

import torch

from despina.models.checkpoints.matching import Match
from despina.models.errors import CheckpointError

_SCALE = re.compile(r"\.(input|activation|k|v|kv)_scale$")


@dataclasses.dataclass(frozen=True)
class Calibration:
    """`fp8_activations` holds the widths, in bits, of the weights that are to meet them.

    `scales` are FP32 factors on the CPU, by names such as `model.layers.0.self_attn.k_scale`.
    """

    fp8_activations: frozenset[int] = frozenset()
    fp8_kv_cache: bool = False
    scales: dict[str, torch.Tensor] = dataclasses.field(default_factory=dict)


def calibration_of(match: Match) -> Calibration:
    settings, scales = match.reader.settings, {}
    for name, header in match.files.headers.items():
        if not (found := _SCALE.search(name)):
            continue
        is_input = found[1] in ("input", "activation")
        if not (settings.fp8_activations if is_input else settings.fp8_kv_cache):
            continue
        scale = match.files.read(name).float()
        if not scale.isfinite().all() or (scale < 0).any():
            raise CheckpointError(f"{name} in {header.file} is NaN, infinite or negative; fetch the checkpoint again")
        # A layer that calibration never reached, such as a rare expert, is left with a scale of zero.
        if scale.numel() and scale.all():
            module = match.renamed(f"{name[: found.start()]}.weight").removesuffix(".weight")
            scales[f"{module}.{'input' if is_input else found[1]}_scale"] = scale
    return Calibration(settings.fp8_activations, settings.fp8_kv_cache, scales)
