"""What vLLM and transformers need of a compressed-tensors checkpoint, beyond the format's own rules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from despina.models.checkpoints import encoding
from despina.models.checkpoints.matching import Match
from despina.models.slots import Slot

_FP8_BLOCK_ROWS = 128
# vLLM makes one layer of each of these, which must then have one scheme.
_MERGED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("q_a_proj", "kv_a_proj_with_mqa"))
# These hold several projections already, and vLLM still tells them apart.
_WHOLE_QKV = ("qkv_proj", "query_key_value", "Wqkv")
_WHOLE_GATE_UP = ("gate_up_proj", "input_linear")
# transformers expands experts as it loads them. It drops NVFP4's tensor scale, and knows FP8 scales only by the row.
_EXPERT_FORMATS = ("fp8", "mxfp4", "int4")
_FP8_FORMATS = ("fp8", "fp8_block", "mxfp8")


def merged_with(slot: Slot, slots: dict[str, Slot]) -> list[Slot]:
    """The slots that must be quantised with this one or not at all, in the order of their rows."""
    if slot.attribute != "weight":
        return [each for each in slots.values() if each.module is slot.module]
    parent, _, own = slot.module_name.rpartition(".")
    names = [f"{parent}.{each}.weight" for each in next((names for names in _MERGED if own in names), ())]
    return [slots[name] for name in names if name in slots] or [slot]


def splits_a_block(merged: Sequence[Slot], config: Any) -> bool:
    """Whether one projection would end inside a block of FP8 rows that the next must share, which vLLM refuses."""
    first, rows = merged[0], [slot.get().shape[-2] for slot in merged]
    own = first.module_name.rpartition(".")[2]
    if first.attribute != "weight":
        edges = [merged[-1].get().shape[-1]]
    elif own in _WHOLE_GATE_UP:
        edges = [rows[0] // 2]
    elif own in _WHOLE_QKV:
        heads = config.num_attention_heads
        queries = heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)
        edges = [queries, (rows[0] - queries) // 2]
    else:
        edges = rows[:-1]
    return any(edge % _FP8_BLOCK_ROWS for edge in edges)


def transformers_reads(match: Match, groups: Sequence[Sequence[Slot]], format: str) -> bool:
    """Whether it builds the right model from a checkpoint in which these are quantised."""
    experts = [slot for group in groups for slot in group if slot.attribute != "weight"]
    reads_experts = all(_reads_experts(match, slot, format) for slot in experts)
    return reads_experts and not _rebuilds_experts(match) and not _unreadable_class(groups, format)


def _unreadable_class(groups: Sequence[Sequence[Slot]], format: str) -> str | None:
    """compressed-tensors does not know GPT-2's layers, and Falcon looks for a `weight` that a packed layer lacks."""
    unreadable = {"Conv1D"} if format in _FP8_FORMATS else {"Conv1D", "FalconLinear"}
    return min({type(slot.module).__name__ for group in groups for slot in group} & unreadable, default=None)


def _reads_experts(match: Match, slot: Slot, format: str) -> bool:
    """Whether it builds this slot's stacked experts rightly from quantised matrices."""
    names = encoding.expert_names(match, slot).values()
    return format in _EXPERT_FORMATS and not slot.module.has_bias and all(match.merges(n, slot.name) for n in names)


def _rebuilds_experts(match: Match) -> bool:
    """Given such a checkpoint, it gives Llama 4 another class of experts, whose tensors have other names."""
    kinds = {type(module).__name__ for module in match.model.modules()}
    rebuilt = [patch for kind, patch in MODULES_TO_PATCH_FOR_QUANTIZATION.items() if kind in kinds]
    return any("compressed-tensors" in patch["quantization_methods"] for patch in rebuilt)


def transformers_merges_dense_experts(format: str) -> bool:
    """In a checkpoint of a packed format it looks for packed experts only, and would make up any others."""
    return format in _FP8_FORMATS


def refusal_for_transformers(groups: Sequence[Sequence[Slot]], format: str) -> dict[str, Any]:
    """Settings that transformers fails on with this message, and that vLLM and compressed-tensors pass over.

    transformers alone takes a `quantization_config` inside the `quantization_config` for the real one.
    """
    kind = f"{name} layers" if (name := _unreadable_class(groups, format)) else "experts"
    message = f"transformers would load these {kind} wrongly; open this checkpoint with despina.models.load"
    return {"quantization_config": {"config_groups": {message: None}}}
