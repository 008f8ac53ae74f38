"""Reading each layer's MLP or experts."""

from __future__ import annotations

from despina.estimate.configs.settings import Config
from despina.estimate.records import FeedForward

_IS_ROUTED = {"dense": False, "sparse": True, "moe": True, "hash_moe": True}


def routed_layers(config: Config, layers: int) -> list[bool]:
    """Whether each layer has experts."""
    listed = config.pattern("mlp_layer_types", layers, _IS_ROUTED)
    first, step = config.number("first_k_dense_replace", 0), config.number("decoder_sparse_step", 1)
    dense, named = config.items("mlp_only_layers"), config.value("moe_layers")
    if isinstance(config.value("moe_layer_freq"), list):
        listed, period = listed or config.pattern("moe_layer_freq", layers, {0: False, 1: True}), 1
    else:
        period = config.number("moe_layer_freq", 1)
    interval, end = config.number("moe_layer_interval", 1), config.value("moe_layer_end_index")
    stop = layers if end in (None, -1) else config.number("moe_layer_end_index", 0) + 1
    if not config.flag("enable_moe_block", True) or config.number("num_experts", 0) < 2:
        return [False] * layers
    if listed:
        return listed
    if named:
        numbers = named.split(",") if isinstance(named, str) else config.items("moe_layers")
        return [str(index) in {str(number).strip() for number in numbers} for index in range(layers)]
    stepped = range(first + step - 1, stop, step)
    chosen = [index for index in stepped if index % period == 0 and (index + 1) % interval == 0 and index not in dense]
    return [index in chosen for index in range(layers)]


def _dense_width(config: Config, gated: bool) -> int:
    if width := config.number("intermediate_size_mlp", 0):
        return width
    if config.flag("shared_mlp_is_dense"):
        return config.number("shared_expert_intermediate_size")
    usual = config.number("moe_intermediate_size", 0) if gated else 4 * config.number("hidden_size")
    return config.number("intermediate_size", usual or None)


def feed_forward(config: Config, routed: bool, borrows_cache: bool) -> FeedForward:
    gated = config.flag("gated_mlp", True)
    doubled = config.flag("use_double_wide_mlp") and borrows_cache
    if not routed:
        return FeedForward(gated=gated, width=_dense_width(config, gated) * (2 if doubled else 1))
    experts, active = config.number("num_experts"), config.number("num_experts_per_tok")
    if active > experts:
        raise config.error(f"a token cannot use {active} of {experts} experts.")
    width = config.number("moe_intermediate_size", 0) or config.number("intermediate_size")
    shared = config.number("shared_expert_intermediate_size", config.number("n_shared_experts", 0) * width)
    if config.flag("enable_moe_block"):
        # Gemma 4 keeps the dense MLP beside its experts.
        shared = _dense_width(config, gated) * (2 if doubled else 1)
    latent = config.number("moe_latent_size", 0)
    return FeedForward(
        gated=gated, width=shared, experts=experts, active_experts=active, expert_width=width, latent=latent
    )
