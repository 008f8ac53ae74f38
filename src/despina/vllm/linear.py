"""vLLM's linear layers on `ops.linear`."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    RowParallelLinear,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.parameter import ModelWeightParameter

from despina import ops
from despina.core.integers import cdiv
from despina.models.checkpoints.reader import Stored
from despina.models.weights import ARRAYS, Weight, column_step, columns_of, format_of, joined, rows_of
from despina.ops.custom_op import custom_op
from despina.ops.device import device_info
from despina.ops.quantization.tensor import flatten_operand, unflatten_operand
from despina.vllm.checkpoint import FP8_WEIGHTS
from despina.vllm.loading import Inbox, Loading

# Fewer tokens are bound by reading the weight, so rounding them to FP8 would only add a kernel.
_MIN_TOKENS_IN_FP8 = 33
# Models such as GPT-NeoX reorder a tensor's outputs as they load it, and ask its parameter which axis those are.
_OUTPUT_AXES = {
    **dict.fromkeys(("weight", "weight_packed", "weight_scale", "weight_scale_inv", "weight_zero_point"), 0),
    **dict.fromkeys(("qweight", "qzeros", "scales"), 1),
}


@custom_op(
    "vllm_linear",
    schema="(Tensor x, Tensor?[] parts, str descriptor, SymInt outputs, bool in_fp8, Tensor? bias) -> Tensor",
)
def _linear(
    x: Tensor, parts: Sequence[Tensor | None], descriptor: str, outputs: int, in_fp8: bool, bias: Tensor | None
) -> Tensor:
    """vLLM traces a model once and drops the guards, so no choice that depends on the tokens may be traced."""
    rounds = in_fp8 and math.prod(x.shape[:-1]) >= _MIN_TOKENS_IN_FP8
    return ops.linear(x, unflatten_operand(parts, descriptor), bias, activation_format="fp8" if rounds else None)


@_linear.register_fake
def _(x: Tensor, parts: Sequence[Tensor | None], descriptor: str, outputs: int, *others: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], outputs)


class Product(nn.Module):
    """A matrix of one rank. Its input is `x`, padded with so many zeros on each side, and then its `columns`."""

    def __init__(self, weight: Weight, columns: Tensor | None = None, padding: tuple[int, int] = (0, 0)) -> None:
        super().__init__()
        self.outputs, self.format, self.padding = weight.shape[0], format_of(weight), padding
        parts, self.descriptor = flatten_operand(weight if isinstance(weight, Tensor) else weight.in_layout("auto"))
        for name, part in zip(ARRAYS, parts):
            # A part may be a view of all the ranks' weight, or of its file.
            self.register_buffer(name, None if part is None else part.clone())
        self.register_buffer("columns", columns)
        self.in_fp8 = False

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if any(self.padding):
            x = nn.functional.pad(x, self.padding)
        if self.columns is not None:
            x = x.index_select(-1, self.columns)
        return _linear(x, [getattr(self, name) for name in ARRAYS], self.descriptor, self.outputs, self.in_fp8, bias)

    def extra_repr(self) -> str:
        return f"{self.outputs} outputs, {self.format}"


@register_weight_loader_v2_supported_method
class DespinaLinearMethod(LinearMethodBase):
    """Gives a layer `products`: one, unless the projections that vLLM fuses differ in format or in order."""

    def __init__(self, loading: Loading) -> None:
        self.loading = loading
        self.gathers_input = False

    def create_weights(
        self,
        layer: nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        self.shape = sum(output_partition_sizes), input_size_per_partition
        self.whole_shape = output_size, input_size
        for field in self.loading.checkpoint.fields:
            receive = functools.partial(self._receive, field)
            inbox = self.loading.add_inbox(layer, field, params_dtype, receive, attributes["weight_loader"])
            if field in _OUTPUT_AXES:
                inbox.output_dim = _OUTPUT_AXES[field]

    def _receive(self, field: str, param: Inbox, loaded_weight: Tensor, loaded_shard_id: Hashable = None) -> None:
        self.loading.keep(loaded_shard_id, field, loaded_weight)

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        loading = self.loading
        loading.check_first_time()
        if loading.is_dummy:
            products = [Product(loading.quantized([loading.random(*self.shape)])[0])]
        elif isinstance(layer, RowParallelLinear):
            products = [self._share_of_columns(self._pieces()[None], layer.tp_rank)]
        elif isinstance(layer, ParallelLMHead):
            products = [self._share_of_vocabulary(self._pieces()[None], layer)]
        else:
            products = _fused(self._share_of_rows(self._pieces(), layer.weight))
        gpu = device_info(loading.device)
        if loading.checkpoint.fp8_activations and gpu is not None and gpu.target.has("fp8"):
            for product in products:
                product.in_fp8 = product.format in FP8_WEIGHTS
        loading.finish(layer)
        layer.products = nn.ModuleList(products)

    def _pieces(self) -> dict[Hashable, Stored]:
        """Every rank decodes and quantises whole matrices, so that no value depends on how many ranks there are."""
        loading, (outputs, inputs) = self.loading, self.whole_shape
        names = {key: loading.prefix + ("" if key is None else f"[{key}]") for key in loading.pieces or [None]}
        pieces = [loading.decoded(key, name) for key, name in names.items()]
        shapes = [list(piece.weight.shape) for piece in pieces]
        if any(shape[1:] != [inputs] for shape in shapes) or sum(shape[0] for shape in shapes) > outputs:
            raise loading.error(f"has weights of {' and '.join(map(str, shapes))}, and must be {[outputs, inputs]}")
        weights = loading.quantized([piece.weight for piece in pieces])
        return {key: Stored(weight, piece.columns) for key, weight, piece in zip(names, weights, pieces)}

    def _share_of_rows(self, pieces: dict[Hashable, Stored], inbox: Inbox) -> list[Stored]:
        """vLLM's own loader says which rows this rank has: it is given their numbers in place of their values."""
        numbers = torch.full((self.shape[0], 1), -1, device="cpu")
        probe = ModelWeightParameter(data=numbers, input_dim=1, output_dim=0, weight_loader=inbox.place)
        probe.tp_rank, probe.tp_size = inbox.tp_rank, inbox.tp_size
        stored, stride = list(pieces.values()), self.whole_shape[0]
        for index, (key, piece) in enumerate(pieces.items()):
            rows = index * stride + torch.arange(piece.weight.shape[0], device="cpu")[:, None]
            inbox.place(probe, rows, *([] if key is None else [key]))
        if (numbers < 0).any():
            raise self.loading.error(f"lacks some of the projections that it fuses; it has only {list(pieces)}")
        indices, counts = (numbers[:, 0] // stride).unique_consecutive(return_counts=True)
        runs = zip(indices.tolist(), (numbers[:, 0] % stride).split(counts.tolist()))
        return [Stored(rows_of(stored[index].weight, rows), stored[index].columns) for index, rows in runs]

    def _share_of_vocabulary(self, piece: Stored, head: ParallelLMHead) -> Product:
        if (tokens := piece.weight.shape[0]) != head.org_vocab_size:
            raise self.loading.error(f"has rows for {tokens} tokens, and the model has {head.org_vocab_size}")
        # vLLM pads the vocabulary and drops the padding's logits, so any row serves for those.
        rows = head.shard_indices.padded_org_vocab_start_index + torch.arange(self.shape[0], device="cpu")
        return Product(rows_of(piece.weight, rows.clamp(max=tokens - 1)), piece.columns)

    def _share_of_columns(self, piece: Stored, rank: int) -> Product:
        weight, columns = piece
        if weight.shape != self.whole_shape:
            raise self.loading.error(f"has a weight of {list(weight.shape)}, and must be {list(self.whole_shape)}")
        (_, inputs), (_, share), step = self.whole_shape, self.shape, column_step(weight)
        start, stop = rank * share, (rank + 1) * share
        if columns is not None:
            # In activation order each group has inputs of every rank. So the ranks share whole groups out.
            self.gathers_input = share < inputs
            start, stop = (min(cdiv(edge, step) * step, inputs) for edge in (start, stop))
            return Product(columns_of(weight, start, stop), columns[start:stop].clone())
        # A block that two ranks share is kept by both, and meets zeros in place of the other's inputs.
        first, last = start // step * step, min(cdiv(stop, step) * step, inputs)
        return Product(columns_of(weight, first, last), padding=(start - first, last - stop))

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.gathers_input:
            x = tensor_model_parallel_all_gather(x.contiguous())
        if len(layer.products) == 1:
            return layer.products[0](x, bias)
        out = torch.cat([product(x, None) for product in layer.products], -1)
        return out if bias is None else out + bias


def _fused(pieces: list[Stored]) -> list[Product]:
    orders = {None if piece.columns is None else tuple(piece.columns.tolist()) for piece in pieces}
    if len(pieces) > 1 and len(orders) == 1 and (whole := joined([piece.weight for piece in pieces])) is not None:
        return [Product(whole, pieces[0].columns)]
    return [Product(*piece) for piece in pieces]
