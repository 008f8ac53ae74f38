"""Writes a quantised checkpoint in the compressed-tensors format, with weight-only schemes."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import nn

from despina.models import slots
from despina.models.checkpoints import engines, staging
from despina.models.checkpoints.files import COMPANIONS, INDEX, WEIGHTS
from despina.models.checkpoints.matching import ROLES, Match
from despina.models.errors import CheckpointError, ModelError
from despina.models.weights import Scheme, check_format
from despina.ops import QuantizedTensor

# The release of compressed-tensors whose layouts these are.
VERSION = "0.21.0"
_SHARD_BYTES = 4 << 30
# For each format, its name there and the description of its weights.
_DESCRIPTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "fp8": ("float-quantized", {"num_bits": 8, "strategy": "channel"}),
    "fp8_block": ("float-quantized", {"num_bits": 8, "strategy": "block", "block_structure": [128, 128]}),
    "mxfp8": ("mxfp8-quantized", {"num_bits": 8, "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}),
    "mxfp4": (
        "mxfp4-pack-quantized",
        {"num_bits": 4, "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"},
    ),
    "nvfp4": (
        "nvfp4-pack-quantized",
        {"num_bits": 4, "strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"},
    ),
    "int4": ("pack-quantized", {"num_bits": 4, "strategy": "group", "type": "int"}),
}

_SHORT_ROLES = {role: short for short, role in ROLES.items()}

Tensors = dict[str, torch.Tensor]


class Written(NamedTuple):
    """`left` names the layers that were to be quantised, and that the format cannot describe or vLLM would refuse.

    Without `opens_in_transformers`, transformers would misread the experts, and is made to refuse the checkpoint.
    """

    bytes_before: int
    bytes_after: int
    left: list[str]
    opens_in_transformers: bool


def quantize_checkpoint(
    name_or_path: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    weights: str,
    *,
    device: str | torch.device = "cpu",
    keep: Collection[str] = (),
    revision: str | None = None,
    shard_bytes: int = _SHARD_BYTES,
    progress: Callable[[int, int], None] | None = None,
) -> Written:
    """Holds one shard in memory at a time. `destination` appears when the checkpoint is whole, or not at all."""
    check_format(weights)
    destination = Path(destination).resolve()
    staging.remove_abandoned(destination)
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise ModelError(f"{destination} exists; choose a new folder or an empty one")
    match = Match(name_or_path, revision=revision)
    if quantized := [name for name in match.reader.fields if match.reader.is_quantized(name)]:
        raise ModelError(f"{match.reader.place_of(quantized[0])} is quantised already; start from the original model")
    wanted = slots.to_quantize(match.model, keep, head=False)
    scheme = slots.scheme_for(weights, wanted)
    groups = _writable(wanted, scheme, match)
    if not groups:
        raise ModelError(f"{type(match.model).__name__} has no layer that compressed-tensors can hold in {weights}")
    experts = [slot for group in groups for slot in group if slot.attribute != "weight"]
    readable = not engines.transformers_rebuilds_experts(match) and all(
        engines.transformers_reads_experts(match, slot, list(_expert_names(match, slot).values()), weights)
        for slot in experts
    )

    try:
        with staging.staged(destination) as folder:
            shards = _Shards(folder, shard_bytes)
            for done, tensors in _converted(match, groups, scheme, torch.device(device)):
                shards.add(tensors)
                if progress:
                    progress(done, len(match.sources))
            shards.close()
            _copy_companions(match.files.folder, folder)
            quantization = _quantization_config(match, groups, scheme)
            quantization |= {} if readable else engines.refusal_for_transformers()
            _write_json(folder / "config.json", match.files.config | {"quantization_config": quantization})
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"could not write {destination}, and left nothing there: {error}") from error
    before = sum(file.stat().st_size for file in {header.file for header in match.files.headers.values()})
    left = {slot.module_name for group in wanted if group not in groups for slot in group}
    return Written(before, shards.total_bytes, sorted(left), readable)


def _description(scheme: Scheme) -> dict[str, Any]:
    grouping = {"group_size": scheme.group_size} if scheme.format == "int4" else {}
    return {"type": "float", "symmetric": True, "dynamic": False} | _DESCRIPTIONS[scheme.format][1] | grouping


def _writable(wanted: Sequence[list[slots.Slot]], scheme: Scheme, match: Match) -> list[list[slots.Slot]]:
    """The format knows `Linear` layers, in whole groups. The parts of what vLLM makes one layer go together."""
    places, chosen = slots.slots_of(match.model), {slot.name for group in wanted for slot in group}

    def is_describable(slot: slots.Slot) -> bool:
        is_linear = not (slot.transposed and slot.attribute == "weight")
        in_whole_groups = slot.get().shape[-1] % _description(scheme).get("group_size", 1) == 0
        return slot.name in chosen and slot.name in match.sources and is_linear and in_whole_groups

    def is_writable(slot: slots.Slot) -> bool:
        merged = engines.merged_with(slot, places)
        splits = scheme.format == "fp8_block" and engines.splits_a_block(merged, match.model.config.get_text_config())
        return all(map(is_describable, merged)) and not splits

    return [group for group in wanted if all(map(is_writable, group))]


def _converted(
    match: Match, groups: Sequence[Sequence[slots.Slot]], scheme: Scheme, device: torch.device
) -> Iterator[tuple[int, Tensors]]:
    """The new tensors, a few at a time, with how many of the model's parameters are done."""
    group_of = {slot.name: group for group in groups for slot in group}
    done: set[str] = set()
    for name, sources in match.sources.items():
        if name in done:
            continue
        done.add(name)
        if slot := next((slot for slot in group_of.get(name, ()) if slot.attribute != "weight"), None):
            for matrices in _each_expert(match, slot, name, device):
                yield len(done), _encoded_siblings(matrices, scheme)
        elif name in group_of:
            done |= {slot.name for slot in group_of[name]}
            stored = {_linear_name(match, s.name): match.read(s.name, device).weight for s in group_of[name]}
            yield len(done), _encoded_siblings(stored, scheme)
        elif (experts := group_of.get(name.removesuffix("_bias"))) and experts[0].attribute != "weight":
            for biases in _each_expert(match, experts[0], name, device):
                yield len(done), biases
        else:
            module, _, attribute = name.rpartition(".")
            transposed = getattr(match.model.get_submodule(module), "is_transposed", False)
            whole = match.read(name, torch.device("cpu"), transposed).weight
            if sources[0].expert is None or engines.transformers_merges_dense_experts(scheme.format):
                yield len(done), {source.name: match.files.read(source.name) for source in sources}
            else:
                yield len(done), {f"{_experts_prefix(match, name)}.{attribute}": whole}


