"""Whether the program is prepared for a launch that runs out of resources."""

from __future__ import annotations

import ast
import functools
import linecache
import traceback

from despina.explain.fake_cuda import is_library


def program_catches_out_of_resources() -> bool:
    """True inside a `try` of the program that names `OutOfResources`. A catch-all is no plan for a smaller card."""
    return any(
        line in lines
        for frame, line in traceback.walk_stack(None)
        if not is_library(frame)
        for lines in _guarded_lines(frame.f_code.co_filename)
    )


@functools.cache
def _guarded_lines(file: str) -> list[range]:
    source = "".join(linecache.getlines(file))
    if "OutOfResources" not in source:
        return []
    guarded = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Try):
            named = [ast.unparse(handler.type) for handler in node.handlers if handler.type]
        elif isinstance(node, ast.With):
            # Such as `contextlib.suppress(OutOfResources)` and `pytest.raises(OutOfResources)`.
            named = [ast.unparse(item.context_expr) for item in node.items]
        else:
            continue
        if any("OutOfResources" in text for text in named):
            guarded.append(range(node.body[0].lineno, (node.body[-1].end_lineno or 0) + 1))
    return guarded
