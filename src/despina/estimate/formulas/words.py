"""An estimate in words, for the terminal and the page alike."""

from __future__ import annotations

from despina.estimate.formulas.links import network_share, nodes, slowest_link
from despina.estimate.formulas.memory import memory, precision_of
from despina.estimate.formulas.shapes import active_parameters, attentions, matrices, parameters, recurrences
from despina.estimate.formulas.timing import rate_on
from despina.estimate.formulas.units import billions, counted, percent, rounded, size
from despina.estimate.records import Phase, Setup, Timing, Verdict, Work

# What a kind of work waits for, when memory limits it and when arithmetic does.
CAUSES = {
    "matmuls": ["reading the weights", "the arithmetic of the matmuls"],
    "experts": ["reading the experts", "the arithmetic of the experts"],
    "attention": ["reading the KV cache", "the arithmetic of attention"],
    "indexer": ["reading the indexer's keys", "the arithmetic of the indexer"],
    "recurrence": ["updating the recurrent states", "the arithmetic of the recurrences"],
    "elementwise": ["norms and activations", "norms and activations"],
    "overhead": ["launching kernels and sampling", "launching kernels and sampling"],
}


def model_line(setup: Setup) -> str:
    model = setup.model
    active = f" ({billions(active_parameters(model))} active)" if model.experts else ""
    weights = f"{setup.precision.label} {'experts' if model.only_experts_quantized else 'weights'}"
    return f"{billions(parameters(model))} parameters{active}, {weights}, {setup.kv_precision.label} cache"


def work_line(setup: Setup) -> str:
    lengths = f"{counted(setup.input_len, 'token')} in and {rounded(setup.output_len, 0)} out"
    return f"{counted(setup.batch, 'request')}{' at once' if setup.batch > 1 else ''}, with {lengths}"


def _largest_first(phase: Phase) -> list[Work]:
    return sorted([work for work in phase.work if work.name != "all-reduce"], key=lambda work: -work.seconds)


def _share(phase: Phase, work: Work) -> float:
    return work.seconds / sum([other.seconds for other in _largest_first(phase)])


def phase_line(phase: Phase) -> str:
    large = [work for work in _largest_first(phase) if _share(phase, work) >= 0.1]
    return ", ".join([f"{work.name} {percent(_share(phase, work))}" for work in large])


def _has_two_links(setup: Setup) -> bool:
    return 1 < nodes(setup) < setup.tp


def all_reduce_line(setup: Setup, times: Timing) -> str:
    algorithm = times.prefill.all_reduce
    if times.decode.steps and times.decode.all_reduce != algorithm:
        algorithm = f"{algorithm} in prefill and {times.decode.all_reduce} in decoding"
    return f"{algorithm}, {'mostly ' if _has_two_links(setup) else ''}over {slowest_link(setup, times).label}"


def _main_cause(phase: Phase) -> str:
    largest = _largest_first(phase)[0]
    computing = 2 * largest.compute_s * largest.compute_s > largest.seconds * largest.seconds
    return f"{percent(_share(phase, largest))} of that is {CAUSES[largest.name][1 if computing else 0]}"


def _blamed_link(setup: Setup, times: Timing) -> str:
    link = slowest_link(setup, times).label
    takes = f"takes {percent(times.communication_share)} of the time"
    if not _has_two_links(setup):
        return f"All-reduce over {link} {takes}."
    share = max(network_share(times), 1 - network_share(times))
    return f"All-reduce {takes}, and {percent(share)} of that is over {link}."


def summary(setup: Setup, verdict: Verdict, times: Timing | None) -> str:
    if verdict == "too long":
        length = counted(setup.input_len + setup.output_len, "token")
        return f"Input and output make {length}, and the model allows {rounded(setup.model.max_context, 0)}."
    if times is None:
        needed = memory(setup)
        short = f"{'Each' if setup.tp > 1 else 'The'} GPU is {size(needed.total - needed.capacity)} short"
        return f"{short}. The weights take {size(needed.weights)}, and the KV cache {size(needed.kv_cache)}."
    if verdict == "communication-bound":
        return _blamed_link(setup, times)
    if verdict == "prefill-bound":
        return f"Prefill takes {percent(times.prefill_share)} of the time, and {_main_cause(times.prefill)}."
    return f"Decoding takes {percent(times.decode_share)} of the time, and {_main_cause(times.decode)}."


def _mixed_in(setup: Setup) -> list[str]:
    """The labels of what a checkpoint holds in other formats than its main one."""
    labels: list[str] = []
    for matrix in matrices(setup.model, 1):
        label = precision_of(setup, matrix).label
        if matrix.stored and label != setup.precision.label and not [seen for seen in labels if seen == label]:
            labels.append(label)
    return labels


def notes(setup: Setup) -> list[str]:
    """What the reader might not expect."""
    model = setup.model
    precision = setup.precision
    found = [*model.notes]
    if rate_on(setup.gpu, precision) != precision.rate:
        found.append(f"This GPU cannot multiply {precision.label}, which saves memory but runs at the BF16 rate.")
    if _mixed_in(setup):
        found.append(f"The checkpoint mixes formats, so some weights are in {' and '.join(_mixed_in(setup))}.")
    if recurrences(model):
        found.append("The KV cache includes each request's recurrent states, which do not grow with its length.")
    fewest = min([setup.tp, *[layer.kv_heads for layer in attentions(model)]])
    if setup.tp > 1 and model.kv_rank:
        found.append("Tensor parallelism copies a latent cache to every GPU, instead of dividing it.")
    elif setup.tp > fewest:
        found.append(f"With {counted(fewest, 'KV head')}, more GPUs than that copy the cache.")
    if nodes(setup) > 1:
        found.append(f"The GPUs span {nodes(setup)} machines, joined by {setup.gpu.network.label}.")
    return found
