"""Several projections of one input as one matmul, and the blocks that are built on that."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from despina import ops
from despina.models import inspection, layers, lora, obstacles, recognition
from despina.models.weights import Weight, joined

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
            return f"a parameter of its {name} is tied to another, or has a hook, or an adapter trains its bias"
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
            "read or change them before despina.models.optimize"
        )


class _Source:
    """How parts reach their block's fused projection, which is then not their submodule, and in no reference cycle.

    While the block calls its parts one by one, `latest` holds their input and the fused projection's output for it.
    """

    def __init__(self, whole: nn.Module) -> None:
        self.whole = whole
        self.latest: tuple[torch.Tensor, torch.Tensor] | None = None

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        latest = self.latest
        return latest[1] if latest is not None and latest[0] is x else self.whole(x)


class Part(nn.Linear):
    """One of a block's fused projections under its old name, for the hooks and adapters that are added later."""

    def __init__(self, source: _Source, index: int, columns: slice, original: nn.Module) -> None:
        nn.Module.__init__(self)
        self._source, self._index, self._columns = source, index, columns
        self._has_bias = original.bias is not None
        self.out_features, self.in_features = original.weight.shape

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._source(x)[..., self._columns].contiguous()

    def place(self) -> tuple[layers.Projection, slice]:
        """The layer that holds this projection's parameters, and their rows in it."""
        whole = self._source.whole
        return (whole[self._index], slice(None)) if isinstance(whole, SideBySide) else (whole, self._columns)

    def note_change(self) -> None:
        """PEFT may unmerge an adapter in the middle of a block's call."""
        self._source.latest = None

    def own_rows(self) -> dict[str, Weight]:
        """A copy of the weight, and of the bias if there is one."""
        holder, rows = self.place()
        chosen = {name: each[rows] for name in ("weight", "bias") if (each := getattr(holder, name)) is not None}
        return {name: each.clone() if isinstance(each, torch.Tensor) else each for name, each in chosen.items()}

    def _described(self, *shape: int) -> _Absent:
        weight = next(each.weight for each in self._source.whole.modules() if isinstance(each, layers.Projection))
        return _Absent(torch.Size(shape), weight.dtype, weight.device)

    @property
    def weight(self) -> _Absent:
        return self._described(self.out_features, self.in_features)

    @property
    def bias(self) -> _Absent | None:
        return self._described(self.out_features) if self._has_bias else None

    def __setattr__(self, name: str, value: Any) -> None:
        # As PEFT takes an adapter away, it assigns the base layer its own parameters.
        if name not in ("weight", "bias") or isinstance(value, torch.Tensor) or value != getattr(self, name):
            super().__setattr__(name, value)


class FusedBlock(nn.Module):
    """Holds some projections as one under `name`, and a `Part` under the old name of each."""

    def __init__(self, name: str, projections: Mapping[str, nn.Module], interleaved: bool = False) -> None:
        super().__init__()
        self._whole, self._parts = name, tuple(projections)
        setattr(self, name, whole := fused(list(projections.values()), interleaved))
        self._source = _Source(whole)
        self._interleaved = interleaved and not isinstance(whole, SideBySide)
        if self._interleaved:
            columns = [slice(first, None, len(projections)) for first in range(len(projections))]
        else:
            edges = itertools.accumulate((each.weight.shape[0] for each in projections.values()), initial=0)
            columns = [slice(start, end) for start, end in itertools.pairwise(edges)]
        for index, (own, projection) in enumerate(projections.items()):
            setattr(self, own, Part(self._source, index, columns[index], projection))

    @property
    def whole(self) -> nn.Module:
        return getattr(self, self._whole)

    def parts_are_idle(self) -> bool:
        return all([layers.is_untouched(getattr(self, name), Part) for name in self._parts])

    def by_parts(self, x: torch.Tensor) -> torch.Tensor:
        """The fused projection's output, after whatever hooks and adapters the parts have."""
        parts, whole = [getattr(self, name) for name in self._parts], self.whole
        adapted = [lora.taken_apart(part) for part in parts]
        if all([layers.is_untouched(each.base, Part) for each in adapted]):
            if not any([each.updates for each in adapted]):
                return whole(x)
            if layers.is_untouched(whole, layers.Projection):
                return whole(x, residual=lora.low_rank(x, adapted, self._interleaved))
        self._source.whole = whole
        # A hook may change the input in place, so that what the parts before it computed no longer holds.
        if not any([part._forward_pre_hooks or part._forward_hooks for part in parts]):
            self._source.latest = x, whole(x)
        try:
            outputs = [part(x) for part in parts]
        finally:
            self._source.latest = None
        return torch.stack(outputs, -1).flatten(-2) if self._interleaved else torch.cat(outputs, -1)


class GatedMLP(FusedBlock):
    """Two matmuls, the first of which applies the activation and the second of which can add the residual."""

    def __init__(self, gate: nn.Module, up: nn.Module, down: nn.Module, activation: ops.Activation) -> None:
        super().__init__("gate_up_proj", {"gate_proj": gate, "up_proj": up}, interleaved=True)
        self.activation = activation._replace(interleaved=self._interleaved)
        self.down_proj = down

    def forward(self, x: torch.Tensor, **fused: Any) -> torch.Tensor:
        # An activation's gradient needs its input, which a matmul that applied it would have to compute again.
        needs_gradient = x.requires_grad and torch.is_grad_enabled()
        if not self.parts_are_idle():
            hidden = ops.activate(self.by_parts(x), self.activation)
        elif type(self.gate_up_proj) is layers.Projection and not needs_gradient:
            hidden = self.gate_up_proj(x, activation=self.activation)
        else:
            hidden = ops.activate(self.gate_up_proj(x), self.activation)
        return lora.call(self.down_proj, hidden, **fused)
