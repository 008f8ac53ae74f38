"""A model's kinds of layer, with their weight matrices and caches as tensor parallelism divides them."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

from despina.estimate.records import Attention, FeedForward, LayerKind, Matrix, Model, Recurrence, Role, Stored


@lru_cache
def layer_kinds(model: Model) -> list[LayerKind]:
    """Those that it lists, or else those of the plain transformer that its other fields describe."""
    if model.layer_kinds:
        return [*model.layer_kinds]
    full = Attention(
        count=model.layers - model.sliding_layers,
        heads=model.heads,
        kv_heads=model.kv_heads,
        key_dim=model.key_dim,
        value_dim=model.value_dim,
        kv_rank=model.kv_rank,
        query_rank=model.query_rank,
        rope_dim=model.rope_dim,
    )
    routed = FeedForward(
        count=model.expert_layers,
        gated=model.gated,
        width=model.shared_expert_width,
        experts=model.experts,
        active_experts=model.active_experts,
        expert_width=model.expert_width,
    )
    dense = FeedForward(count=model.layers - model.expert_layers, gated=model.gated, width=model.mlp_width)
    every: list[LayerKind] = [full, replace(full, count=model.sliding_layers, window=model.window), dense, routed]
    return [layer for layer in every if layer.count > 0]


def attentions(model: Model) -> list[Attention]:
    return [layer for layer in layer_kinds(model) if layer.kind == "attention"]


def recurrences(model: Model) -> list[Recurrence]:
    return [layer for layer in layer_kinds(model) if layer.kind == "recurrence"]


def feed_forwards(model: Model) -> list[FeedForward]:
    return [layer for layer in layer_kinds(model) if layer.kind == "feed-forward"]


def sublayers(model: Model) -> int:
    """Each has a norm before it and an all-reduce after it. A transformer has two in a layer."""
    return sum([layer.count for layer in layer_kinds(model)])


def indivisible(model: Model, tp: int) -> str:
    """What `tp` GPUs cannot share, or nothing. Heads are divided evenly. KV heads are too, or else they are copied."""
    for layer in layer_kinds(model):
        if layer.kind != "feed-forward":
            if layer.heads % tp:
                return f"{layer.heads} {'attention' if layer.kind == 'attention' else 'recurrent'} heads"
            if layer.kv_heads % tp and tp % layer.kv_heads:
                return f"{layer.kv_heads} KV heads"
    return ""


def splits_over(model: Model, tp: int) -> bool:
    return not indivisible(model, tp)


def _kv_heads_held(layer: Attention | Recurrence, tp: int) -> float:
    return max(1, layer.kv_heads / tp)


def cached_numbers(layer: Attention, tp: int) -> float:
    """For one entry of one layer, on one GPU. Every GPU needs the whole of a latent cache."""
    if layer.kv_rank:
        return layer.kv_rank + layer.rope_dim
    return _kv_heads_held(layer, tp) * (layer.key_dim + (0 if layer.values == "keys" else layer.value_dim))


def convolved_numbers(layer: Recurrence, tp: int) -> float:
    """A token's queries, keys and values, on one GPU."""
    return 2 * _kv_heads_held(layer, tp) * layer.key_dim + layer.heads / tp * layer.value_dim


def _matrix(layer: LayerKind, role: Role, part: str, inputs: float, outputs: float) -> Matrix:
    found = [stored for stored in layer.stored if stored.part == part]
    stored = found[0] if found else None
    return Matrix(role=role, part=part, count=layer.count, inputs=inputs, outputs=outputs, stored=stored)


def _attention_matrices(layer: Attention, hidden: int, tp: int) -> list[Matrix]:
    heads = layer.heads / tp
    queries = heads * layer.key_dim
    cached = cached_numbers(layer, tp)
    projected = _kv_heads_held(layer, tp) * layer.key_dim if layer.values == "derived" else cached
    first = (layer.query_rank or queries) + (0 if layer.borrows_cache else projected) + heads * layer.gate_dim
    narrowed = layer.output_groups * layer.output_rank / tp
    # Pooling takes a vector and its weights, for each entry that a token is part of.
    pooling = 2 * layer.overlap if layer.compression else 0
    index_keys = (pooling or 1) * layer.index_dim + layer.index_heads
    return [
        _matrix(layer, "attention", "input", hidden, first),
        _matrix(layer, "attention", "query", layer.query_rank, queries),
        _matrix(
            layer, "attention", "latent", layer.kv_rank, heads * (layer.key_dim - layer.rope_dim + layer.value_dim)
        ),
        _matrix(layer, "attention", "narrow", heads * layer.value_dim, layer.output_rank),
        _matrix(layer, "attention", "output", narrowed or heads * layer.value_dim, hidden),
        _matrix(layer, "attention", "pool", hidden, pooling * layer.key_dim),
        _matrix(layer, "attention", "index", hidden, index_keys),
        _matrix(layer, "attention", "index", layer.query_rank or hidden, layer.index_heads * layer.index_dim),
    ]