def _linear_name(match: Match, name: str) -> str:
    """The checkpoint's own name, unless transformers would not recognise it with a suffix."""
    stored = match.sources[name][0].name
    renamed = match.renamed(f"{stored}_scale")
    return stored if f"{name}_scale".endswith(renamed) else name


def _experts_prefix(match: Match, name: str) -> str:
    """What the checkpoint calls the module that holds this stacked parameter."""
    source = match.sources[name][0]
    return name.rpartition(".")[0] if source.expert is None else source.name.rsplit(".", 3)[0]


def _expert_names(match: Match, slot: slots.Slot, kind: str = "weight") -> dict[tuple[int, str], str]:
    """For each expert and projection, the name in the checkpoint, or else one that transformers stacks from."""
    if stored := {(each.expert, each.role): each.name for each in match.sources[slot.name] if each.expert is not None}:
        return {key: name.removesuffix("weight") + kind for key, name in stored.items()}
    names = {}
    for role in ("gate_proj", "up_proj") if slot.attribute == "gate_up_proj" else (slot.attribute,):
        merges = match.merges(f"{slot.module_name}.0.{_SHORT_ROLES[role]}.weight", slot.name)
        for expert in range(slot.get().shape[0]):
            names[expert, role] = f"{slot.module_name}.{expert}.{_SHORT_ROLES[role] if merges else role}.{kind}"
    return names


def _each_expert(match: Match, slot: slots.Slot, name: str, device: torch.device) -> Iterator[Tensors]:
    """Stacked experts become a `Linear` for each projection of each, which is all that the format describes."""
    kind = "weight" if name == slot.name else "bias"
    transposed = slot.transposed and kind == "weight"
    whole: torch.Tensor = match.read(name, device, transposed).weight
    names = _expert_names(match, slot, kind)
    for expert, matrix in enumerate(whole.mT if transposed else whole):
        if slot.attribute != "gate_up_proj":
            parts = {slot.attribute: matrix}
        elif slot.module.is_concatenated:
            parts = dict(zip(("gate_proj", "up_proj"), matrix.chunk(2)))
        else:
            parts = {"gate_proj": matrix[0::2], "up_proj": matrix[1::2]}
        yield {names[expert, role]: part for role, part in parts.items()}


