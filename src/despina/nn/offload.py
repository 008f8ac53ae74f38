"""Keeps the activations of a model's first layers in the host's memory, through PyTorch's saved-tensor hooks.

Copies run on a stream of their own. A layer's activations leave while the next layer computes, and in the backward
pass they return while that next layer does. A tensor's memory always belongs to the computing stream, which waits for
the copy before it lets go of the tensor, so a CUDA graph can hold all of this.
"""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from despina.core.errors import DespinaWarning
from despina.nn.arguments import check_count
from despina.ops import OperandError

# A smaller tensor is not worth a copy's latency.
_FEWEST_ELEMENTS = 256 * 1024


def mark_not_offload(*tensors: torch.Tensor | None) -> None:
    """These stay on the GPU when they are saved, and so do their views."""
    for tensor in tensors:
        if tensor is not None:
            (tensor if tensor._base is None else tensor._base).stays_on_device = True


def _is_activation(tensor: torch.Tensor) -> bool:
    base = tensor if tensor._base is None else tensor._base
    is_kept = isinstance(base, torch.nn.Parameter) or hasattr(base, "stays_on_device")
    return tensor.is_cuda and type(tensor) is torch.Tensor and tensor.numel() >= _FEWEST_ELEMENTS and not is_kept


class _Saved:
    """A tensor that autograd holds, which is on the GPU, on the host, or on its way."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.device, self.version = tensor.device, tensor._version
        self.on_device: torch.Tensor | None = tensor.detach()
        self.on_host: torch.Tensor | None = None
        self.copied: torch.cuda.Event | None = None
        self.was_changed = False

    def start_offload(self, stream: torch.cuda.Stream) -> None:
        if self.on_device is not None and self.on_host is None:
            self.on_host = torch.empty_like(self.on_device, device="cpu", pin_memory=True)
            self._copy(self.on_host, self.on_device, stream)

    def release(self) -> None:
        if self.on_device is not None and self.on_host is not None:
            self.wait()
            self.was_changed |= self.on_device._version != self.version
            self.on_device = None

    def start_reload(self, stream: torch.cuda.Stream) -> None:
        if self.on_device is None:
            self.on_device = torch.empty_like(self.on_host, device=self.device)
            self._copy(self.on_device, self.on_host, stream)
            self.version = self.on_device._version

    def _copy(self, target: torch.Tensor, source: torch.Tensor, stream: torch.cuda.Stream) -> None:
        stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(stream):
            target.copy_(source, non_blocking=True)
        self.copied = stream.record_event()

    def wait(self) -> None:
        if self.copied is not None:
            torch.cuda.current_stream(self.device).wait_event(self.copied)
            self.copied = None

    def __del__(self) -> None:
        # A graph that is dropped with a copy under way must not hand that memory to the next kernel.
        self.wait()


class ManualOffloadSynchronizer:
    """Moves each layer's activations of the latest forward pass. What was not reloaded is fetched when used."""

    def __init__(self, stream: torch.cuda.Stream | None) -> None:
        self._stream = stream
        self.layers: dict[int, _Group] = {}
        # A graph's replays write to the host's buffers for as long as it lives.
        self._read_by_graphs: list[torch.Tensor | None] = []

    def stream_on(self, device: torch.device) -> torch.cuda.Stream:
        if self._stream is None:
            self._stream = torch.cuda.Stream(device)
        return self._stream

    def start_offload_layer(self, layer_id: int) -> None:
        for saved in self._group(layer_id):
            saved.start_offload(self.stream_on(saved.device))
            if torch.cuda.is_current_stream_capturing():
                self._read_by_graphs.append(saved.on_host)

    def release_activation_forward_gpu_memory(self, layer_id: int) -> None:
        for saved in self._group(layer_id):
            saved.release()

    def start_reload_layer(self, layer_id: int) -> None:
        self.reload(self._group(layer_id))

    def reload(self, group: _Group) -> None:
        for saved in reversed(list(group)):
            saved.start_reload(self.stream_on(saved.device))

    def _group(self, layer_id: int) -> _Group:
        if layer_id not in self.layers:
            raise OperandError(f"layer {layer_id} has not run inside the offloading context")
        return self.layers[layer_id]


