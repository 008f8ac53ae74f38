"""Reading a config's layers, one by one."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from despina.estimate.configs.feed_forward import feed_forward, routed_layers
from despina.estimate.configs.mixers import attention, layer_types, recurrence
from despina.estimate.configs.settings import Config
from despina.estimate.records import LayerKind

_MAX_LAYERS = 2000
# Names in `linear_attn_config` that mean something else outside it.
_LINEAR_NAMES = {"head_dim": "linear_head_dim", "num_heads": "linear_num_heads"}


def _layer_count(config: Config) -> int:
    """Where a layer is one block, the list of them is what the model is built from."""
    listed = config.flag("one_block_layers") and len(config.items("layer_types"))
    layers = config.number("num_hidden_layers", listed or None)
    if layers > _MAX_LAYERS:
        raise config.error(f"it has {layers:,} layers, and the estimator reads at most {_MAX_LAYERS:,}.")
    return listed or layers


def _flattened(config: Config) -> Config:
    linear = {_LINEAR_NAMES.get(key, key): value for key, value in config.table("linear_attn_config").items()}
    sparse = config.table("sparse_attention_config")
    if config.overlaid(sparse).flag("use_sparse_attention", True):
        # An indexer that has values of its own, as well as keys, is not modelled.
        if sparse.get("sparse_disable_index_value", sparse.get("sparse_attention_freq")) != sparse.get(
            "sparse_attention_freq"
        ):
            raise config.refusal("an indexer with values")
        return config.overlaid({**linear, **sparse})
    return config.overlaid(linear)


def _searched_block(config: Config, block: Any) -> dict[str, Any]:
    """An entry of `block_configs`, which architecture search writes, in the usual settings."""
    halves = Config(config.name, block if isinstance(block, Mapping) else {})
    mixer, mlp = (Config(config.name, halves.table(key)) for key in ("attention", "ffn"))
    settings: dict[str, Any] = {"no_attention": mixer.flag("no_op"), "no_mlp": mlp.flag("no_op")}
    group, multiple = mixer.number("n_heads_in_group", 0), mlp.value("ffn_mult")
    if not settings["no_attention"]:
        settings["num_key_value_heads"] = config.number("num_attention_heads") // (
            group or mixer.number("n_heads_in_group")
        )
    if not settings["no_mlp"]:
        if not isinstance(multiple, int | float) or not 0 < multiple < 1000:
            raise config.error(f"'ffn_mult' is {multiple!r:.60}, and must be a positive number.")
        settings["intermediate_size"] = 256 * math.ceil(int(2 * multiple * config.number("hidden_size") / 3) / 256)
    for part in (halves, mixer, mlp):
        part.refuse_unread()
    return settings


def _layer_configs(config: Config, layers: int) -> list[Config]:
    if blocks := config.items("block_configs"):
        if len(blocks) != layers:
            raise config.error(f"'block_configs' describes {len(blocks)} layers, and there are {layers}.")
        return [config.overlaid(_searched_block(config, block)) for block in blocks]
    # The keys are layers' numbers, which may be padded with zeros.
    changes = {str(key).lstrip("0") or "0": value for key, value in config.table("per_layer_config").items()}
    by_layer = Config(config.name, changes)
    if changes:
        config = config.overlaid({"global_head_dim": None})
    return [config.overlaid(by_layer.table(str(index))) for index in range(layers)]


def read_layers(config: Config) -> list[list[LayerKind]]:
    """Each layer's sublayers. A setting that bears on them and that nothing has read by the end is refused."""
    config = _flattened(config)
    count = _layer_count(config)
    types, routed, recurrent = layer_types(config, count), routed_layers(config, count), recurrence(config)
    one_block, first_borrower = config.flag("one_block_layers"), count - config.number("num_kv_shared_layers", 0)
    configs = _layer_configs(config, count)
    layers = []
    for index, (own, layer_type) in enumerate(zip(configs, types)):
        sublayers: list[LayerKind] = []
        if layer_type in ("mlp", "experts"):
            sublayers.append(feed_forward(own, layer_type == "experts", False))
        elif layer_type == "recurrent":
            if not recurrent:
                raise config.refusal(f"a kind of 'linear_attention' or state-space layer, in {config.family!r:.60}")
            sublayers.append(recurrent)
        elif not own.flag("no_attention"):
            sublayers.append(attention(own, layer_type, index, count))
        if not (one_block or layer_type in ("mlp", "experts") or own.flag("no_mlp")):
            sublayers.append(feed_forward(own, routed[index], index >= first_borrower))
        layers.append(sublayers)
    if not any(layer.kind == "attention" for sublayers in layers for layer in sublayers):
        raise config.refusal("no attention at all")
    for own in configs:
        own.refuse_unread()
    return layers