def _encoded_siblings(weights: Tensors, scheme: Scheme) -> Tensors:
    for name, weight in weights.items():
        if not weight.isfinite().all():
            raise CheckpointError(f"{name} holds NaN or infinity, which no scale can cover; mend it, or `keep` it")
    quantized = scheme.quantize_siblings(list(weights.values()))
    return {name + suffix: each for name, q in zip(weights, quantized) for suffix, each in _encoded(q).items()}


def _encoded(weight: QuantizedTensor) -> Tensors:
    """The tensors of a weight, by their suffixes."""
    scale: torch.Tensor = weight.scale
    match weight.format:
        case "fp8":
            return {"": weight.data, "_scale": scale.reshape(-1, 1)}
        case "fp8_block" | "mxfp8":
            return {"": weight.data, "_scale": weight.block_scales}
        case "mxfp4":
            return {"_packed": weight.data, "_scale": weight.block_scales}
        case "nvfp4":
            inverse = scale.reciprocal().reshape(1)
            return {"_packed": weight.data, "_scale": weight.block_scales, "_global_scale": inverse}
    words = weight.data.contiguous().view(torch.int32)
    return {"_packed": words, "_scale": weight.block_scales, "_shape": torch.tensor(weight.shape)}


class _Shards:
    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self.limit = folder, limit
        self.total_bytes = 0
        self._pending: Tensors = {}
        self._pending_bytes = 0
        self._contents: list[list[str]] = []

    def add(self, tensors: Tensors) -> None:
        size = sum(tensor.nbytes for tensor in tensors.values())
        if self._pending and self._pending_bytes + size > self.limit:
            self._flush()
        self._pending |= {
            name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()
        }
        self._pending_bytes += size
        self.total_bytes += size

    def _flush(self) -> None:
        path = self.folder / str(len(self._contents))
        # safetensors replaces the file with one that only its owner can read.
        path.touch()
        mode = path.stat().st_mode
        save_file(self._pending, path, metadata={"format": "pt"})
        path.chmod(mode)
        self._contents.append(list(self._pending))
        self._pending, self._pending_bytes = {}, 0

    def close(self) -> None:
        """A shard's name holds the number of shards, which is only known now."""
        self._flush()
        count = len(self._contents)
        weight_map: dict[str, str] = {}
        for number, names in enumerate(self._contents):
            file = WEIGHTS if count == 1 else f"model-{number + 1:05}-of-{count:05}.safetensors"
            (self.folder / str(number)).rename(self.folder / file)
            weight_map |= dict.fromkeys(names, file)
        if count > 1:
            _write_json(self.folder / INDEX, {"metadata": {"total_size": self.total_bytes}, "weight_map": weight_map})


def _copy_companions(source: Path, folder: Path) -> None:
    for pattern in COMPANIONS:
        for path in source.glob(pattern):
            if path.is_file() and not path.name.endswith(".index.json"):
                shutil.copyfile(path, folder / path.name)


def _quantization_config(match: Match, groups: Sequence[Sequence[slots.Slot]], scheme: Scheme) -> dict[str, Any]:
    quantized, ignore = {slot.name for group in groups for slot in group}, set()
    for name, parameter in match.model.named_parameters(remove_duplicate=False):
        module = name.removesuffix(".weight")
        if name in quantized or parameter.ndim < 2:
            continue
        if module != name and isinstance(match.model.get_submodule(module), nn.Embedding):
            continue
        # Other programs go by the checkpoint's names, and to some a router is a `Linear`.
        ignore |= {each.removesuffix(".weight") for each in (name, *(s.name for s in match.sources.get(name, ())))}
        if parameter.ndim == 3 and name.endswith(".down_proj") and name in match.sources:
            # vLLM asks about experts one projection at a time, under names of its own.
            holders = name.rpartition(".")[0], _experts_prefix(match, name)
            ignore |= {f"re:{re.escape(holder)}\\." for holder in holders}
    layout = _DESCRIPTIONS[scheme.format][0]
    group = {"targets": ["Linear"], "weights": _description(scheme), "input_activations": None, "format": layout}
    return {
        "quant_method": "compressed-tensors",
        "version": VERSION,
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": sorted(ignore),
    }


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
