"""Several projections of one input as one matmul, and the blocks that are built on that."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from despina import ops
from despina.models import inspection, layers, obstacles, recognition
from despina.models.weights import joined

# Models whose blocks are known to be Llama's, but for windows, sinks, norms of q and k, experts and constant factors.
FUSED_FAMILIES = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "granite", "granitemoe", "gpt_oss")
ATTENTION_PARTS = ("q_proj", "k_proj", "v_proj")
MLP_PARTS = ("gate_proj", "up_proj")


def parts_of(block: nn.Module) -> tuple[str, ...]:
    """The projections that fusing a block of one of those families would join, if any."""
    found = (names for names in (ATTENTION_PARTS, MLP_PARTS) if all(name in block._modules for name in names))
    return () if isinstance(block, FusedBlock) else next(found, ())


def why_not(block: nn.Module, pinned: Collection[int]) -> str | None:
    """Why a block that has such projections cannot be fused. `pinned` is from `obstacles.pinned_parameters`."""
    if not inspection.is_stock(type(block)):
        return "its code is not transformers' own"
    if reason := obstacles.why_irreplaceable(block):
        return reason
    is_mlp = parts_of(block) == MLP_PARTS
    known = {"down_proj", "act_fn"} if is_mlp else {"o_proj", "q_norm", "k_norm", "sinks"}
    if extra := sorted({*block._modules, *block._parameters} - {*parts_of(block), *known}):
        return f"it also holds `{extra[0]}`"
    for name in parts_of(block):
        part = getattr(block, name)
        if type(part) is not layers.Linear and not (type(part) is nn.Linear and recognition.is_linear(part)):
            return f"its {name} is no plain linear layer"
        if reason := obstacles.why_irreplaceable(part):
            return f"its {name} is left, since {reason}"
        if any(id(parameter) in pinned for parameter in part.parameters()):
            return f"a parameter of its {name} is tied to another, or has a hook"
    if is_mlp and isinstance(block.act_fn, nn.Module):
        if reason := obstacles.why_irreplaceable(block.act_fn):
            return f"its activation is left, since {reason}"
        if block.act_fn._parameters or block.act_fn._modules:
            return "its activation holds parameters or modules"
    if is_mlp and not recognition.gated_activation_of(block.act_fn):
        return "there is no operator for the activation"
    return None


class SideBySide(nn.ModuleList):
    """Projections of one input that cannot share a weight, because they differ in format, column order or training."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([projection(x) for projection in self], -1)


def fused(projections: Sequence[nn.Module], interleaved: bool = False) -> layers.Projection | SideBySide:
    """One module that gives the outputs of all. Each projection has a `weight`, a `bias` and perhaps `columns`."""
    weights, orders = [each.weight for each in projections], [getattr(each, "columns", None) for each in projections]
    biases = [each.bias for each in projections if each.bias is not None]
    same_order = len({None if order is None else tuple(order.tolist()) for order in orders}) == 1
    same_training = all(len({layers.is_trained(each) for each in kind}) <= 1 for kind in (weights, biases))
    if same_order and same_training and len(biases) in (0, len(projections)):
        weight, bias = joined(weights, interleaved), joined(biases, interleaved) if biases else None
        if weight is not None and (bias is not None or not biases):
            return layers.Projection(layers.succeed(weights, weight), layers.succeed(biases, bias), orders[0])
    return SideBySide(layers.Projection(each.weight, each.bias, order) for each, order in zip(projections, orders))


@dataclasses.dataclass(frozen=True)
class _Absent:
    """Describes rows of a fused parameter. A view would not do, since an assignment to its `data` would be lost."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"this projection has been fused with others, so its parameters have no `{name}`; "
            "read, change or merge into them before despina.models.optimize"
        )


class Part(nn.Linear):
    """One of a block's fused projections under its old name, for the hooks and adapters that are added later."""

    def __init__(self, source: list[nn.Module], columns: slice, original: nn.Module) -> None:
        nn.Module.__init__(self)
        self._source, self._columns, self._has_bias = source, columns, original.bias is not None
        self.out_features, self.in_features = original.weight.shape

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._source[0](x)[..., self._columns].contiguous()

    def _described(self, *shape: int) -> _Absent:
        weight = next(each.weight for each in self._source[0].modules() if isinstance(each, layers.Projection))
        return _Absent(torch.Size(shape), weight.dtype, weight.device)

    @property
    def weight(self) -> _Absent:
        return self._described(self.out_features, self.in_features)

    @property
    def bias(self) -> _Absent | None:
        return self._described(self.out_features) if self._has_bias else None


class FusedBlock(nn.Module):
    """Holds some projections as one under `name`. It calls them one by one only once a `Part` is hooked or wrapped."""

    def __init__(self, name: str, projections: Mapping[str, nn.Module], interleaved: bool = False) -> None:
        super().__init__()
        self._whole, self._parts = name, tuple(projections)
        setattr(self, name, whole := fused(list(projections.values()), interleaved))
        # The parts reach it through a list, so that it is not their submodule and the block is in no reference cycle.
        self._source = [whole]
        if interleaved and not isinstance(whole, SideBySide):
            columns = [slice(first, None, len(projections)) for first in range(len(projections))]
        else:
            edges = itertools.accumulate((each.weight.shape[0] for each in projections.values()), initial=0)
            columns = [slice(start, end) for start, end in itertools.pairwise(edges)]
        for (own, projection), own_columns in zip(projections.items(), columns):
            setattr(self, own, Part(self._source, own_columns, projection))

    def parts_are_idle(self) -> bool:
        return all([_is_untouched(getattr(self, name), Part) for name in self._parts])

    def by_parts(self, x: torch.Tensor) -> torch.Tensor:
        self._source[0] = getattr(self, self._whole)
        return torch.cat([getattr(self, name)(x) for name in self._parts], -1)


def _is_untouched(module: nn.Module, kind: type) -> bool:
    hooked = module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    return type(module) is kind and not hooked and "forward" not in module.__dict__


class GatedMLP(FusedBlock):
    """Two matmuls, the first of which applies the activation and the second of which can add the residual."""

    def __init__(self, gate: nn.Module, up: nn.Module, down: nn.Module, activation: ops.Activation) -> None:
        super().__init__("gate_up_proj", {"gate_proj": gate, "up_proj": up}, interleaved=True)
        self.activation = activation._replace(interleaved=not isinstance(self.gate_up_proj, SideBySide))
        self.down_proj = down

    def forward(self, x: torch.Tensor, **fused: Any) -> torch.Tensor:
        if not self.parts_are_idle():
            hidden = ops.activate(self.by_parts(x), self.activation._replace(interleaved=False))
        elif type(self.gate_up_proj) is layers.Projection:
            hidden = self.gate_up_proj(x, activation=self.activation)
        else:
            hidden = ops.activate(self.gate_up_proj(x), self.activation)
        return self.down_proj(hidden, **fused)