def _recurrence_matrices(layer: Recurrence, hidden: int, tp: int) -> list[Matrix]:
    heads = layer.heads / tp
    return [
        _matrix(layer, "attention", "input", hidden, convolved_numbers(layer, tp) + heads * layer.gate_dim),
        _matrix(layer, "attention", "gates", hidden, layer.low_rank_gates * layer.key_dim),
        _matrix(layer, "attention", "gates", layer.low_rank_gates * layer.key_dim, heads * layer.value_dim),
        _matrix(layer, "attention", "output", heads * layer.value_dim, hidden),
    ]


def _feed_forward_matrices(layer: FeedForward, hidden: int, tp: int) -> list[Matrix]:
    branches = 2 if layer.gated else 1
    routed = [
        _matrix(layer, "experts", "experts_up", layer.latent or hidden, branches * layer.expert_width / tp),
        _matrix(layer, "experts", "experts_down", layer.expert_width / tp, layer.latent or hidden),
    ]
    return [
        _matrix(layer, "mlp", "up", hidden, branches * layer.width / tp),
        _matrix(layer, "mlp", "down", layer.width / tp, hidden),
        _matrix(layer, "mlp", "latent", hidden, layer.latent),
        _matrix(layer, "mlp", "latent", layer.latent, hidden),
        _matrix(layer, "router", "router", hidden, layer.experts),
        *[replace(matrix, experts=layer.experts, active_experts=layer.active_experts) for matrix in routed],
    ]


def layer_matrices(layer: LayerKind, hidden: int, tp: int) -> list[Matrix]:
    if layer.kind == "attention":
        every = _attention_matrices(layer, hidden, tp)
    elif layer.kind == "recurrence":
        every = _recurrence_matrices(layer, hidden, tp)
    else:
        every = _feed_forward_matrices(layer, hidden, tp)
    return [matrix for matrix in every if matrix.inputs * matrix.outputs > 0]


@lru_cache
def matrices(model: Model, tp: int) -> list[Matrix]:
    every: list[Matrix] = []
    for layer in layer_kinds(model):
        every = [*every, *layer_matrices(layer, model.hidden, tp)]
    if model.layer_embedding:
        # A layer's own embedding is joined by a projection of the first one, gated, and projected back.
        count = 3 * model.layers
        every.append(
            Matrix(role="mlp", part="embedding", count=count, inputs=model.hidden, outputs=model.layer_embedding)
        )
    stored = Stored(part="head", precision=model.head_precision) if model.head_precision else None
    head = Matrix(role="head", part="head", count=1, inputs=model.hidden, outputs=model.vocabulary / tp, stored=stored)
    return [*every, head]


def numbers_in(matrix: Matrix, experts: float) -> float:
    """With that many of its experts. A matrix that is not routed to has one."""
    return matrix.count * matrix.inputs * matrix.outputs * experts


def looked_up_numbers(model: Model, tp: int) -> float:
    """Embeddings, of which a step reads only a few rows. A tied one is counted as the head."""
    first = model.hidden * ((0 if model.tied_head else model.vocabulary / tp) + model.learned_positions)
    return first + model.layers * model.layer_embedding * model.layer_vocabulary / tp


def norm_numbers(model: Model) -> float:
    return (sublayers(model) + 1) * model.hidden


def parameters(model: Model) -> float:
    """All but biases, convolutions and the like, which are under 0.1% of any model worth estimating."""
    held = sum([numbers_in(matrix, matrix.experts) for matrix in matrices(model, 1)])
    return held + looked_up_numbers(model, 1) + norm_numbers(model)


def active_parameters(model: Model) -> float:
    """Those that one token is multiplied by."""
    return sum([numbers_in(matrix, matrix.active_experts) for matrix in matrices(model, 1)]) + norm_numbers(model)
