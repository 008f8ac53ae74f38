"""One call of a layer: the recipe and scales that it uses, and from them a quantiser for each tensor."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from despina.nn import delayed
from despina.nn.context import Region, ambient, is_backward_pass, is_training_pass
from despina.nn.operands import Blocks, Dense, Quantizer, Source
from despina.nn.per_tensor import PerTensor
from despina.nn.recipe import (
    DelayedScaling,
    Float8BlockScaling,
    Format,
    MXFP8BlockScaling,
    NVFP4BlockScaling,
    Recipe,
    StaticScaling,
)
from despina.nn.scales import ScaleState
from despina.ops import OperandError
from despina.ops.quantization.formats import MIN_NORMAL


class Step(NamedTuple):
    """`scales` is a copy of the forward scales, since the layer's own move on before a checkpoint recomputes.

    Only a step that `learns` uses delayed scales and talks to other ranks. A replay records nothing.
    """

    region: Region
    state: ScaleState
    learns: bool
    scales: torch.Tensor | None = None
    is_replay: bool = False

    @property
    def is_plain(self) -> bool:
        return self.region.recipe is None and not self.region.calibrating

    def observe(self, column: int, source: Source) -> None:
        if self.region.calibrating and not self.is_replay:
            self.state.calibrate(column, source.values())

    def for_input(self, column: int, dtype: torch.dtype) -> Quantizer:
        recipe = self.region.recipe
        if isinstance(recipe, StaticScaling) and self.scales is not None:
            return PerTensor(_element(recipe, "input"), given_scale=self.scales[column], saturates=True)
        return self._forward("input", column, dtype)

    def for_weight(self, column: int, dtype: torch.dtype) -> Quantizer:
        return self._forward("weight", column, dtype)

    def _forward(self, role: str, column: int, dtype: torch.dtype) -> Quantizer:
        recipe = self.region.recipe
        if recipe is None:
            return Dense(dtype)
        if not (isinstance(recipe, DelayedScaling) and self.learns):
            return self._stateless(recipe, role, None)
        running_amax = None if self.is_replay else self.state.histories["forward"].amaxes[0, column]
        return self._delayed(recipe, role, None if self.scales is None else self.scales[column], running_amax)

    def for_gradient(self, column: int, dtype: torch.dtype, device: torch.device) -> Quantizer:
        """Call it during the backward pass."""
        recipe = self.region.recipe
        if recipe is None or recipe.backward_override:
            return Dense(dtype)
        if not (isinstance(recipe, DelayedScaling) and self.learns):
            is_random = isinstance(recipe, NVFP4BlockScaling) and not recipe.disable_stochastic_rounding
            return self._stateless(recipe, "gradient", self.state.next_seed(device) if is_random else None)
        history = self.state.history("backward", recipe.amax_history_len, device)
        delayed.advance_after_backward(history, recipe, self.region.group)
        return self._delayed(
            recipe, "gradient", None if history.is_new else history.scales[column], history.amaxes[0, column]
        )

    def _delayed(
        self, recipe: Recipe, role: str, given_scale: torch.Tensor | None, running_amax: torch.Tensor | None
    ) -> Quantizer:
        """The first step has no history, and is one of current scaling."""
        group = self.region.group if given_scale is None else None
        return PerTensor(_element(recipe, role), given_scale=given_scale, running_amax=running_amax, group=group)

    def _stateless(self, recipe: Recipe, role: str, seed: torch.Tensor | None) -> Quantizer:
        element = _element(recipe, role)
        options: dict[str, Any]
        if isinstance(recipe, Float8BlockScaling):
            dimension = getattr(recipe, {"input": "x", "weight": "w", "gradient": "grad"}[role] + "_block_scaling_dim")
            options = {"block": (128 if dimension == 2 else 1, 128), "power_of_two": not recipe.use_f32_scales}
            return Blocks("fp8_block", {"element": element, **options})
        if isinstance(recipe, MXFP8BlockScaling):
            is_square = role == "weight" and recipe.enable_2d_quantization
            return Blocks("mxfp8", {"element": element, "block": (32 if is_square else 1, 32)})
        if isinstance(recipe, NVFP4BlockScaling):
            is_square = role == "weight" and not recipe.disable_2d_quantization
            options = {"block": (16 if is_square else 1, 16), "stochastic_seed": seed}
            return Blocks("nvfp4", options, hadamard=role != "weight" and not recipe.disable_rht)
        group = self.region.group if self.learns else None
        return PerTensor(element, getattr(recipe, "use_power_2_scales", False), group=group)


def _element(recipe: Recipe, role: str) -> str:
    wide = recipe.fp8_format is Format.E5M2 or (recipe.fp8_format is Format.HYBRID and role == "gradient")
    return "e5m2" if wide else "e4m3"


class Steps:
    """Starts a layer's steps, and finds them again when activation checkpointing repeats a call."""

    def __init__(self) -> None:
        self._latest: Step | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Steps, ()

    def begin(self, state: ScaleState, is_training: bool, device: torch.device, region: Region | None = None) -> Step:
        """`nn.checkpoint` has a tape of the steps. Under PyTorch's own, the layer's latest is the best guess."""
        recording = tapes = ambient.tapes
        if tapes and (position := tapes[0].position) is not None:
            step = tapes[0].entries[position] if position < len(tapes[0].entries) else None
            if step is None or step.state is not state:
                raise OperandError("a checkpointed function called other layers the second time; make it repeatable")
            step, tapes[0].position, recording = step._replace(is_replay=True), position + 1, tapes[1:]
        elif self._latest is not None and is_backward_pass():
            step = self._latest._replace(is_replay=True)
        else:
            is_differentiated = is_training_pass()
            step = _new_step(region or ambient.region, state, is_training and is_differentiated, device)
            if is_differentiated:
                self._latest = step
        for tape in recording:
            tape.entries.append(step)
        return step


def _new_step(region: Region, state: ScaleState, learns: bool, device: torch.device) -> Step:
    recipe, scales = region.recipe, None
    if isinstance(recipe, DelayedScaling) and learns:
        history = state.history("forward", recipe.amax_history_len, device)
        scales = None if history.is_new else history.scales.clone()
        if ambient.pending is not None:
            ambient.pending.add(history, recipe, region.group)
    elif isinstance(recipe, StaticScaling) and not region.calibrating:
        if state.calibrated is None:
            raise OperandError(
                "StaticScaling needs the range of each layer's input, and this layer has none; first run typical "
                "batches under `autocast(calibrating=True, recipe=...)`, or load a state_dict saved after that"
            )
        state.calibrated = state.calibrated.to(device)
        scales = (state.calibrated * (2.0**recipe.margin / recipe.fp8_format.value.max_fwd)).clamp(min=MIN_NORMAL)
    return Step(region, state, learns, scales)
