"""Activation checkpointing: a layer that is called again in the backward pass repeats its first call exactly.

By then the `autocast` region has been left, and delayed scales have moved on, perhaps by several microbatches. So each
checkpointed region has a tape, on which its layers record their steps and from which they read them back.

PyTorch tells a function neither that it is being checkpointed nor which call it repeats, so a layer finds its regions
on the Python stack. Each kind has an object that both of its passes can see, and the tape lives as long as that does:

    kind                                      first pass              recomputation      the object
    nn.checkpoint                             _run                    _run               the tape itself
    reentrant (PyTorch's, Megatron's, ...)    Function.forward        Function.backward  ctx
    PyTorch's non-reentrant                   checkpoint              unpack_hook        its _CheckpointFrame
"""

from __future__ import annotations

import contextlib
import inspect
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch.autograd.function import FunctionCtx

from despina.nn.arguments import refuse
from despina.nn.context import ambient, backward_pass_id, is_training_pass

_FUNCTION_NAMES = frozenset({"_run", "forward", "backward", "checkpoint", "unpack_hook"})


class Tape:
    """The steps of each layer in one checkpointed region, in the order of the layer's calls."""

    def __init__(self) -> None:
        self._steps: dict[Hashable, list[Any]] = defaultdict(list)
        self._replayed: Counter[Hashable] = Counter()
        self._backward_pass: int | None = None

    def record(self, layer: Hashable, step: Any) -> None:
        self._steps[layer].append(step)

    def steps_of(self, layer: Hashable) -> list[Any]:
        return self._steps.get(layer, [])

    def rewind(self) -> None:
        self._replayed.clear()

    def replay(self, layer: Hashable) -> Any:
        """The layer's next step, its last if there are no more, and None if it has none."""
        # With `retain_graph`, each backward pass recomputes the region anew.
        if self._backward_pass != backward_pass_id():
            self._backward_pass = backward_pass_id()
            self.rewind()
        if layer not in self._steps:
            return None
        steps, position = self._steps[layer], self._replayed[layer]
        self._replayed[layer] += 1
        return steps[min(position, len(steps) - 1)]


class Tapes(NamedTuple):
    """The region that is being recomputed, if any, and those inside it that are in their first pass."""

    replaying: Tape | None
    recording: list[Tape]
    is_differentiated: bool


_tapes: weakref.WeakKeyDictionary[Any, Tape] = weakref.WeakKeyDictionary()


def enclosing_tapes() -> Tapes:
    replaying, recording, functions = None, [], []
    frame = inspect.currentframe()
    while frame is not None and replaying is None:
        if frame.f_code.co_name in _FUNCTION_NAMES:
            region, is_recomputation = _region_of(frame)
            if region is not None:
                tape = region if isinstance(region, Tape) else _tapes.setdefault(region, Tape())
                if is_recomputation:
                    replaying = tape
                else:
                    recording.append(tape)
                    if isinstance(region, FunctionCtx):
                        functions.append(region)
        frame = frame.f_back
    # A reentrant checkpoint turns gradients off in its first pass. It has edges only if its caller had them on.
    is_in_graph = not functions or any(ctx.next_functions for ctx in functions)
    return Tapes(replaying, recording, torch.is_grad_enabled() or (is_training_pass() and is_in_graph))


def _region_of(frame: FrameType) -> tuple[Any, bool]:
    """The object of the table above, or None if this is no such frame, and whether it is a recomputation."""
    code = frame.f_code
    if code is _run.__code__:
        return frame.f_locals["tape"], frame.f_locals["is_recomputation"]
    if code.co_name in ("forward", "backward") and code.co_argcount and code.co_varnames[0] != "self":
        ctx = frame.f_locals.get(code.co_varnames[0])
        return ctx if isinstance(ctx, FunctionCtx) else None, code.co_name == "backward"
    if frame.f_globals is vars(torch.utils.checkpoint):
        if code.co_name == "unpack_hook":
            return frame.f_locals.get("frame"), True
        if (generator := frame.f_locals.get("gen")) is not None:
            return generator.gi_frame.f_locals.get("new_frame"), False
    return None, False


def _run(tape: Tape, is_recomputation: bool, call: Callable[[], Any]) -> Any:
    """Marks the stack for `enclosing_tapes`."""
    if is_recomputation:
        tape.rewind()
    return call()


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool = False,
    distribute_saved_activations: bool = False,
    get_rng_state_tracker: Callable[[], Any] | None = None,
    tp_group: Any = None,
    **kwargs: Any,
) -> Any:
    """Calls `function`, and again in the backward pass instead of keeping its activations, with the same scales.

    `tp_group` has a meaning only with `distribute_saved_activations`.
    """
    refuse("checkpoint", distribute_saved_activations=distribute_saved_activations)
    options = {name: kwargs.pop(name) for name in ("context_fn", "determinism_check", "debug") if name in kwargs}
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    if torch.compiler.is_compiling() and get_rng_state_tracker is None:
        # The compiler can trace PyTorch's checkpoint. Its graph runs as an autograd function, which gets the tape.
        return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False, **options, **kwargs)
    tracker = None if get_rng_state_tracker is None else get_rng_state_tracker()
    first_states = None if tracker is None else _copied(tracker.get_states())
    tape, region, has_run = Tape(), ambient.region, False
    # PyTorch differentiates only positional inputs, and rewinds only the random generators of their devices.
    inputs, positional_count, keywords = (*args, *kwargs.values()), len(args), list(kwargs)

    def run(*inputs: Any) -> Any:
        nonlocal has_run
        is_recomputation, has_run = has_run, True
        positional, by_keyword = inputs[:positional_count], dict(zip(keywords, inputs[positional_count:]))
        with contextlib.ExitStack() as restoring:
            if is_recomputation:
                restoring.callback(setattr, ambient, "region", ambient.region)
                ambient.region = region
                if tracker is not None:
                    restoring.callback(tracker.set_states, _copied(tracker.get_states()))
                    tracker.set_states(_copied(first_states))
            return _run(tape, is_recomputation, lambda: function(*positional, **by_keyword))

    # Unless an input needs a gradient, the reentrant kind would give the function's parameters none.
    use_reentrant = use_reentrant and any(isinstance(given, torch.Tensor) and given.requires_grad for given in inputs)
    return torch.utils.checkpoint.checkpoint(run, *inputs, use_reentrant=use_reentrant, **options)


def _copied(states: Any) -> dict[str, Any]:
    return {
        name: state.clone() if isinstance(state, torch.Tensor) else state.clone_state()
        for name, state in states.items()
    }
