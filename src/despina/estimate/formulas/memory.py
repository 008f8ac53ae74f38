"""What one GPU must hold, and how much work fits in it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from despina.estimate.formulas.shapes import (
    attentions,
    cached_numbers,
    convolved_numbers,
    looked_up_numbers,
    matrices,
    norm_numbers,
    numbers_in,
    recurrences,
)
from despina.estimate.precisions import PRECISIONS
from despina.estimate.records import Attention, Matrix, Memory, Precision, Recurrence, Setup

ACTIVATION_BYTES = 2
LOGIT_BYTES = 4
POOLING_BYTES = 4
MAX_REQUESTS = 1_000_000
MAX_TOKENS = 100_000_000


def precision_of(setup: Setup, matrix: Matrix) -> Precision:
    """A checkpoint's mixture of formats holds in its own precision. Another one replaces all that it quantises."""
    model = setup.model
    stored = matrix.stored
    if stored and stored.precision and setup.precision.name == model.precision:
        return PRECISIONS[stored.precision]
    if matrix.role in ("head", "router") or (stored and not stored.precision):
        return setup.other_precision
    return setup.other_precision if model.only_experts_quantized and matrix.role != "experts" else setup.precision


def weight_bytes(setup: Setup) -> float:
    model = setup.model
    bits = looked_up_numbers(model, setup.tp) * setup.other_precision.bits + norm_numbers(model) * 16
    for matrix in matrices(model, setup.tp):
        bits += numbers_in(matrix, matrix.experts) * precision_of(setup, matrix).bits
    return bits / 8


def entry_bytes(setup: Setup, layer: Attention) -> float:
    """One entry of one layer's cache."""
    return cached_numbers(layer, setup.tp) * setup.kv_precision.bits / 8


def index_bytes(layer: Attention) -> float:
    """The indexer's keys, for each token. Every GPU needs them all."""
    return layer.index_dim * layer.index_bits / 8 / (layer.compression or 1)


def state_numbers(layer: Recurrence, tp: int) -> float:
    return layer.heads / tp * layer.key_dim * layer.value_dim


def state_bytes(layer: Recurrence, tp: int) -> float:
    """For one request in one layer: the state, and the last inputs of the convolution."""
    recent = max(0, layer.convolution - 1) * convolved_numbers(layer, tp)
    return state_numbers(layer, tp) * layer.state_bits / 8 + recent * ACTIVATION_BYTES


def _attention_bytes(setup: Setup, layer: Attention, length: int) -> float:
    """For one request in one layer. Sparse attention reads little, but must keep everything."""
    if layer.borrows_cache:
        return 0
    held = min(length, layer.window or length) * entry_bytes(setup, layer) + length * index_bytes(layer)
    if not layer.compression:
        return held
    # Tokens wait to be pooled, each with a vector and its weights for every entry that it will be part of.
    waiting = layer.overlap * layer.compression * 2 * layer.overlap * (layer.key_dim + layer.index_dim)
    return held + length / layer.compression * entry_bytes(setup, layer) + waiting * POOLING_BYTES


def _cache_bytes(setup: Setup) -> float:
    """Each request has room for its whole length, so none is ever evicted."""
    length = setup.input_len + setup.output_len
    caches = sum([layer.count * _attention_bytes(setup, layer, length) for layer in attentions(setup.model)])
    states = sum([layer.count * state_bytes(layer, setup.tp) for layer in recurrences(setup.model)])
    return setup.batch * (caches + states)


def _activation_bytes(setup: Setup) -> float:
    """Two copies of the largest step's residual stream and widest matmul, and each request's logits."""
    model = setup.model
    tokens = max(setup.batch, min(setup.batch * (setup.input_len + setup.output_len), setup.efficiency.prefill_chunk))
    widest = max(
        [
            (matrix.inputs + matrix.outputs) * matrix.active_experts
            for matrix in matrices(model, setup.tp)
            if matrix.role != "head"
        ]
    )
    residual = model.residual_streams * model.hidden
    return 2 * tokens * (residual + widest) * ACTIVATION_BYTES + setup.batch * model.vocabulary * LOGIT_BYTES


def memory(setup: Setup) -> Memory:
    capacity = setup.gpu.memory_gib * 2**30
    reserved = capacity * setup.efficiency.reserved_memory
    weights = weight_bytes(setup)
    kv_cache = _cache_bytes(setup)
    activations = _activation_bytes(setup)
    return Memory(
        weights=weights,
        kv_cache=kv_cache,
        activations=activations,
        reserved=reserved,
        total=weights + kv_cache + activations + reserved,
        capacity=capacity,
    )


def is_too_long(setup: Setup) -> bool:
    return 0 < setup.model.max_context < setup.input_len + setup.output_len


def fits(setup: Setup) -> bool:
    """In the model's context and in the GPU's memory."""
    needed = memory(setup)
    return not is_too_long(setup) and needed.total <= needed.capacity


def _largest(most: int, setup_for: Callable[[int], Setup]) -> int:
    """The largest number up to `most` whose setup fits, or 0."""
    least = 0
    while least < most:
        middle = (least + most + 1) // 2
        if fits(setup_for(middle)):
            least = middle
        else:
            most = middle - 1
    return least


def largest_batch(setup: Setup) -> int:
    return _largest(MAX_REQUESTS, lambda batch: replace(setup, batch=batch))


def largest_context(setup: Setup) -> int:
    """Input and output together, up to the model's own limit."""
    most = min(setup.model.max_context or MAX_TOKENS, MAX_TOKENS)
    return _largest(most, lambda length: replace(setup, input_len=length, output_len=0))


def with_batch_settled(setup: Setup) -> Setup:
    return replace(setup, batch=max(1, largest_batch(setup))) if setup.fill_memory else setup
