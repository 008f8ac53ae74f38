"""Findings as text: a card for a kernel that was compiled once, and a table for several targets or candidates."""

from __future__ import annotations

import itertools
import linecache
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from despina.explain.findings import Failure, Kernel, Memory, Remark, TargetFindings

_BAR_WIDTH = 32
_SHORT_BAR_WIDTH = 10
_IN_ASCII = str.maketrans("█░·…", "#-.~")
_OWNER_COLOURS = ("cyan", "magenta", "blue", "green", "yellow")
_NOTE_COLOURS = {"chosen": "cyan", "emulated": "magenta", "spilled": "red", "slowed": "red"}
_GROUP_LABELS = {"shared": "on chip"}
_COLUMNS = ("shared memory", "tensor", "registers", "warps/SM", "matrix", "loads")


class _Row(NamedTuple):
    target: str
    kernel: Kernel


def show(console: Console, findings: Sequence[TargetFindings], full: bool) -> None:
    """With `full` every compilation gets its card."""
    launches: dict[str, list[_Row]] = defaultdict(list)
    for target in findings:
        for kernel in target.kernels:
            # A candidate may set the block shape of a descriptor.
            types = [text.partition("[")[0] for text in kernel.types.values()] if kernel.candidate else kernel.types
            specialisation = types, kernel.constants, kernel.unaligned, kernel.candidate is None
            launches[repr((kernel.name, kernel.file, kernel.line, specialisation))].append(_Row(target.target, kernel))
    for rows in launches.values():
        _print(console, _heading(rows[0].kernel))
        for part in map(_card, rows) if full or len(rows) == 1 else _comparison(rows):
            _print(console, Padding(part, (0, 0, 1, 2), expand=False))
        for row in rows:
            _dump(console, row)
    for line in _verdict(findings):
        console.print(line, soft_wrap=True)