class _Group:
    """The tensors that one call of a layer saved, each once. Only autograd keeps them alive."""

    def __init__(self) -> None:
        self._saved: weakref.WeakValueDictionary[Any, _Saved] = weakref.WeakValueDictionary()

    def add(self, tensor: torch.Tensor) -> _Saved:
        key = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor._version
        return self._saved.setdefault(key, _Saved(tensor))

    def __iter__(self) -> Iterator[_Saved]:
        return iter(list(self._saved.values()))


class _OffloadContext(contextlib.ContextDecorator):
    """Each entry is the model's next layer. `offloaded` is None where the caller moves the activations."""

    def __init__(self, mover: ManualOffloadSynchronizer, model_layers: int, offloaded: int | None) -> None:
        self._mover, self._model_layers, self._offloaded = mover, model_layers, offloaded
        self._layer, self.inside_context = -1, False
        self._hooks = contextlib.ExitStack()

    def __enter__(self) -> _OffloadContext:
        if self.inside_context:
            raise OperandError("the offloading context is entered once for each layer, and cannot be nested")
        self._layer, self.inside_context = (self._layer + 1) % self._model_layers, True
        self._mover.layers[self._layer] = _Group()
        if self._offloaded is None or self._layer < self._offloaded:
            self._hooks.enter_context(torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack))
        return self

    def __exit__(self, kind: Any, *error: Any) -> None:
        self._hooks.close()
        self.inside_context = False
        if kind is not None:
            self._layer = -1
        elif self._offloaded is not None:
            self._mover.start_offload_layer(self._layer)
            if self._layer > 0:
                self._mover.release_activation_forward_gpu_memory(self._layer - 1)

    def _pack(self, tensor: torch.Tensor) -> _Saved:
        return self._mover.layers[self._layer].add(tensor) if _is_activation(tensor) else _Saved(tensor)

    def _unpack(self, saved: _Saved) -> torch.Tensor:
        if saved.on_device is None:
            saved.start_reload(self._mover.stream_on(saved.device))
        saved.wait()
        assert saved.on_device is not None
        # Autograd leaves this check to whoever hooks its saved tensors.
        if saved.was_changed or saved.on_device._version != saved.version:
            raise OperandError("a tensor that the backward pass needs was changed in place after it was saved")
        return saved.on_device

    def synchronize(self, tensor: torch.Tensor) -> torch.Tensor:
        """Takes a layer's output. When its gradient arrives, the activations of the layer before start to return."""
        if self._offloaded is not None and self._layer > 0 and tensor.grad_fn is not None:
            mover, earlier = self._mover, self._mover.layers[self._layer - 1]
            tensor.grad_fn.register_prehook(lambda gradients: mover.reload(earlier))
        return tensor


def get_cpu_offload_context(
    enabled: bool = False,
    num_layers: int | None = 1,
    model_layers: int = 1,
    offload_activations: bool = True,
    offload_weights: bool = False,
    double_buffering: bool = False,
    manual_synchronization: bool = False,
    retain_pinned_cpu_buffers: bool = False,
    offload_stream: torch.cuda.Stream | None = None,
) -> tuple[Any, ...]:
    """A context to run each of `model_layers` in, and a function to pass each one's output through.

    The first `num_layers` are offloaded. With `manual_synchronization`, a third result moves them when it is told to.
    Reloads always run a layer ahead, and PyTorch keeps pinned memory for reuse, so `double_buffering` and
    `retain_pinned_cpu_buffers` change nothing.
    """
    if enabled and offload_weights:
        warnings.warn("weights are never offloaded, as in TransformerEngine 2", DespinaWarning, stacklevel=2)
    if not (enabled and offload_activations):
        return (contextlib.nullcontext(), lambda tensor: tensor, None)[: 3 if manual_synchronization else 2]
    check_count("model_layers", model_layers)
    mover = ManualOffloadSynchronizer(offload_stream)
    if manual_synchronization:
        context = _OffloadContext(mover, model_layers, None)
        return context, context.synchronize, mover
    if num_layers is None or not 0 <= num_layers < model_layers:
        raise OperandError(
            f"`num_layers` is {num_layers}, and must be less than the {model_layers} `model_layers`: "
            "the last layer's activations are needed at once"
        )
    context = _OffloadContext(mover, model_layers, num_layers)
    return context, context.synchronize
