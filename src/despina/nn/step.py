"""One call of a layer: the recipe and scales that it uses, and from them a quantiser for each tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from despina.nn import delayed
from despina.nn.checkpointing import enclosing_tapes
from despina.nn.context import Region, ambient, backward_pass_id
from despina.nn.operands import BlockScaled, Quantizer, Source, Unquantized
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
from despina.nn.weights import CachedWeights
from despina.ops import OperandError
from despina.ops.quantization.formats import MIN_NORMAL


class Step(NamedTuple):
    """All that a checkpoint needs to repeat the call. `scales` is a copy, since the layer's own move on.

    Only a step that `is_training` uses delayed scales and talks to other ranks. A replay records no amax.

    A reentrant checkpoint differentiates its replay in a backward pass of its own, nested in the caller's. Gradient
    scales must stay as they are until the caller's ends, so a replay names that one in `backward_pass`.
    """

    region: Region
    state: ScaleState
    is_training: bool
    scales: torch.Tensor | None = None
    cached_weights: CachedWeights | None = None
    is_replay: bool = False
    backward_pass: delayed.Pending | None = None

    @property
    def is_plain(self) -> bool:
        return self.region.recipe is None and not self.region.calibrating

    def observe(self, column: int, source: Source) -> None:
        if self.region.calibrating and not self.is_replay:
            self.state.calibrate(column, source.values())

    def for_input(self, column: int, dtype: torch.dtype) -> Quantizer:
        recipe = self.region.recipe
        if isinstance(recipe, StaticScaling) and self.scales is not None and self.state.has_range(column):
            return PerTensor(_element(recipe, "input"), given_scale=self.scales[column], saturates=True)
        return self._forward("input", column, dtype)

    def for_weight(self, column: int, dtype: torch.dtype) -> Quantizer:
        return self._forward("weight", column, dtype)

    def _forward(self, role: str, column: int, dtype: torch.dtype) -> Quantizer:
        recipe = self.region.recipe
        if recipe is None:
            return Unquantized(dtype)
        if not (isinstance(recipe, DelayedScaling) and self.is_training):
            return self._stateless(recipe, role, None)
        running_amax = None if self.is_replay else self.state.histories["forward"].amaxes[0, column]
        return self._delayed(recipe, role, None if self.scales is None else self.scales[column], running_amax)

    def for_gradient(self, column: int, dtype: torch.dtype, device: torch.device) -> Quantizer:
        """Call it during the backward pass."""
        self.state.awaits_backward = False
        recipe = self.region.recipe
        if recipe is None or recipe.backward_override:
            return Unquantized(dtype)
        if not (isinstance(recipe, DelayedScaling) and self.is_training):
            is_random = isinstance(recipe, NVFP4BlockScaling) and not recipe.disable_stochastic_rounding
            return self._stateless(recipe, "gradient", self.state.next_seed(device) if is_random else None)
        history = self.state.history("backward", recipe.amax_history_len, device)
        pending = self.backward_pass or delayed.pending_in_backward_pass(backward_pass_id())
        pending.add(history, recipe, self.region.group)
        given_scale = None if history.is_new else history.scales[column]
        return self._delayed(recipe, "gradient", given_scale, history.amaxes[0, column])

    def replay(self) -> Step:
        pending, pass_id = self.backward_pass, backward_pass_id()
        if pending is None and pass_id is not None and isinstance(self.region.recipe, DelayedScaling):
            pending = delayed.pending_in_backward_pass(pass_id)
        return self._replace(is_replay=True, backward_pass=pending)

    def computes_like(self, other: Step) -> bool:
        """Delayed scales are on the device, where the host cannot compare them."""
        recipe = self.region.recipe
        may_have_moved = isinstance(recipe, DelayedScaling) and (self.is_training or other.is_training)
        return recipe == other.region.recipe and not may_have_moved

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
            dimension = {
                "input": recipe.x_block_scaling_dim,
                "weight": recipe.w_block_scaling_dim,
                "gradient": recipe.grad_block_scaling_dim,
            }[role]
            options = {"block": (128 if dimension == 2 else 1, 128), "power_of_two": not recipe.use_f32_scales}
            return BlockScaled("fp8_block", {"element": element, **options})
        if isinstance(recipe, MXFP8BlockScaling):
            is_square = role == "weight" and recipe.enable_2d_quantization
            return BlockScaled("mxfp8", {"element": element, "block": (32 if is_square else 1, 32)})
        if isinstance(recipe, NVFP4BlockScaling):
            is_square = role == "weight" and not recipe.disable_2d_quantization
            options = {"block": (16 if is_square else 1, 16), "stochastic_seed": seed}
            return BlockScaled("nvfp4", options, hadamard=role != "weight" and not recipe.disable_rht)
        group = self.region.group if self.is_training else None
        return PerTensor(element, getattr(recipe, "use_power_2_scales", False), group=group)


def _element(recipe: Recipe, role: str) -> str:
    wide = recipe.fp8_format is Format.E5M2 or (recipe.fp8_format is Format.HYBRID and role == "gradient")
    return "e5m2" if wide else "e4m3"


class Steps:
    """Starts a layer's steps, and finds them again when activation checkpointing repeats a call."""

    def __init__(self) -> None:
        # A recomputation runs outside `autocast`, so after this a call that seems to have no recipe may have one.
        self.may_replay_recipe = False
        # For a kind of checkpoint that leaves no tape: the latest step, and whether it is the only one to repeat.
        self._latest: Step | None = None
        self._is_ambiguous = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Steps, ()

    def begin(self, start: Callable[[bool], Step]) -> Step:
        """The step that this call repeats, or else a new one from `start(is_differentiated)`."""
        replaying, recording, is_differentiated = enclosing_tapes()
        repeated = None if replaying is None else replaying.replay(self)
        if repeated is None and self._latest is not None and backward_pass_id() is not None:
            if self._is_ambiguous:
                raise OperandError(
                    "a layer is being recomputed by a kind of activation checkpointing that does not say which call "
                    "it repeats, and its calls had different scales; use `nn.checkpoint` or `torch.utils.checkpoint`"
                )
            repeated = self._latest
        if repeated is None:
            step = start(is_differentiated)
            if is_differentiated:
                self._note_latest(step)
        else:
            step = repeated.replay()
            step.state.awaits_backward = False
        for tape in recording:
            tape.record(self, step)
            self.may_replay_recipe |= step.region.recipe is not None
        return step

    def _note_latest(self, step: Step) -> None:
        if self._latest is not None and step.state.awaits_backward:
            self._is_ambiguous |= not step.computes_like(self._latest)
        else:
            self._is_ambiguous = False
        self._latest, step.state.awaits_backward = step, True


def new_step(
    region: Region,
    state: ScaleState,
    is_training: bool,
    device: torch.device,
    cached_weights: CachedWeights | None = None,
) -> Step:
    recipe, scales = region.recipe, None
    if isinstance(recipe, DelayedScaling) and is_training:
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
        scales = state.calibrated * (2.0**recipe.margin / recipe.fp8_format.value.max_fwd)
        scales = scales.clamp(min=MIN_NORMAL)
    return Step(region, state, is_training, scales, cached_weights)
