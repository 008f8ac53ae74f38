"""Helpers for training on several ranks: named random streams, and the preparation for FSDP1."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

import torch

from despina.nn.arguments import Unsupported
from despina.nn.layer import Layer
from despina.ops import OperandError


def default_generator() -> torch.Generator:
    """That of the current GPU, or with none the CPU's."""
    if not torch.cuda.is_available():
        return torch.default_generator
    index = torch.cuda.current_device()
    return torch.cuda.default_generators[index]


class CudaRNGStatesTracker:
    """Random streams by name, such as one that differs between tensor-parallel ranks.

    A state is replaced and never changed, so what `get_states` returned can rewind the streams later.
    """

    def __init__(self) -> None:
        self.states_: dict[str, torch.Tensor] = {}
        self.seeds_: set[int] = set()

    def reset(self) -> None:
        self.states_, self.seeds_ = {}, set()

    def get_states(self) -> dict[str, torch.Tensor]:
        return dict(self.states_)

    def set_states(self, states: Mapping[str, torch.Tensor | torch.Generator]) -> None:
        self.states_ = {
            name: state.get_state() if isinstance(state, torch.Generator) else state for name, state in states.items()
        }

    def add(self, name: str, seed: int) -> None:
        if name in self.states_ or seed in self.seeds_:
            raise OperandError(f"the tracker already has a stream named {name!r} or seeded with {seed}")
        self.seeds_.add(seed)
        self.states_[name] = torch.Generator(default_generator().device).manual_seed(seed).get_state()

    @contextlib.contextmanager
    def fork(self, name: str = "model-parallel-rng") -> Iterator[None]:
        """Draws inside come from that stream, and leave the default one where it was."""
        if name not in self.states_:
            raise OperandError(f"the tracker has no stream named {name!r}; call `add({name!r}, seed)` first")
        generator = default_generator()
        outer = generator.get_state()
        generator.set_state(self.states_[name])
        try:
            yield
        finally:
            self.states_[name] = generator.get_state()
            generator.set_state(outer)


def prepare_te_modules_for_fsdp(fsdp_root: torch.nn.Module) -> None:
    """Has the layers under `FullyShardedDataParallel` keep no quantised copy of a weight between calls."""
    from torch.distributed.fsdp import FullyShardedDataParallel

    if not isinstance(fsdp_root, FullyShardedDataParallel):
        raise OperandError(f"`fsdp_root` is a {type(fsdp_root).__name__}, and must be a FullyShardedDataParallel")
    for layer in fsdp_root.modules():
        if isinstance(layer, Layer):
            if layer.primary_weights_in_fp8:
                raise Unsupported(
                    "FSDP1 cannot shard quantised weights; build the model outside `quantized_model_init`"
                )
            layer._is_fsdp_managed_module = True
