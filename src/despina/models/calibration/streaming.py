"""Runs a checkpoint's model with only a few of its weights in memory."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from despina.models import layers, obstacles
from despina.models.checkpoints.matching import Match
from despina.ops import QuantizedTensor


def fast_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """A processor with no instructions for a 16-bit type multiplies it many times slower than FP32."""
    if device.type != "cpu":
        return dtype
    has_bf16 = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype if dtype == torch.bfloat16 and has_bf16 else torch.float32


class Streamed:
    """transformers' own model, in which a module reads its matrices as it is called and drops them as it returns.

    It takes over `match.model`. An absent matrix is a single NaN stretched to its shape, so the model still sees the
    right device and dtype, and a use that was not foreseen cannot pass for a right result.
    """

    def __init__(self, match: Match, device: torch.device) -> None:
        self.match, self.model, self.device = match, match.model, device
        self.stored_dtype = self.model.dtype
        self.dtype = fast_dtype(self.stored_dtype, device)
        self._room = 0
        self._resident: dict[str, torch.Tensor] = {}
        parameters = dict(self.model.named_parameters(remove_duplicate=False))
        stored = {id(parameters[name]): name for name in match.sources if name in parameters}
        # A tied parameter is stored under one of its names.
        self._names = {name: name if name in match.sources else stored[id(each)] for name, each in parameters.items()}
        used_elsewhere = obstacles.read_as_tensors(self.model)
        for name, module in self.model.named_modules():
            prefix = f"{name}." if name else ""
            for attribute in module._buffers:
                if prefix + attribute in match.sources:
                    setattr(module, attribute, match.read(prefix + attribute, device).weight)
            is_called = name not in used_elsewhere and type(module).forward is not nn.Module.forward
            matrices = []
            for attribute, parameter in list(module.named_parameters(recurse=False)):
                if is_called and parameter.ndim > 1:
                    matrices.append(attribute)
                    self._drop(module, [attribute])
                else:
                    layers.put(module, attribute, self.read(prefix + attribute))
            if matrices:
                module.register_forward_pre_hook(functools.partial(self._fetch, prefix, matrices))
                module.register_forward_hook(lambda module, *_, names=matrices: self._drop(module, names))
        self.model.to(device)

    def stored(self, name: str) -> torch.Tensor:
        """A parameter as the model holds it, in the checkpoint's dtype. One that is quantised there is expanded."""
        name = self._names[name]
        owner, _, attribute = name.rpartition(".")
        module = self.model.get_submodule(owner)
        holds_experts = getattr(module, "is_transposed", False) and attribute.endswith("_proj")
        transposed = holds_experts or (isinstance(module, Conv1D) and attribute == "weight")
        weight = self.match.read(name, self.device, transposed).weight
        return weight.dequantize() if isinstance(weight, QuantizedTensor) else weight

    def read(self, name: str) -> torch.Tensor:
        """The same in the dtype that the model runs in."""
        if (values := self._resident.get(name := self._names[name])) is not None:
            return values
        values = self.stored(name)
        values = values.to(self._running_dtype(values))
        if values.nbytes <= self._room:
            self._resident[name] = values
            self._room -= values.nbytes
        return values

    @contextlib.contextmanager
    def keeping(self, size: int) -> Iterator[None]:
        """For many passes in a row: the first `size` bytes that are read stay in memory."""
        self._room = size
        try:
            yield
        finally:
            self._room = 0
            self._resident.clear()

    def _running_dtype(self, tensor: torch.Tensor) -> torch.dtype:
        return self.dtype if tensor.dtype == self.stored_dtype else tensor.dtype

    def _fetch(self, prefix: str, attributes: list[str], module: nn.Module, _: Any) -> None:
        for attribute in attributes:
            module._parameters[attribute] = nn.Parameter(self.read(prefix + attribute), requires_grad=False)

    def _drop(self, module: nn.Module, attributes: list[str]) -> None:
        for attribute in attributes:
            held = getattr(module, attribute)
            dtype = self._running_dtype(held)
            absent = torch.full((), torch.nan if held.is_floating_point() else 0, dtype=dtype, device=self.device)
            module._parameters[attribute] = nn.Parameter(absent.expand(held.shape), requires_grad=False)
