"""What one GPU must hold, and how much work fits in it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from despina.estimate.formulas.shapes import cached_numbers, looked_up_numbers, matrices, norm_numbers, numbers_in
from despina.estimate.records import Matrix, Memory, Precision, Setup

ACTIVATION_BYTES = 2
LOGIT_BYTES = 4
MAX_REQUESTS = 1_000_000
MAX_TOKENS = 100_000_000


def precision_of(setup: Setup, matrix: Matrix) -> Precision:
    """Quantised checkpoints leave the head and the routers alone, and some leave all but the experts."""
    spared = matrix.role in ("head", "router") or (setup.model.only_experts_quantized and matrix.role != "experts")
    return setup.other_precision if spared else setup.precision


def weight_bytes(setup: Setup) -> float:
    model = setup.model
    bits = looked_up_numbers(model, setup.tp) * setup.other_precision.bits + norm_numbers(model) * 16
    for matrix in matrices(model, setup.tp):
        bits += numbers_in(matrix, model.experts) * precision_of(setup, matrix).bits
    return bits / 8


def cached_token_bytes(setup: Setup) -> float:
    """In one layer."""
    return cached_numbers(setup.model, setup.tp) * setup.kv_precision.bits / 8


def _cache_bytes(setup: Setup) -> float:
    """Each request has room for its whole length, so none is ever evicted."""
    model = setup.model
    length = setup.input_len + setup.output_len
    tokens = (model.layers - model.sliding_layers) * length + model.sliding_layers * min(length, model.window)
    return setup.batch * tokens * cached_token_bytes(setup)


def _activation_bytes(setup: Setup) -> float:
    """Two copies of the largest step's residual stream and widest matmul, and each request's logits."""
    model = setup.model
    tokens = max(setup.batch, min(setup.batch * (setup.input_len + setup.output_len), setup.efficiency.prefill_chunk))
    widest = max(
        [
            (matrix.inputs + matrix.outputs) * (model.active_experts if matrix.role == "experts" else 1)
            for matrix in matrices(model, setup.tp)
            if matrix.role != "head"
        ]
    )
    return 2 * tokens * (model.hidden + widest) * ACTIVATION_BYTES + setup.batch * model.vocabulary * LOGIT_BYTES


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


def fits(setup: Setup) -> bool:
    needed = memory(setup)
    return needed.total <= needed.capacity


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
