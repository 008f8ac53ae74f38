"""Reading a model's shape from a Hugging Face config."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from despina.estimate.configs.families import KNOWN
from despina.estimate.configs.layers import read_layers
from despina.estimate.configs.quantization import FormatNotKnown, Storage, storage, unquantized
from despina.estimate.configs.settings import Config
from despina.estimate.formulas.shapes import layer_kinds
from despina.estimate.records import EstimateError, FeedForward, LayerKind, Model

_NESTS = ("text_config", "llm_config", "language_config")
_INHERITED = ("model_type", "quantization_config", "tie_word_embeddings", "dtype", "torch_dtype", "is_encoder_decoder")
_GATED_ACTIVATIONS = ("silu", "swish", "swiglu")


class UnknownFormatError(EstimateError):
    """The shape is understood and the checkpoint's format is not, so only another precision can be estimated."""

    def __init__(self, message: str, unquantized: Model) -> None:
        super().__init__(message)
        self.unquantized = unquantized


def _check_kind(config: Config) -> None:
    if config.flag("is_encoder_decoder"):
        raise config.error("it has an encoder and a decoder. The estimator covers decoder-only models.")
    tasks = [str(name) for name in config.items("architectures")]
    if any(task.endswith("ForMaskedLM") for task in tasks) or config.family.endswith(("bert", "berta")):
        raise config.error("it is an encoder, which generates no tokens. The estimator covers decoder-only models.")
    if config.number("word_embed_proj_dim", 0) not in (0, config.value("hidden_size")):
        raise config.refusal("an embedding of another width than its layers")


def _check_gating(config: Config) -> None:
    """No config says whether its MLPs have two matrices or three. In practice those that use SiLU have three."""
    activation = config.value("hidden_act") or "silu"
    if config.family not in KNOWN and config.value("gated_mlp") is None and activation not in _GATED_ACTIVATIONS:
        raise config.error(
            f"its model type {config.family!r:.60} is not a known one, and an MLP with {activation!r:.60} may or may "
            'not be gated. Add "gated_mlp": true, or false, to a copy of the config.'
        )


def _max_context(config: Config) -> int:
    """Engines let YaRN stretch a context beyond the config's own figure."""
    stated, rope = config.number("max_position_embeddings", 0), config.value("rope_scaling")
    if not isinstance(rope, Mapping) or "yarn" not in (rope.get("rope_type"), rope.get("type")):
        return stated
    factor = rope.get("factor")
    original = Config(config.name, rope).number("original_max_position_embeddings", stated)
    return max(stated, int(original * factor)) if isinstance(factor, int | float) and 0 < factor < 1e6 else stated


def _residual_streams(config: Config) -> int:
    """Hyper-connections keep several. Attention over earlier blocks' outputs reads half of them, on average."""
    block = config.number("attn_res_block_size", 0)
    earlier = math.ceil(config.number("num_hidden_layers") / block) // 2 if block else 0
    return config.number("hc_mult", 1) + earlier


def _plain_fields(kinds: list[LayerKind]) -> dict[str, Any]:
    """The plain transformer that is most like it. `kinds` has the commonest first."""
    attentions = [layer for layer in kinds if layer.kind == "attention"]
    sliding = [layer for layer in attentions if layer.window and not layer.compression]
    mixers = [*(layer for layer in attentions if layer not in sliding), *sliding]
    mlps = [layer for layer in kinds if layer.kind == "feed-forward"]
    routed = [layer for layer in mlps if layer.experts]
    dense = next((layer for layer in mlps if not layer.experts), FeedForward())
    experts = routed[0] if routed else FeedForward()
    copied = ("heads", "kv_heads", "key_dim", "value_dim", "kv_rank", "query_rank", "rope_dim")
    return {field: getattr(mixers[0], field) for field in copied} | {
        "sliding_layers": sum(layer.count for layer in sliding),
        "window": sliding[0].window if sliding else 0,
        "gated": all(layer.gated for layer in mlps),
        "mlp_width": dense.width,
        "expert_layers": sum(layer.count for layer in routed),
        "experts": experts.experts,
        "active_experts": experts.active_experts,
        "expert_width": experts.expert_width,
        "shared_expert_width": experts.width,
    }


def _model(config: Config, stored: Storage, notes: list[str]) -> Model:
    counts = Counter(layer for sublayers in stored.layers for layer in sublayers)
    kinds = [replace(layer, count=count) for layer, count in counts.most_common()]
    layer_embedding = config.number("hidden_size_per_layer_input", 0)
    model = Model(
        name=config.name,
        layers=len(stored.layers),
        hidden=config.number("hidden_size"),
        vocabulary=config.number("vocab_size"),
        tied_head=config.flag("tie_word_embeddings"),
        max_context=_max_context(config),
        learned_positions=config.number("max_position_embeddings", 0) if config.flag("learned_positions") else 0,
        **_plain_fields(kinds),
        residual_streams=_residual_streams(config),
        layer_embedding=layer_embedding,
        layer_vocabulary=config.number("vocab_size_per_layer_input") if layer_embedding else 0,
        precision=stored.precision,
        kv_precision=stored.kv_precision,
        only_experts_quantized=stored.only_experts,
        head_precision=stored.head_precision,
        notes=tuple(notes),
    )
    return model if set(layer_kinds(model)) == set(kinds) else replace(model, layer_kinds=tuple(kinds))


def model_from_config(values: Any, name: str) -> Model:
    if not isinstance(values, Mapping):
        raise EstimateError(f"{name}: a config is a JSON object, and this is a {type(values).__name__}.")
    notes = []
    if nest := next((values[key] for key in _NESTS if isinstance(values.get(key), Mapping)), None):
        values = dict(nest) | {key: values[key] for key in _INHERITED if key in values and nest.get(key) in (None, "")}
        notes.append("Only the language model is counted, and not the encoders beside it.")
    config = Config(name, values)
    _check_kind(config)
    if config.family not in KNOWN:
        kind = f"The model type {config.family!r:.60} is not a known one" if config.family else "It has no model type"
        notes.append(f"{kind}, so what its config leaves unsaid is taken from Llama. Check the parameter count.")

    layers = read_layers(config)
    _check_gating(config)
    try:
        return _model(config, storage(config, layers), notes)
    except FormatNotKnown as error:
        reason = f"checkpoint's format {error} is not known"
        model = _model(config, unquantized(config, layers), [*notes, f"The {reason}, and is not what was estimated."])
        raise UnknownFormatError(f"{name}: the {reason}. Give a --precision to estimate in its place.", model) from None
