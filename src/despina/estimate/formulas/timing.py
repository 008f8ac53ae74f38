"""The time of a step: the sum of its kernels, each under the roofline."""

from __future__ import annotations

from dataclasses import replace
from math import ceil, sqrt

from despina.estimate.formulas.links import algorithm_for, all_reduce_s, network_s
from despina.estimate.formulas.memory import (
    ACTIVATION_BYTES,
    entry_bytes,
    index_bytes,
    precision_of,
    state_bytes,
    state_numbers,
)
from despina.estimate.formulas.shapes import (
    attentions,
    cached_numbers,
    convolved_numbers,
    feed_forwards,
    matrices,
    numbers_in,
    recurrences,
    sublayers,
)
from despina.estimate.records import Attention, Gpu, Matrix, Phase, Precision, Rate, Recurrence, Setup, Timing, Work

# Prefill runs a recurrence as matmuls over chunks of this many tokens.
RECURRENCE_CHUNK = 64
SCORE_BYTES = 4


def rate_on(gpu: Gpu, precision: Precision) -> Rate:
    return precision.rate if gpu.tflops[precision.needs] and gpu.tflops[precision.rate] else "bf16"


def _kernel(setup: Setup, name: str, moved: float, flops: float, tflops: float) -> Work:
    """Memory and arithmetic overlap, but least well where they take equally long: the roofline's corner is round."""
    memory_s = moved / (setup.gpu.gb_per_s * 1e9 * setup.efficiency.bandwidth)
    compute_s = flops / (tflops * 1e12)
    seconds = sqrt(memory_s * memory_s + compute_s * compute_s)
    return Work(name=name, seconds=seconds, bytes=moved, flops=flops, compute_s=compute_s)


def _together(name: str, parts: list[Work]) -> Work:
    return Work(
        name=name,
        seconds=sum([part.seconds for part in parts]),
        bytes=sum([part.bytes for part in parts]),
        flops=sum([part.flops for part in parts]),
        compute_s=sum([part.compute_s for part in parts]),
    )


def experts_touched(experts: int, active: int, tokens: float) -> float:
    """The expected number in a layer, if the router favours none."""
    return experts * (1 - (1 - active / experts) ** tokens)


def _matmul(setup: Setup, matrix: Matrix, tokens: float) -> Work:
    routed = matrix.role == "experts"
    precision = precision_of(setup, matrix)
    rows = tokens * matrix.active_experts
    weights = numbers_in(matrix, experts_touched(matrix.experts, matrix.active_experts, tokens)) * precision.bits / 8
    activations = matrix.count * rows * (matrix.inputs + matrix.outputs) * ACTIVATION_BYTES
    efficiency = setup.efficiency.expert_tensor_cores if routed else setup.efficiency.tensor_cores
    tflops = setup.gpu.tflops[rate_on(setup.gpu, precision)] * efficiency
    return _kernel(setup, matrix.role, weights + activations, 2 * rows * numbers_in(matrix, 1), tflops)


def _elementwise(setup: Setup, tokens: float) -> Work:
    """Each sublayer's norm, which reads and writes both the residual and its input on every GPU; the activation; and
    sending tokens to experts and back.
    """
    model = setup.model
    numbers: float = sublayers(model) * (2 * model.residual_streams + 2) * model.hidden
    for layer in feed_forwards(model):
        activated = (layer.width + layer.active_experts * layer.expert_width) / setup.tp * (3 if layer.gated else 2)
        numbers += layer.count * (activated + 2 * layer.active_experts * (layer.latent or model.hidden))
    return _kernel(setup, "elementwise", tokens * numbers * ACTIVATION_BYTES, 0, 1)


def mean_keys(first: int, last: int, window: int) -> float:
    """Over queries that have `first` to `last` keys before and at them, and see at most `window`."""
    widest = max(first - 1, min(last, window))
    growing = (widest - first + 1) * (first + widest) / 2
    return (growing + (last - widest) * window) / (last - first + 1)


def _entries_seen(layer: Attention, first: int, last: int) -> float:
    """By an average query."""
    if not layer.compression:
        return mean_keys(first, last, min(layer.window or last, layer.selected or last))
    pooled = mean_keys(first, last, layer.selected * layer.compression or last) / layer.compression
    return mean_keys(first, last, layer.window) + pooled


def _attention(setup: Setup, tokens: float, first: int, last: int, decoding: bool) -> Work:
    """Decoding reads all that it sees for each token. In prefill, a request's tokens share what they read."""
    sharing = 1 if decoding else min(setup.input_len, setup.efficiency.prefill_chunk)
    moved = 0.0
    flops = 0.0
    for layer in attentions(setup.model):
        heads = layer.heads / setup.tp
        seen = _entries_seen(layer, first, last)
        # In decoding, and wherever each query has keys of its own, latent attention absorbs its projections into the
        # queries, which then meet the latent itself.
        absorbed = layer.kv_rank and (decoding or 0 < layer.selected < last)
        width = cached_numbers(layer, setup.tp) + layer.kv_rank if absorbed else layer.key_dim + layer.value_dim
        read = seen if decoding else 1 + seen / sharing
        moved += layer.count * tokens * (read * entry_bytes(setup, layer) + heads * width * ACTIVATION_BYTES)
        flops += layer.count * 2 * tokens * seen * heads * width
    return _kernel(setup, "attention", moved, flops, setup.gpu.tflops["bf16"] * setup.efficiency.tensor_cores)


