"""Which of a layer's matrices a checkpoint means, when it lists modules by name or by pattern."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable

from despina.estimate.configs.settings import Config
from despina.estimate.records import LayerKind

# What comes before `layers.N` or `lm_head`. An encoder's or a draft layer's modules start otherwise, and match nothing.
_ROOT = re.compile(r"^(?:(?:model|language_model|backbone|transformer)\.)*")
_ROOTS = ("", "model.", "model.language_model.", "language_model.model.", "language_model.", "backbone.")

# Matrices that engines fuse must share a format, so any one of them stands for the rest.
_MIXER_PARTS = {
    "input": "q_proj qkv_proj q_a_proj wq_a query_key_value c_attn in_proj in_proj_qkv in_proj_qkvz",
    "query": "q_b_proj wq_b",
    "latent": "kv_b_proj",
    "narrow": "o_a_proj wo_a",
    "output": "o_proj out_proj o_b_proj wo_b",
    "pool": "compressor.kv_proj compressor.wkv",
    "index": "indexer.wq_b indexer.q_b_proj index_q_proj",
    "gates": "f_b_proj",
}
_MLP_PARTS = {"up": "up_proj w3 fc1 input_linear", "down": "down_proj w2 fc2 output_linear"}
_OTHER_DENSE = {"up": ("mlp.gate_up_proj", "mlp.c_fc"), "down": ("mlp.c_proj",)}
_GRANITE_SHARED = {"up": "shared_mlp.input_linear", "down": "shared_mlp.output_linear"}
_RECURRENT_MODULES = {"gated delta": "linear_attn", "mamba2": "mixer mamba"}
_MLP_MODULES = "mlp ffn feed_forward block_sparse_moe mixer"
_ATTENTION_MODULES = "self_attn attn attention self_attention mixer"
_FAMILIAR = f"{_ATTENTION_MODULES} {_MLP_MODULES} linear_attn mamba experts moe share_expert shared_mlp".split()


def is_unfamiliar(entry: object) -> bool:
    """Whether it names what seems to be a large part of a layer, in a word that `module_names` never uses."""
    found = re.match(r"layers\.[\d*]+\.(\w+)", _ROOT.sub("", str(entry)))
    if not found or found[1] in _FAMILIAR or re.search("norm|^ln_|hc|_res|gate", found[1]):
        return False
    return bool(re.search("attn|attention|mlp|moe|ffn|feed|expert|mixer", found[1]))


def _joined(*choices: str) -> list[str]:
    """Every dotted path that takes one word from each."""
    first, *rest = choices
    return [f"{word}.{tail}" for word in first.split() for tail in _joined(*rest)] if rest else first.split()


def module_names(config: Config, layer: LayerKind, part: str) -> list[str]:
    """What checkpoints call this matrix, within its layer."""
    if layer.kind == "attention":
        return _joined(_ATTENTION_MODULES, _MIXER_PARTS[part])
    if layer.kind == "recurrence":
        return _joined(_RECURRENT_MODULES.get(config.value("recurrence"), "self_attn"), _MIXER_PARTS[part])
    if part == "latent":
        return _joined(_MLP_MODULES, "fc1_latent_proj routed_expert_down_proj")
    leaves = _MLP_PARTS[part.removeprefix("experts_")]
    # Where the experts are beside the dense MLP, `mlp` does not hold them.
    beside = config.flag("enable_moe_block")
    if part.startswith("experts_"):
        outside = _joined("experts experts.0 moe moe.experts moe.experts.0", leaves)
        return outside if beside else outside + _joined(_MLP_MODULES, "experts experts.0", leaves)
    if not layer.experts or beside:
        return [*_joined(_MLP_MODULES, leaves), *_OTHER_DENSE[part], _GRANITE_SHARED[part]]
    inside = _joined(_MLP_MODULES, "shared_expert shared_experts", leaves)
    return [*inside, *_joined("share_expert", leaves), _GRANITE_SHARED[part]]


class Modules:
    """A list of modules: whole or partial dotted names, shell patterns, and regular expressions after `re:`."""

    def __init__(self, config: Config, entries: Iterable[object]) -> None:
        self._names: set[str] = set()
        self._expressions: list[re.Pattern[str]] = []
        patterns = []
        for entry in map(str, entries):
            name = _ROOT.sub("", entry).removesuffix(".weight")
            if entry.startswith("re:"):
                try:
                    self._expressions.append(re.compile(entry.removeprefix("re:")))
                except re.error as error:
                    raise config.error(f"the module {entry!r:.60} is not a regular expression: {error}.") from None
            elif "*" in name:
                # What is inside a module that matches is meant too.
                patterns += [name, f"{name}.*"]
            else:
                self._names.add(name)
        self._pattern = re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)")

    def _has(self, name: str) -> bool:
        words = name.split(".")
        runs = (".".join(words[start:end]) for end in range(1, len(words) + 1) for start in range(end))
        if self._pattern.match(name) or self._pattern.match(f".{name}") or not self._names.isdisjoint(runs):
            return True
        return any(expression.match(root + name) for expression in self._expressions for root in _ROOTS)

    def has_any(self, names: Iterable[str]) -> bool:
        return any(map(self._has, names))
