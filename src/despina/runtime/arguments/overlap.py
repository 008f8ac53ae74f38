"""Tests, at each launch, the separations that a kernel was compiled under.

Arrays overlap if their storages do, whatever views of them were passed, since a kernel may step from a view into the
rest of its storage. The test is generated, so that the launcher can hold it without a call.
"""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from despina.core.overlap import Overlap, Separation, is_mixed_radix
from despina.runtime.arguments.arrays import storage_bounds
from despina.runtime.errors import GENERATED

# From a number for each parameter, the grid, and the array behind each parameter.
OverlapFinder = Callable[[Sequence[Any], Sequence[int], Sequence[Any]], tuple[Overlap, ...]]


def _share_storage(first: Any, second: Any) -> bool:
    (start, end), (other_start, other_end) = storage_bounds(first), storage_bounds(second)
    return start < other_end and other_start < end


_NAME = re.compile(r"\b[pg]\d+\b")
_REMEMBERED = 1024


def overlap_test(
    separations: Sequence[Separation], parameters: Sequence[str], grid: Sequence[str], sources: Sequence[str]
) -> tuple[list[str], dict[str, Any]]:
    """Statements that leave the fields of each `Overlap` in `overlaps`, and their scope. It is given expressions."""

    def spelled(text: str) -> str:
        return _NAME.sub(lambda name: (parameters if name[0][0] == "p" else grid)[int(name[0][1:])], text)

    scope: dict[str, Any] = {"storage_bounds": storage_bounds, "share_storage": _share_storage}
    tests = defaultdict(list)
    for first, second, test in separations:
        tests[first, second].append(test)
    lines = ["overlaps = ()"]
    for index in sorted({index for pair, texts in tests.items() if not all(texts) for index in pair}):
        lines += [
            "try:",
            f"  storage = {sources[index]}.untyped_storage()",
            f"  start{index} = storage.data_ptr()",
            f"  end{index} = start{index} + storage.nbytes()",
            f"except AttributeError: start{index}, end{index} = storage_bounds({sources[index]})",
        ]
    for (first, second), texts in sorted(tests.items()):
        test = " and ".join(f"({text})" for text in texts)
        if not all(texts):
            fails = f"start{first} < end{second} and start{second} < end{first}"
        elif first != second:
            fails = f"not ({spelled(test)}) and share_storage({sources[first]}, {sources[second]})"
        else:
            # This one may be long, but it reads only sizes and strides, which repeat from launch to launch.
            inputs = ", ".join(sorted(set(_NAME.findall(test))))
            holds = eval(compile(f"lambda {inputs}: {test}", GENERATED, "eval"), {"is_mixed_radix": is_mixed_radix})
            scope[f"tiles_apart{first}"] = functools.lru_cache(_REMEMBERED)(holds)
            fails = f"not tiles_apart{first}({spelled(inputs)})"
        lines.append(f"if {fails}: overlaps += (({first}, {second}, {parameters[first]} == {parameters[second]}),)")
    return lines, scope


def overlap_finder(separations: Sequence[Separation], parameter_count: int) -> OverlapFinder:
    parameters, sources = ([f"{name}[{at}]" for at in range(parameter_count)] for name in ("parameters", "sources"))
    lines, scope = overlap_test(separations, parameters, ["grid[0]", "grid[1]", "grid[2]"], sources)
    text = "\n  ".join(["def find(parameters, grid, sources):", *lines, "return overlaps"])
    exec(compile(text, GENERATED, "exec"), scope)
    return scope["find"]  # type: ignore[no-any-return]
