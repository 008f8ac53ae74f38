"""The results as tables for a terminal."""

from __future__ import annotations

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from despina.bench.results import Measurement, Results, is_loss

_LEGEND = "Times are in microseconds. A speed is the peer's time over Despina's, so under 1.00x (marked <) is a loss."


def print_results(results: Results, console: Console) -> None:
    console.print(Text(results.machine, style="bold"))
    console.print(_kernel_table(results))
    console.print(_host_table(results))
    console.print(Text(_LEGEND, style="dim"))
    for kernel in results.kernels:
        for compiler, found in (("Despina", kernel.despina), ("Triton", kernel.triton)):
            if found and found.problem:
                console.print(Text(f"{kernel.name} under {compiler}: {found.problem}", style="red"))


def _table(first: str, *numeric: str) -> Table:
    table = Table(box=box.SIMPLE, pad_edge=False, collapse_padding=True)
    table.add_column(first, overflow="fold")
    for title in numeric:
        table.add_column(title, justify="right", no_wrap=True)
    return table


def _kernel_table(results: Results) -> Table:
    table = _table("kernel", "Despina", "Triton", "speed", "library", "", "speed")
    for kernel in results.kernels:
        table.add_row(
            Text(kernel.name),
            _outcome(kernel.despina),
            _outcome(kernel.triton),
            _speed(kernel.against_triton),
            _time(kernel.despina.library_us),
            Text(kernel.library),
            _speed(kernel.against_library),
        )
    table.add_section()
    means = _speed(results.mean_against_triton()), _speed(results.mean_against_library())
    table.add_row("geometric mean", "", "", means[0], "", "", means[1])
    return table


def _host_table(results: Results) -> Table:
    table = _table("on the host", "Despina", "Triton", "speed")
    for cost in results.host_costs():
        times = (_time(value, f" {cost.unit}") for value in (cost.despina, cost.triton))
        table.add_row(cost.name, *times, _speed(cost.against_triton))
    return table


def _outcome(found: Measurement | None) -> Text:
    return Text("failed", style="red") if found and found.problem else _time(found.us if found else None)


def _time(value: float | None, unit: str = "") -> Text:
    return Text("-" if value is None else f"{value:.{int(value < 1000)}f}{unit}")


def _speed(value: float | None) -> Text:
    """The mark shows a loss where there is no colour."""
    if value is None:
        return Text("-")
    return Text(f"<{value:.2f}x", style="red") if is_loss(value) else Text(f"{value:.2f}x", style="green")
