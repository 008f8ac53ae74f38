"""What would help. Each piece of advice is a change that was estimated in its turn."""

from __future__ import annotations

from dataclasses import dataclass, replace

from despina.estimate.formulas.memory import fits, largest_batch, largest_context
from despina.estimate.formulas.outcome import MAX_GPUS, outcome, possible_tps, rungs, with_weights
from despina.estimate.formulas.units import counted, figure, rounded
from despina.estimate.gpus import GPUS
from despina.estimate.precisions import FP8
from despina.estimate.records import Outcome, Precision, Setup, Verdict

WORTHWHILE_GAIN = 1.05
NVLINK = GPUS["h100"].link
WITH_NVLINK = [gpu for gpu in GPUS.values() if gpu.link != gpu.pcie]


@dataclass(frozen=True, kw_only=True)
class Change:
    words: str
    setup: Setup
    copies: int = 1


def _other_weights(setup: Setup, precision: Precision) -> Change:
    other = with_weights(setup, precision)
    cache = "" if other.kv_precision.name == setup.kv_precision.name else f" and {other.kv_precision.label} cache"
    return Change(words=f"{precision.label} weights{cache}", setup=other)


def _other_formats(setup: Setup) -> list[Change]:
    """Wider weights too: they may run at a higher rate than narrow ones that the GPU must widen."""
    others = [precision for precision in rungs(setup.precision) if precision.name != setup.precision.name]
    changes = [_other_weights(setup, precision) for precision in others]
    if setup.kv_precision.bits > FP8.bits:
        changes.append(Change(words="An FP8 cache", setup=replace(setup, kv_precision=FP8)))
    return changes


def _shortened(setup: Setup, context: int) -> str:
    """The lengths to ask for, to stay within a context. The input gives way first."""
    if context > setup.output_len:
        return f"An input length of {rounded(context - setup.output_len, 0)}"
    kept = min(setup.input_len, context // 2)
    output = f"output length of {rounded(context - kept, 0)}"
    return f"An {output}" if kept == setup.input_len else f"An input length of {rounded(kept, 0)} with an {output}"


def _ways_to_shorten(setup: Setup) -> list[str]:
    context = largest_context(setup)
    if context == setup.model.max_context:
        return [f"{_shortened(setup, context)} fits."]
    allowed = f"{_shortened(setup, setup.model.max_context)} is allowed, but needs more memory."
    return [f"{_shortened(setup, context)} fits, at this batch.", allowed] if context > 1 else [allowed]


def _ways_to_fit(setup: Setup) -> list[str]:
    ways = []
    if largest_batch(setup) > 0:
        ways.append(f"A batch of {rounded(largest_batch(setup), 0)} fits.")
    if largest_context(setup) > 1:
        ways.append(f"{_shortened(setup, largest_context(setup))} fits, at this batch.")
    # A narrower format is worth naming if it needs no more GPUs, or at least fewer than the formats before it.
    narrower = [change for change in _other_formats(setup) if change.setup.precision.bits <= setup.precision.bits]
    fewest = MAX_GPUS + 1
    for change in [Change(words="", setup=setup), *narrower]:
        tps = [tp for tp in possible_tps(setup.model, MAX_GPUS) if setup.tp < tp < fewest]
        enough = [tp for tp in [setup.tp, *tps] if fits(replace(change.setup, tp=tp))]
        if enough:
            fewest = enough[0]
            gpus = "" if fewest == setup.tp else counted(fewest, "GPU")
            rate = outcome(replace(change.setup, tp=fewest)).output_tokens_per_s
            who = " on ".join([words for words in [change.words, gpus] if words])
            ways.append(f"{who} would fit, and give {figure(rate)} tokens/s.")
    return ways or [f"No precision fits this on up to {MAX_GPUS} GPUs. Try a larger GPU, or fewer or shorter requests."]


def _regrouped(setup: Setup) -> list[Change]:
    """The same GPUs and the same requests, in smaller groups that need not talk to each other."""
    changes = []
    for tp in possible_tps(setup.model, setup.tp - 1):
        copies = setup.tp // tp
        if setup.tp % tp == 0 and (setup.fill_memory or setup.batch % copies == 0):
            group = replace(setup, tp=tp, batch=max(1, setup.batch // copies))
            each = "" if setup.fill_memory else f", each with a batch of {rounded(group.batch, 0)},"
            changes.append(Change(words=f"{copies} replicas of {counted(tp, 'GPU')}{each}", setup=group, copies=copies))
    return [max(changes, key=_throughput)] if changes else []


def _throughput(change: Change) -> float:
    return change.copies * outcome(change.setup).output_tokens_per_s


def _with_nvlink(setup: Setup) -> Change:
    """The card's own, where it has one that is not in use."""
    own = [gpu.link for gpu in WITH_NVLINK if gpu.name == setup.gpu.name]
    linked = replace(setup, gpu=replace(setup.gpu, link=own[0] if own else NVLINK))
    return Change(words="NVLink" if own else f"Cards with {NVLINK.gb_per_s} GB/s NVLink", setup=linked)


def _ways_to_speed_up(setup: Setup, verdict: Verdict, now: float) -> list[str]:
    changes = [*_other_formats(setup), *_regrouped(setup)]
    batch = min(largest_batch(setup), max(8, 4 * setup.batch))
    if batch > setup.batch:
        changes.append(Change(words=f"A batch of {rounded(batch, 0)}", setup=replace(setup, batch=batch)))
    larger = [tp for tp in possible_tps(setup.model, MAX_GPUS) if tp > setup.tp]
    if larger:
        changes.append(Change(words=counted(larger[0], "GPU"), setup=replace(setup, tp=larger[0])))
    if verdict == "communication-bound":
        changes.append(_with_nvlink(setup))
        changes.append(Change(words="The faster of ring and tree", setup=replace(setup, all_reduce="auto")))
    return [
        f"{change.words} would give {figure(_throughput(change))} tokens/s ({rounded(_throughput(change) / now, 2)}x)."
        for change in sorted(changes, key=lambda change: -_throughput(change))
        if _throughput(change) >= WORTHWHILE_GAIN * now
    ]


def advice(setup: Setup, now: Outcome) -> list[str]:
    if now.verdict == "too long":
        return _ways_to_shorten(setup)
    if now.verdict == "out of VRAM":
        return _ways_to_fit(setup)
    return _ways_to_speed_up(setup, now.verdict, now.output_tokens_per_s)
