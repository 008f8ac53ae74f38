"""How a checkpoint's tensors reach a layer.

Each of vLLM's models knows which layer a tensor belongs to, and hands it to the parameter with the tensor's name. So a
layer starts with empty parameters that only keep what they are handed, which is a view of a mapped file. Once all has
come, the layer decodes whole weights as `despina.models` does, and keeps its own rank's share of them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from vllm.model_executor.parameter import BasevLLMParameter

from despina.models.checkpoints.reader import Stored
from despina.models.errors import CheckpointError
from despina.models.weights import Scheme, Weight
from despina.ops.checks import FLOATS
from despina.vllm.checkpoint import Checkpoint

# The size of vLLM's own dummy weights.
_DUMMY_RANGE = 1e-3


class Inbox(BasevLLMParameter):
    """An empty parameter that calls `receive` with whatever vLLM loads into it.

    `place` is the function that would have copied a rank's share into an ordinary parameter.
    """

    def __init__(self, data: torch.Tensor, receive: Callable[..., Any], place: Callable[..., Any]) -> None:
        super().__init__(data, place)
        self.receive, self.place = receive, place

    @property
    def weight_loader(self) -> Callable[..., Any]:
        return self.receive

    @weight_loader.setter
    def weight_loader(self, place: Callable[..., Any]) -> None:
        """Mamba's layers share their rows out in a way of their own."""
        self.place = place

    def copy_(self, tensor: torch.Tensor) -> Inbox:
        """gpt-oss loads 16-bit experts so, after transposing them. Packed codes would not survive that."""
        if tensor.dtype not in FLOATS:
            raise CheckpointError(f"vLLM loads {tensor.dtype} codes of this model as if they were 16-bit weights")
        self.receive(self, tensor)
        return self


class Loading:
    """One layer's tensors, by the piece of the layer that they make, such as "k" of a fused projection, and field."""

    def __init__(self, checkpoint: Checkpoint, prefix: str, format: str | None, is_dummy: bool) -> None:
        self.checkpoint, self.prefix, self.format, self.is_dummy = checkpoint, prefix, format, is_dummy
        self.pieces: dict[Hashable, dict[str, torch.Tensor]] = defaultdict(dict)
        self._inboxes: list[str] = []
        self._is_done = False

    def add_inbox(
        self, layer: torch.nn.Module, name: str, dtype: torch.dtype, receive: Callable[..., Any], place: Any
    ) -> Inbox:
        inbox = Inbox(torch.empty(0, dtype=dtype), receive=receive, place=place)
        layer.register_parameter(name, inbox)
        self._inboxes.append(name)
        self.dtype, self.device = dtype, inbox.device
        return inbox

    def keep(self, piece: Hashable, field: str, tensor: torch.Tensor) -> None:
        self.check_first_time()
        # Some loaders read into the GPU, which has no room for every rank's share.
        self.pieces[piece][field] = tensor.cpu()

    def check_first_time(self, *_: Any, **__: Any) -> None:
        if self._is_done:
            raise self.error("is loaded already, and the plugin cannot replace its weights; start vLLM again")

    def decoded(self, piece: Hashable, name: str) -> Stored:
        if piece not in self.pieces:
            raise CheckpointError(f"vLLM found no weight for {name} in {self.checkpoint.folder}")
        return self.checkpoint.decode(name, self.pieces[piece], self.dtype, self.device)

    def random(self, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device).uniform_(-_DUMMY_RANGE, _DUMMY_RANGE)

    def quantized(self, siblings: Sequence[Weight]) -> list[Weight]:
        """The projections of one input, with those in 16 bits quantised if that was asked for."""
        dense = [weight for weight in siblings if isinstance(weight, torch.Tensor)]
        if not dense or self.format is None:
            return list(siblings)
        quantized = iter(Scheme.fitting(self.format, [dense[0].shape[-1]]).quantize_siblings(dense))
        return [next(quantized) if isinstance(weight, torch.Tensor) else weight for weight in siblings]

    def finish(self, layer: torch.nn.Module) -> None:
        """Models ask a `weight` for its dtype and device, so that stays, empty."""
        self._is_done = True
        self.pieces.clear()
        for name in self._inboxes:
            delattr(layer, name)
            if name.endswith("weight") and not name.endswith("qweight"):
                empty = torch.nn.Parameter(torch.empty(0, dtype=self.dtype, device=self.device), requires_grad=False)
                empty.weight_loader = self.check_first_time
                layer.register_parameter(name, empty)

    def error(self, complaint: str) -> CheckpointError:
        return CheckpointError(f"{self.prefix} of {self.checkpoint.folder} {complaint}")