def _indexer(setup: Setup, layer: Attention, tokens: float, context: float, decoding: bool) -> Work:
    """Every GPU scores every entry of the context, so this is the part of sparse attention that grows with it."""
    sharing = 1 if decoding else min(setup.input_len, setup.efficiency.prefill_chunk)
    scores = context / (layer.compression or 1) if layer.index_heads else 0
    # Scores are written, and read again to choose the best.
    moved = layer.count * tokens * (context / sharing * index_bytes(layer) + 2 * scores * SCORE_BYTES)
    flops = layer.count * 2 * tokens * scores * layer.index_heads * layer.index_dim
    tflops = (layer.index_bits == 8 and setup.gpu.tflops["fp8"]) or setup.gpu.tflops["bf16"]
    return _kernel(setup, "indexer", moved, flops, tflops * setup.efficiency.tensor_cores)


def _recurrence(setup: Setup, layer: Recurrence, tokens: float, decoding: bool) -> Work:
    """The state is read and written once for each chunk, which in decoding is one token."""
    chunk = 1 if decoding else min(setup.input_len, RECURRENCE_CHUNK)
    heads = layer.heads / setup.tp
    # The convolution reads and writes its numbers and the scan reads them; the gated norm follows the scan.
    streamed = 3 * convolved_numbers(layer, setup.tp) + 4 * heads * layer.value_dim
    moved = 2 * state_bytes(layer, setup.tp) / chunk + streamed * ACTIVATION_BYTES
    # The state is corrected, updated and queried, and a chunk attends to itself.
    flops = 6 * state_numbers(layer, setup.tp) + 2 * chunk * heads * (layer.key_dim + layer.value_dim)
    tflops = setup.gpu.tflops["bf16"] * setup.efficiency.tensor_cores
    return _kernel(setup, "recurrence", layer.count * tokens * moved, layer.count * tokens * flops, tflops)


def _mixing(setup: Setup, tokens: float, first: int, last: int, decoding: bool) -> list[Work]:
    """The work between tokens, for those at positions `first` to `last`."""
    model = setup.model
    context = (first + last) / 2
    return [
        _attention(setup, tokens, first, last, decoding),
        _together("indexer", [_indexer(setup, layer, tokens, context, decoding) for layer in attentions(model)]),
        _together("recurrence", [_recurrence(setup, layer, tokens, decoding) for layer in recurrences(model)]),
    ]


def _phase(setup: Setup, steps: int, tokens: float, sampled: float, mixing: list[Work]) -> Phase:
    """Each step takes `tokens` through the layers, and `sampled` of them through the head."""
    model = setup.model
    matmuls = [
        _matmul(setup, matrix, sampled if matrix.role == "head" else tokens) for matrix in matrices(model, setup.tp)
    ]
    # One after the embedding, and one after each sublayer. Activations stay in 16 bits.
    size = tokens * model.hidden * ACTIVATION_BYTES
    algorithm = algorithm_for(setup, size)
    communication_s = (sublayers(model) + 1) * all_reduce_s(setup, algorithm, size)
    fixed_s = sublayers(model) / 2 * setup.efficiency.layer_s
    work = [
        _together("matmuls", [part for part in matmuls if part.name != "experts"]),
        _together("experts", [part for part in matmuls if part.name == "experts"]),
        *mixing,
        _elementwise(setup, tokens),
        Work(name="all-reduce", seconds=communication_s),
        Work(name="overhead", seconds=fixed_s + sampled * setup.efficiency.token_s),
    ]
    step_s = sum([part.seconds for part in work])
    return Phase(
        steps=steps,
        step_s=step_s,
        total_s=steps * step_s,
        communication_s=steps * communication_s,
        network_s=steps * (sublayers(model) + 1) * network_s(setup, algorithm, size),
        all_reduce=algorithm,
        work=[part for part in work if part.seconds > 0],
    )


def _prefill(setup: Setup) -> Phase:
    steps = ceil(setup.batch * setup.input_len / setup.efficiency.prefill_chunk)
    tokens = setup.batch * setup.input_len / steps
    return _phase(setup, steps, tokens, setup.batch / steps, _mixing(setup, tokens, 1, setup.input_len, False))


def _decode(setup: Setup) -> Phase:
    """Prefill gives the first token, so there is one step fewer than there are tokens."""
    steps = setup.output_len - 1
    mixing = _mixing(setup, setup.batch, setup.input_len + 1, setup.input_len + max(1, steps), True)
    return _phase(setup, steps, setup.batch, setup.batch, mixing)


def timing(setup: Setup) -> Timing:
    prefill = _prefill(setup)
    decode = _decode(setup)
    total_s = prefill.total_s + decode.total_s
    return Timing(
        first_token_s=prefill.total_s,
        first_token_alone_s=_prefill(replace(setup, batch=1)).total_s,
        per_token_s=decode.step_s,
        total_s=total_s,
        prefill_share=(prefill.total_s - prefill.communication_s) / total_s,
        decode_share=(decode.total_s - decode.communication_s) / total_s,
        communication_share=(prefill.communication_s + decode.communication_s) / total_s,
        prefill=prefill,
        decode=decode,
    )
