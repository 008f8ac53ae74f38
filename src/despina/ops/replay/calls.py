"""`@replayed`: a call whose signature was seen before runs a script, and none of the function's own Python."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active as _has_transforms
from torch._C import _is_any_autocast_enabled as _has_autocast
from torch._C import _is_torch_function_mode_enabled as _has_function_modes
from torch._C import _len_torch_dispatch_stack as _dispatch_modes
from torch.compiler import is_compiling
from torch.utils._device import DeviceContext

from despina.core import settings
from despina.ops.replay import recorder
from despina.ops.replay.recorder import Function, Recorder
from despina.ops.replay.script import MISS
from despina.ops.replay.signature import NoSignature, describe

_MAX_SIGNATURES = 4096
# Calls of one signature need several scripts only where their inputs overlap in several ways, or differ in size.
_MAX_SCRIPTS = 4
# Recording costs about as much as this many calls that take the long way. Once a function has met many signatures,
# its shapes are changing, and a new one must come up that often first.
_CALLS_WORTH_A_RECORD = 12
_FEW_SIGNATURES = 128

# By the function's name, why its latest recording failed. Such calls still work, and take the long way each time.
refusals: dict[str, str] = {}


class _Entry:
    """Of one signature. It is recorded once `calls_to_wait` have found no script."""

    __slots__ = ("calls_to_wait", "scripts")

    def __init__(self, calls_to_wait: float) -> None:
        self.calls_to_wait = calls_to_wait
        self.scripts: list[Callable[..., Any]] = []


def replayed(function: Function) -> Function:
    """For a function whose course follows from its signature, Despina's settings, autocast and the grad mode.

    It may allocate, launch kernels as `kernel[grid](...)` and call PyTorch's operators, and has no other effect. It
    names the dtype and the device of what it makes. State that it needs comes in as an argument, or from a function
    that is `called_each_time`.
    """
    table: dict[tuple[Any, ...], _Entry] = {}

    def call(*args: Any, **kwargs: Any) -> Any:
        # This includes the call of one such function by another that is being recorded.
        if is_compiling() or _dispatch_modes() or _has_transforms():
            return function(*args, **kwargs)
        if _has_function_modes():
            return _under_function_modes(call, function, args, kwargs)
        signature: list[Any] = [settings.generation, is_grad_enabled(), _has_autocast() and _autocast_state()]
        signature.append(torch.are_deterministic_algorithms_enabled())
        tensors: list[Tensor] = []
        try:
            describe(args, signature, tensors)
            if kwargs:
                signature.append((dict, *kwargs))
                describe(kwargs.values(), signature, tensors)
        except (NoSignature, RuntimeError):
            # Some tensors, as sparse ones, have no strides or no address. The function says what is wrong with them.
            tensors.clear()
        entry = table.get(key := tuple(signature)) if tensors else None
        if entry is not None:
            for script in entry.scripts:
                if (result := script(*tensors)) is not MISS:
                    return result
            entry.calls_to_wait -= 1
            if entry.calls_to_wait <= 0:
                return _record(functools.partial(function, *args, **kwargs), function.__qualname__, tensors, entry)
        elif tensors and recorder.gpu_of(tensors[0]) is not None:
            if len(table) >= _MAX_SIGNATURES:
                table.clear()
            table[key] = _Entry(1 if len(table) < _FEW_SIGNATURES else _CALLS_WORTH_A_RECORD)
        return function(*args, **kwargs)

    # TorchDynamo counts compilations by their code object, and gives up on one after a few.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return functools.wraps(function)(call)  # type: ignore[return-value]


def _autocast_state() -> tuple[torch.dtype | None, ...]:
    kinds = "cuda", "cpu"
    return tuple([torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None for kind in kinds])


def _under_function_modes(
    call: Callable[..., Any], function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """A default device is such a mode. It changes nothing in an operator, which names the device of all it makes."""
    modes = torch.overrides._get_current_function_mode_stack()
    if any(type(mode) is not DeviceContext for mode in modes):
        return function(*args, **kwargs)
    with torch.overrides._pop_mode_temporarily():
        return call(*args, **kwargs)


def _record(call: Callable[[], Any], name: str, tensors: Sequence[Tensor], entry: _Entry) -> Any:
    """A CUDA graph is captured once, so there it gains nothing to record or to replay."""
    device = recorder.gpu_of(tensors[0])
    if device is None or any(recorder.gpu_of(tensor) != device for tensor in tensors):
        return call()
    if recorder.is_recording() or torch.cuda.is_current_stream_capturing():
        return call()
    watcher = Recorder(tensors, device)
    result, script = watcher.record(call)
    if script is None:
        refusals[name] = watcher.refusal
    else:
        entry.scripts.append(script)
    entry.calls_to_wait = math.inf if script is None or len(entry.scripts) >= _MAX_SCRIPTS else 1
    return result