def _print(console: Console, part: RenderableType) -> None:
    """Without the spaces that tables pad their lines with."""
    for segments in console.render_lines(part, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        if console.options.ascii_only:
            line.plain = line.plain.translate(_IN_ASCII)
        console.print(line, soft_wrap=True)


def _place(file: str, line: int) -> str:
    inside = file.startswith(os.getcwd() + os.sep)
    return f"{os.path.relpath(file) if inside else file}:{line}"


def _settings(values: Mapping[str, str] | None) -> str:
    return " ".join(f"{name}={value}" for name, value in (values or {}).items())


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _heading(kernel: Kernel) -> RenderableType:
    by_type = itertools.groupby(kernel.types, key=kernel.types.__getitem__)
    types = "; ".join(f"{', '.join(names)}: {kind}" for kind, names in by_type)
    unaligned = f"not known to be multiples of 16: {', '.join(kernel.unaligned)}" if kernel.unaligned else ""
    details = [Text(text, "dim") for text in (types, unaligned, _settings(kernel.constants)) if text]
    title = Text.assemble((kernel.name, "bold"), "  ", (_place(kernel.file, kernel.line), "dim"))
    return Group(title, Padding(Group(*details), (0, 0, 1, 2), expand=False))


def _bar(start: int, size: int, limit: int, width: int, style: str, empty: str = "░") -> Text:
    """Whatever is there at all gets a cell."""
    first = min(width - 1, round(start * width / limit))
    cells = min(width - first, max(int(size > 0), round((start + size) * width / limit) - first))
    return Text.assemble((empty * first, "dim"), ("█" * cells, style), (empty * (width - first - cells), "dim"))


def _bytes(size: int) -> str:
    return f"{size} B" if size < 1024 else f"{size / 1024:.1f}".removesuffix(".0") + " KiB"


def _ledger(memory: Memory, in_columns: bool) -> Table:
    """The total against the limit, and under it where each owner lies. Owners overlap if their lifetimes do not."""

    def amount(size: int) -> str:
        return _counted(size, "column") if in_columns else _bytes(size)

    table = Table.grid(padding=(0, 1))
    table.add_column(no_wrap=True, min_width=_BAR_WIDTH)
    table.add_column(justify="right", no_wrap=True)
    table.add_column()
    total = Text(f"of {amount(memory.limit)} ({memory.used / memory.limit:.0%})")
    table.add_row(_bar(0, memory.used, memory.limit, _BAR_WIDTH, "bold"), amount(memory.used), total)
    for owner, colour in zip(memory.owners, itertools.cycle(_OWNER_COLOURS)):
        bar = _bar(owner.offset, owner.size, memory.limit, _BAR_WIDTH, colour, empty="·")
        table.add_row(bar, amount(owner.size), Text(owner.name))
    return table


def _card(row: _Row) -> Table:
    kernel, card = row.kernel, Table.grid(padding=(0, 2))
    card.add_column(no_wrap=True)
    card.add_column(overflow="fold")
    card.add_row(Text(row.target, "bold"), Text.assemble(_status(kernel.failure), "  ", _settings(kernel.candidate)))
    if kernel.failure:
        card.add_row("", Text(kernel.failure.message))
        return card
    assert kernel.shared_memory is not None and kernel.occupancy is not None
    card.add_row("shared memory", _ledger(kernel.shared_memory, False) if kernel.shared_memory.used else "none")
    if kernel.tensor_memory:
        card.add_row("tensor memory", _ledger(kernel.tensor_memory, True))
    if registers := kernel.registers:
        spills = f"{registers.spill_store_bytes} B spilled" if registers.spill_store_bytes else "no spills"
        card.add_row("registers", f"{registers.count} for each of {kernel.threads} threads, {spills}")
    else:
        card.add_row("registers", f"unknown without ptxas; {kernel.threads} threads")
    resident = kernel.occupancy
    card.add_row(
        "occupancy",
        f"{'' if registers else 'at most '}{_counted(resident.blocks, 'block')} on an SM, {resident.warps} of "
        f"{resident.most_warps} warps, limited by {' and '.join(resident.limited_by)}",
    )
    for group, members in itertools.groupby(kernel.instructions, key=lambda each: each.group):
        card.add_row(_GROUP_LABELS.get(group, group), ", ".join(f"{each.name} (x{each.count})" for each in members))
    for note in kernel.notes:
        card.add_row(*_note(note))
    return card


def _status(failure: Failure | None) -> Text:
    if failure is None:
        return Text("fits", "green")
    return Text("passed over", "yellow") if failure.handled else Text("CANNOT RUN", "bold red")


def _note(note: Remark, scope: str = "") -> tuple[Text, Text]:
    text = Text.assemble((f"{scope}: " if scope else "", "bold"), note.text)
    if note.file:
        text.append(f"\n{_place(note.file, note.line)}  {linecache.getline(note.file, note.line).strip()}", "dim")
    return Text(note.kind, _NOTE_COLOURS.get(note.kind, "yellow")), text


def _comparison(rows: Sequence[_Row]) -> list[Table]:
    """Candidates are numbered, so that the notes under the table can name them."""
    candidates = list(dict.fromkeys(_settings(row.kernel.candidate) for row in rows if row.kernel.candidate))
    numbers = {text: f"#{number}" for number, text in enumerate(candidates, 1)}
    labels = [f"{row.target} {numbers.get(_settings(row.kernel.candidate), '')}".strip() for row in rows]
    legend, remarks = Table.grid(padding=(0, 2)), Table.grid(padding=(0, 2))
    for text, number in numbers.items():
        legend.add_row(Text(number, "bold"), Text(text))
    cells = [_cells(row.kernel) for row in rows]
    columns = [name for name in _COLUMNS if any(name in row for row in cells)]
    table = Table("target", *columns, box=None, pad_edge=False, header_style="dim")
    for column in table.columns:
        column.no_wrap = column.header not in ("matrix", "loads")
    for label, row in zip(labels, cells):
        table.add_row(Text(label, "bold"), *(row.get(name, "") for name in columns))
    scopes: dict[tuple[str, str, str, int], dict[str, None]] = defaultdict(dict)
    refusals: dict[tuple[bool, str], list[str]] = defaultdict(list)
    for label, (target, kernel) in zip(labels, rows):
        for note in kernel.notes:
            # The table has the spills.
            if note.kind != "spilled":
                scopes[note.kind, note.text.replace(target, "the target"), note.file, note.line][label] = None
        if failure := kernel.failure:
            refusals[failure.handled, failure.summary if failure.handled else failure.message].append(label)
    remarks.add_column(no_wrap=True)
    remarks.add_column(overflow="fold")
    for fields, scope in scopes.items():
        remarks.add_row(*_note(Remark(*fields), "" if scope.keys() == set(labels) else ", ".join(scope)))
    for (handled, text), refused in refusals.items():
        status = _status(Failure("", "", "", handled=handled))
        remarks.add_row(status, Text.assemble((f"{', '.join(refused)}: ", "bold"), text))
    return [part for part in (legend, table, remarks) if part.row_count]


def _cells(kernel: Kernel) -> dict[str, Text]:
    shared, registers, resident = kernel.shared_memory, kernel.registers, kernel.occupancy
    if shared is None or resident is None:
        return {"shared memory": _status(kernel.failure)}
    bar = _bar(0, shared.used, shared.limit, _SHORT_BAR_WIDTH, "cyan")
    kibibytes = "<1" if 0 < shared.used < 1024 else round(shared.used / 1024)
    cells = {
        "shared memory": bar.append(f" {kibibytes:>3}/{shared.limit // 1024} KiB"),
        "registers": Text(str(registers.count) if registers else "?"),
        "warps/SM": Text(f"{'' if registers else '<='}{resident.warps}/{resident.most_warps}"),
    }
    if registers and registers.spill_store_bytes:
        cells["registers"].append(f" +{registers.spill_store_bytes} B spilled", "red")
    if kernel.tensor_memory:
        cells["tensor"] = Text(f"{kernel.tensor_memory.used}/{kernel.tensor_memory.limit}")
    for group in ("matrix", "loads"):
        # Only a card has room for the shapes of matrix instructions.
        names = [re.sub(r" m\d+n\d+k\d+", "", each.name) for each in kernel.instructions if each.group == group]
        if names:
            cells[group] = Text(", ".join(dict.fromkeys(names)))
    return cells


def _dump(console: Console, row: _Row) -> None:
    for form, listing in (("IR", row.kernel.ir), ("PTX", row.kernel.ptx)):
        if listing:
            title = f"// {form} of {row.kernel.name} for {row.target} {_settings(row.kernel.candidate)}"
            console.out(title.strip(), style="bold", highlight=False)
            console.out(listing.rstrip() + "\n", highlight=False)


def _by_text(pairs: Iterable[tuple[str, str | None]], everywhere: int) -> Iterable[tuple[str, str]]:
    """Each distinct text, with " on" and its targets unless those are all of them."""
    targets: dict[str, list[str]] = defaultdict(list)
    for target, text in pairs:
        if text:
            targets[text].append(target)
    return [(text, "" if len(names) == everywhere else f" on {', '.join(names)}") for text, names in targets.items()]


def _verdict(findings: Sequence[TargetFindings]) -> Iterable[Text]:
    count = len(findings)
    for reason, where in _by_text(((each.target, each.not_computed) for each in findings), count):
        yield Text(f"Not all results{where} were computed or checked: {reason}.", "dim")
    if unassembled := [each.target for each in findings if any(k.threads and not k.registers for k in each.kernels)]:
        yield Text(
            f"No ptxas for {', '.join(unassembled)} was found, so the PTX is unchecked and registers are unknown. "
            "`pip install nvidia-cuda-nvcc` provides one.",
            "yellow",
        )
    for reason, where in _by_text(((each.target, each.stopped) for each in findings), count):
        yield Text(f"The program stopped early{where}, so later launches are missing: {reason}", "bold yellow")
        if any(each.not_computed and not any(k.is_fatal for k in each.kernels) for each in findings):
            yield Text("  If it needs its results, pass --compute or give it smaller sizes.", "yellow")
    if idle := [each.target for each in findings if not each.kernels and not each.stopped]:
        yield Text(f"The program launched no kernel in its own process on {', '.join(idle)}.", "bold yellow")
    refused = [(each.target, name) for each in findings for name in _names(k for k in each.kernels if k.is_fatal)]
    for name, where in _by_text(refused, everywhere=0):
        yield Text(f"`{name}` cannot run{where}.", "bold red")
    if fine := [each for each in findings if each.kernels and not any(k.is_fatal for k in each.kernels)]:
        kernels = len({(kernel.name, kernel.file, kernel.line) for each in fine for kernel in each.kernels})
        yield Text(f"{_counted(kernels, 'kernel')} can run on {', '.join(each.target for each in fine)}.", "green")


def _names(kernels: Iterable[Kernel]) -> Iterable[str]:
    return dict.fromkeys(kernel.name for kernel in kernels)
