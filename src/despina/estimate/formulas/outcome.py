"""A setup's verdict and throughput, and those of its neighbours."""

from __future__ import annotations

from dataclasses import replace

from despina.estimate.formulas.memory import fits, is_too_long, weight_bytes, with_batch_settled
from despina.estimate.formulas.shapes import splits_over
from despina.estimate.formulas.timing import timing
from despina.estimate.precisions import LADDER, PRECISIONS
from despina.estimate.records import Model, Outcome, Precision, Setup, Timing, Verdict

MAX_GPUS = 64


def _verdict(setup: Setup, times: Timing | None) -> Verdict:
    if times is None:
        return "too long" if is_too_long(setup) else "out of VRAM"
    if times.communication_share > max(times.prefill_share, times.decode_share):
        return "communication-bound"
    return "prefill-bound" if times.prefill_share > times.decode_share else "decode-bound"


def outcome(setup: Setup) -> Outcome:
    setup = with_batch_settled(setup)
    times = timing(setup) if fits(setup) else None
    return Outcome(
        verdict=_verdict(setup, times),
        output_tokens_per_s=setup.batch * setup.output_len / times.total_s if times else 0,
        communication_share=times.communication_share if times else 0,
        precision=setup.precision.name,
        tp=setup.tp,
        batch=setup.batch,
        weights=weight_bytes(setup),
    )


def usual_cache(model: Model, precision: Precision) -> Precision:
    """The checkpoint's own for its own precision, or else what checkpoints of that precision usually have."""
    own = model.kv_precision if precision.name == model.precision else ""
    return PRECISIONS[own or precision.kv_precision]


def with_weights(setup: Setup, precision: Precision) -> Setup:
    cache = usual_cache(setup.model, precision) if setup.cache_follows_weights else setup.kv_precision
    return replace(setup, precision=precision, kv_precision=cache)


def possible_tps(model: Model, most: int) -> list[int]:
    return [tp for tp in range(1, min(most, model.heads) + 1) if splits_over(model, tp)]


def by_tp(setup: Setup) -> list[Outcome]:
    """Up to two nodes, or twice as far as was asked."""
    most = max(2 * setup.gpu.per_node, 4, 2 * setup.tp)
    return [outcome(replace(setup, tp=tp)) for tp in possible_tps(setup.model, most)]


def rungs(chosen: Precision) -> list[Precision]:
    """16, 8 and 4 bits, with the chosen format standing for its own width."""
    return [chosen if chosen.bits // 4 == rung.bits // 4 else rung for rung in LADDER]


def by_precision(setup: Setup) -> list[Outcome]:
    return [outcome(with_weights(setup, precision)) for precision in rungs(setup.precision)]
