"""`autocast`, which says how layers compute, and the pass that they are called in."""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from despina.nn.delayed import Pending
from despina.nn.recipe import DelayedScaling, Recipe
from despina.ops import OperandError


class Region(NamedTuple):
    """`recipe` is None where quantisation is off. `group` holds the ranks that share amaxes."""

    recipe: Recipe | None = None
    calibrating: bool = False
    group: Any = None


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.region = Region()
        self.pending: Pending | None = None


ambient = _ThisThread()


def get_default_recipe() -> Recipe:
    """It is the same on every GPU, so a script's numbers do not depend on the card."""
    return DelayedScaling()


@contextlib.contextmanager
def autocast(
    enabled: bool = True,
    calibrating: bool = False,
    recipe: Recipe | None = None,
    amax_reduction_group: Any = None,
) -> Iterator[None]:
    """Layers called inside quantise their matmuls by `recipe`, and so will their backward passes.

    With `calibrating`, they also record the range of their inputs for `StaticScaling`. Leaving the outermost region
    ends a step of delayed scaling.
    """
    if recipe is not None and not isinstance(recipe, Recipe):
        raise OperandError(f"`recipe` is {recipe!r}, and must be a recipe such as `recipe.DelayedScaling()`")
    chosen = copy.copy(recipe or get_default_recipe())
    chosen.check()
    group = amax_reduction_group
    if isinstance(chosen, DelayedScaling):
        if not chosen.reduce_amax:
            group = None
        elif group is None and dist.is_available() and dist.is_initialized():
            group = dist.group.WORLD
    outer_region, outer_pending = ambient.region, ambient.pending
    pending = outer_pending or Pending("forward")
    ambient.region, ambient.pending = Region(chosen if enabled else None, calibrating, group), pending
    try:
        yield
    finally:
        ambient.region, ambient.pending = outer_region, outer_pending
    # Not after an error, when the other ranks may never join the all-reduce.
    if outer_pending is None:
        pending.finish()


def fp8_autocast(
    enabled: bool = True, calibrating: bool = False, fp8_recipe: Recipe | None = None, fp8_group: Any = None
) -> contextlib.AbstractContextManager[None]:
    """`autocast`, under its earlier names."""
    return autocast(enabled, calibrating, fp8_recipe, fp8_group)


def is_training_pass() -> bool:
    """Gradients are on, or off only because this is inside an autograd function such as a reentrant checkpoint."""
    return torch.is_grad_enabled() or not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def backward_pass_id() -> int | None:
    """The number of the backward pass that this thread is running, if it is. A nested pass has its own."""
    task = torch._C._current_graph_task_id()
    return None if task == -1 else int(task)
