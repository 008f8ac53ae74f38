"""Benchmark sweeps, printed as tables. pandas and Matplotlib are needed only for data frames and plots."""

from __future__ import annotations

import csv
import functools
import html
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from despina.runtime.errors import ArgumentError, warn


@dataclass
class Benchmark:
    """A function is called for each of `x_vals` and each of `line_vals`. A lone x value goes to all of `x_names`."""

    x_names: Sequence[str]
    x_vals: Iterable[Any]
    line_arg: str
    line_vals: Sequence[Any]
    line_names: Sequence[str]
    plot_name: str
    args: dict[str, Any]
    xlabel: str = ""
    ylabel: str = ""
    x_log: bool = False
    y_log: bool = False
    styles: Sequence[tuple[str, str]] | None = None


class _Row(NamedTuple):
    """Each of `lines` is a value, followed by its two bounds if it has them."""

    point: list[Any]
    lines: list[tuple[Any, ...]]


class Mark:
    """What `perf_report` makes of a function."""

    def __init__(self, fn: Callable[..., Any], benchmarks: Benchmark | Sequence[Benchmark]) -> None:
        self.fn, self.benchmarks = fn, benchmarks

    def run(
        self,
        show_plots: bool = False,
        print_data: bool = False,
        save_path: str = "",
        return_df: bool = False,
        diff_col: bool = False,
        save_precision: int = 6,
        **kwargs: Any,
    ) -> Any:
        benchmarks = [self.benchmarks] if isinstance(self.benchmarks, Benchmark) else self.benchmarks
        tables = []
        if save_path:
            os.makedirs(save_path, exist_ok=True)
        for benchmark in benchmarks:
            rows = [self._measure(benchmark, point, kwargs) for point in benchmark.x_vals]
            tables.append(table := _table(benchmark, rows, diff_col))
            if print_data:
                print(f"{benchmark.plot_name}:\n{_format(table)}")
            if save_path:
                with open(os.path.join(save_path, f"{benchmark.plot_name}.csv"), "w", newline="") as file:
                    csv.writer(file).writerows(_cells(table, save_precision))
            if benchmark.plot_name and (show_plots or save_path):
                _plot(benchmark, rows, show_plots, save_path)
        if save_path:
            with open(os.path.join(save_path, "results.html"), "w") as page:
                page.writelines(f'<img src="{html.escape(item.plot_name)}.png">\n' for item in benchmarks)
        if not return_df:
            return None
        import pandas

        frames = [pandas.DataFrame(body, columns=header) for header, *body in tables]
        return frames[0] if isinstance(self.benchmarks, Benchmark) else frames

    def _measure(self, benchmark: Benchmark, point: Any, extra: dict[str, Any]) -> _Row:
        values = list(point) if isinstance(point, (list, tuple)) else [point] * len(benchmark.x_names)
        if len(values) != len(benchmark.x_names):
            raise ArgumentError(f"each of x_vals needs a value for each of {benchmark.x_names}, and {point} has not")
        keywords = {**dict(zip(benchmark.x_names, values)), **benchmark.args, **extra}
        results = [self.fn(**keywords, **{benchmark.line_arg: line}) for line in benchmark.line_vals]
        return _Row(values, [tuple(item) if isinstance(item, (list, tuple)) else (item,) for item in results])


def perf_report(benchmarks: Benchmark | Sequence[Benchmark]) -> Callable[[Callable[..., Any]], Mark]:
    """Decorate a function that returns a figure, or a figure and its two bounds. `.run()` then sweeps it."""
    return functools.partial(Mark, benchmarks=benchmarks)


def _table(benchmark: Benchmark, rows: Sequence[_Row], with_difference: bool) -> list[list[Any]]:
    unit = f" ({benchmark.ylabel})" if benchmark.ylabel else ""
    header = [*benchmark.x_names, *(name + unit for name in benchmark.line_names)]
    body = [[*row.point, *(line[0] for line in row.lines)] for row in rows]
    if with_difference and len(benchmark.line_vals) == 2:
        return [[*header, "Diff"], *([*cells, cells[-1] - cells[-2]] for cells in body)]
    return [header, *body]


def _cells(table: Sequence[Sequence[Any]], precision: int) -> list[list[str]]:
    return [[f"{cell:.{precision}f}" if isinstance(cell, float) else str(cell) for cell in row] for row in table]


def _format(table: Sequence[Sequence[Any]]) -> str:
    cells = _cells(table, 6)
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in cells)


def _plot(benchmark: Benchmark, rows: Sequence[_Row], show: bool, save_path: str) -> None:
    try:
        from matplotlib import pyplot
    except ImportError:
        warn(f"`{benchmark.plot_name}` is not plotted; install matplotlib for that")
        return
    figure, axes = pyplot.subplots()
    points = [row.point[0] for row in rows]
    for index, name in enumerate(benchmark.line_names):
        color, style = benchmark.styles[index] if benchmark.styles else (None, None)
        values, *bounds = zip(*(row.lines[index] for row in rows))
        axes.plot(points, values, label=name, color=color, linestyle=style)
        if len(bounds) == 2:
            axes.fill_between(points, *bounds, color=color, alpha=0.15)
    axes.set(xlabel=benchmark.xlabel or benchmark.x_names[0], xscale="log" if benchmark.x_log else "linear")
    axes.set(ylabel=benchmark.ylabel, yscale="log" if benchmark.y_log else "linear")
    axes.legend()
    if save_path:
        figure.savefig(os.path.join(save_path, f"{benchmark.plot_name}.png"))
    if show:
        pyplot.show()
