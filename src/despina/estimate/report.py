"""An estimate, for the terminal."""

from __future__ import annotations

from collections.abc import Sequence

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from despina.estimate.formulas.units import counted, duration, figure, percent, size
from despina.estimate.formulas.words import all_reduce_line, model_line, phase_line, work_line
from despina.estimate.precisions import PRECISIONS
from despina.estimate.records import Estimate, Outcome, Setup, Timing

_BAR_WIDTH = 48
_SHORT_BAR_WIDTH = 16
_IN_ASCII = str.maketrans("█▓▒░·", "#=+-.")
_VERDICT_STYLES = {
    "decode-bound": "cyan",
    "prefill-bound": "blue",
    "communication-bound": "magenta",
    "out of VRAM": "red",
    "too long": "red",
}

# A part of a whole: its name, its amount, and the character and the style that draw it.
_Part = tuple[str, float, str, str]


def _printable(text: str) -> str:
    """A name from a config is text, and never an instruction to the terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)


def _grid(*justify: str) -> Table:
    grid = Table.grid(padding=(0, 2))
    for side in justify:
        grid.add_column(justify="right" if side == "right" else "left", overflow="fold")
    return grid


def _bar(parts: Sequence[_Part], whole: float) -> Text:
    bar, reached = Text(), 0.0
    for _, amount, character, style in parts:
        reached += amount
        bar.append(character * (round(_BAR_WIDTH * reached / whole) - len(bar)), style)
    bar.append("·" * (_BAR_WIDTH - len(bar)), "dim")
    return bar


def _key(part: _Part) -> Text:
    name, _, character, style = part
    return Text.assemble((character, style), " ", name)


def _speed(result: Estimate, times: Timing) -> Table:
    setup, rate = result.setup, result.output_tokens_per_s
    each = f", {figure(rate / setup.tp)} for each GPU" if setup.tp > 1 else ""
    alone = f"for the whole batch, {duration(times.first_token_alone_s)} for a request alone" if setup.batch > 1 else ""
    grid = _grid("left", "left", "left")
    for name, value, remark in (
        ("throughput", f"{figure(rate)} tokens/s", f"prefill included{each}"),
        ("first token", duration(times.first_token_s), alone),
        ("each token", duration(times.per_token_s), f"{figure(1 / times.per_token_s)} tokens/s for each request"),
    ):
        grid.add_row(name, Text(value, "bold"), Text(remark, "dim"))
    return grid


def _time(times: Timing, setup: Setup) -> list[RenderableType]:
    shares: list[_Part] = [
        ("prefill", times.prefill_share, "▓", "blue"),
        ("decode", times.decode_share, "█", "cyan"),
        ("all-reduce", times.communication_share, "▒", "magenta"),
    ]
    remarks = [phase_line(times.prefill), phase_line(times.decode), all_reduce_line(setup, times)]
    grid = _grid("left", "right", "left")
    for part, remark in zip(shares, remarks):
        if part[1]:
            grid.add_row(_key(part), percent(part[1]), Text(remark, "dim"))
    return [_bar(shares, 1), grid]


def _memory(result: Estimate) -> list[RenderableType]:
    memory, setup = result.memory, result.setup
    parts: list[_Part] = [
        ("weights", memory.weights, "█", "green"),
        ("KV cache", memory.kv_cache, "▓", "yellow"),
        ("activations", memory.activations, "▒", "cyan"),
        ("reserved", memory.reserved, "░", "dim"),
    ]
    each = f"{size(memory.kv_cache / setup.batch)} for each request"
    remarks = ["scales included" if setup.precision.bits % 4 else "", each if setup.batch > 1 else ""]
    grid = _grid("left", "right", "left")
    for part, remark in zip(parts, [*remarks, "", "driver, libraries and fragmentation"]):
        grid.add_row(_key(part), size(part[1]), Text(remark, "dim"))
    whole = max(memory.total, memory.capacity)
    bar = _bar(parts, whole)
    if memory.total > memory.capacity:
        edge = min(_BAR_WIDTH - 1, round(_BAR_WIDTH * memory.capacity / whole))
        bar = Text.assemble(bar[:edge], ("|", "bold"), (bar.plain[edge:], "red"))
    context = "the model's limit" if result.largest_context == setup.model.max_context else "at this batch"
    grid.add_row("largest batch", f"{result.largest_batch:,}", Text("requests of these lengths", "dim"))
    grid.add_row("largest context", f"{result.largest_context:,}", Text(f"tokens, {context}", "dim"))
    return [bar, grid]


def _comparison(result: Estimate, title: str, rows: Sequence[tuple[str, Outcome]]) -> Table:
    setup = result.setup
    best = max(outcome.output_tokens_per_s for outcome in (*result.by_tp, *result.by_precision))
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column(f"  {title}", min_width=11)
    for heading in ("weights", "batch", "all-reduce", "tokens/s"):
        table.add_column(heading, justify="right", min_width=8 if heading == "weights" else None)
    table.add_column()
    for name, outcome in rows:
        chosen = (outcome.tp, outcome.precision) == (setup.tp, setup.precision.name)
        cells = [f"{'>' if chosen else ' '} {name}", size(outcome.weights)]
        if rate := outcome.output_tokens_per_s:
            share = percent(outcome.communication_share) if outcome.tp > 1 else ""
            cells += [f"{outcome.batch:,}", share, figure(rate)]
            last = Text("█" * max(1, round(_SHORT_BAR_WIDTH * rate / best)), _VERDICT_STYLES[outcome.verdict])
        else:
            cells, last = [*cells, "", "", ""], Text(outcome.verdict, "red")
        table.add_row(*cells, last, style="bold" if chosen else None)
    return table


def _list(mark: str, sentences: Sequence[str]) -> Table:
    grid = Table.grid(padding=(0, 1))
    for sentence in sentences:
        grid.add_row(mark, Text(_printable(sentence)))
    return grid


def _sections(result: Estimate) -> list[tuple[Text | None, list[RenderableType]]]:
    setup, memory, times = result.setup, result.memory, result.timing
    gpus = f"{setup.tp} x {setup.gpu.label}" if setup.tp > 1 else setup.gpu.label
    verdict = Text.assemble((result.verdict, f"bold {_VERDICT_STYLES[result.verdict]}"), "  ", result.summary)
    used = f"  {size(memory.total)} of {size(memory.capacity)}{' on each GPU' if setup.tp > 1 else ''}"
    sections: list[tuple[Text | None, list[RenderableType]]] = [
        (
            Text(_printable(f"{setup.model.name} on {gpus}"), "bold"),
            [Text(model_line(setup), "dim"), Text(work_line(setup), "dim")],
        ),
        (verdict, []),
    ]
    if times:
        spent = f"  {duration(times.total_s)} for {counted(setup.batch, 'request')}"
        time = _time(times, setup)
        sections += [(None, [_speed(result, times)]), (Text.assemble(("Time", "bold"), spent), time)]
    sections.append((Text.assemble(("Memory", "bold"), used), _memory(result)))
    by_tp = [(str(outcome.tp), outcome) for outcome in result.by_tp]
    by_precision = [(PRECISIONS[outcome.precision].label, outcome) for outcome in result.by_precision]
    comparisons: list[RenderableType] = [
        _comparison(result, "GPUs", by_tp),
        Text(),
        _comparison(result, "precision", by_precision),
    ]
    sections.append((Text("Other settings", "bold"), comparisons))
    for title, sentences in {"What would help": result.advice, "Notes": result.notes}.items():
        if sentences:
            sections.append((Text(title, "bold"), [_list("-", sentences)]))
    return sections


def print_estimate(result: Estimate, console: Console) -> None:
    for index, (heading, body) in enumerate(_sections(result)):
        if index:
            console.print()
        for part in filter(None, [heading, *(Padding.indent(part, 2) for part in body)]):
            for segments in console.render_lines(part, pad=False) or [[]]:
                line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
                line.rstrip()
                if console.options.ascii_only:
                    line.plain = line.plain.translate(_IN_ASCII).encode("ascii", "replace").decode()
                console.print(line, soft_wrap=True)
