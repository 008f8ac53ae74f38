"""Finding the text of a Python function."""

from __future__ import annotations

import hashlib
import inspect
import linecache
import re
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from despina.core.errors import CompilationError


class SourceText(NamedTuple):
    """The text from `def` on, without its margin. `line` and `margin` place it in `file`."""

    text: str
    file: str
    line: int
    margin: int


def fetch(fn: Any) -> SourceText:
    code = inspect.unwrap(fn).__code__
    if code.co_name == "<lambda>":
        raise CompilationError("a lambda cannot be compiled", "write the function with `def`")
    try:
        file, (lines, first) = code.co_filename, inspect.getsourcelines(fn)
    except OSError:
        file, lines, first = _recover(code)
    start = next((at for at, line in enumerate(lines) if re.match(r"\s*def\s", line)), None)
    if start is None:
        raise CompilationError(f"{file} no longer holds `{code.co_name}` at line {first}", "import the module again")
    margin = len(lines[start]) - len(lines[start].lstrip())
    # A comment or a string may start left of the margin, so `textwrap.dedent` will not do.
    text = "".join(line[margin:] if line[:margin].isspace() and line[margin:] else line for line in lines[start:])
    return SourceText(text, file, first + start, margin)


def _recover(code: CodeType) -> tuple[str, list[str], int]:
    """Python keeps no text of what it `exec`s, but whoever is running that text usually still holds the string."""
    for text in _strings_in_callers():
        if f"def {code.co_name}" in text and _compiles_to(text, code):
            # Errors quote their line through linecache.
            file, lines = f"<string {hashlib.sha256(text.encode()).hexdigest()[:12]}>", text.splitlines(keepends=True)
            linecache.cache[file] = (len(text), None, lines, file)
            return file, inspect.getblock(lines[code.co_firstlineno - 1 :]), code.co_firstlineno
    raise CompilationError(
        f"the source of `{code.co_name}` cannot be found, and a jit function is compiled from it",
        "define it in a file or a notebook cell, or keep the text that you `exec` in a variable",
    )


def _strings_in_callers() -> Iterator[str]:
    frame = inspect.currentframe()
    while frame is not None:
        yield from (item for item in (*frame.f_locals.values(), *frame.f_code.co_consts) if isinstance(item, str))
        frame = frame.f_back
    # The text of `python -c`.
    yield from sys.orig_argv


def _compiles_to(text: str, code: CodeType) -> bool:
    try:
        pending = [compile(text, code.co_filename, "exec", dont_inherit=True)]
    except (SyntaxError, ValueError):
        return False
    while pending:
        candidate = pending.pop()
        # The flags differ where the caller of `exec` passes on a `__future__` import.
        if candidate.co_name == code.co_name and candidate.replace(co_flags=code.co_flags) == code:
            return True
        pending += [inner for inner in candidate.co_consts if isinstance(inner, CodeType)]
    return False
