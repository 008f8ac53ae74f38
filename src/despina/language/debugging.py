"""Printing, assertions, barriers and hints."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from despina.core.errors import CompileTimeAssertionFailure
from despina.language.arithmetic import truth
from despina.language.constants import is_constant
from despina.language.context import current, primitive, require
from despina.language.conversions import as_tensor
from despina.language.values import as_tuple, describe, effect, known, operation, static_int, tensor


@primitive
def static_print(*values: Any, sep: str = " ", end: str = "\n", file: Any = None, flush: bool = False) -> None:
    """Print while the kernel is compiled. Of a tensor, only the type is known."""
    print(*values, sep=sep, end=end, file=file, flush=flush)


@primitive
def static_assert(cond: Any, msg: str = "") -> None:
    cond = known(cond)
    require(
        is_constant(cond),
        f"`tl.static_assert` needs a condition that is known at compile-time, and this is {describe(cond)}",
        "use `tl.device_assert`, or make what it depends on `tl.constexpr`",
    )
    if not cond:
        raise CompileTimeAssertionFailure(f"static assertion failed: {msg}" if msg else "static assertion failed")


@primitive
def device_print(prefix: str, *args: Any, hex: bool = False) -> None:
    """Print every element of `args` while the kernel runs."""
    require(isinstance(prefix, str), f"a print starts with a string, and not {describe(prefix)}", 'use `print("x", x)`')
    require(prefix.isascii(), f"the text of a print must be ASCII, and is {prefix!r}")
    # The text follows the program's and the element's indices on each line.
    prefix = f"{prefix.removesuffix(' ').removesuffix(':')}: " if args else prefix
    prefix = f" {prefix.removeprefix(' ')}" if len(prefix) > 2 else prefix
    effect("print", *map(as_tensor, args), prefix=prefix, hex=bool(hex) or None)


@primitive
def device_assert(cond: Any, msg: str = "", mask: Any = None) -> None:
    """Stop the kernel if `cond` is false where `mask` is true. It is checked only with `debug=True`."""
    if current().options.debug:
        effect("assert", truth(cond) if mask is None else truth(cond) | ~truth(mask), message=str(msg))


@primitive
def expect_zero(x: Any, mask: Any) -> Any:
    """`x`, with an assertion that it is zero where `mask` is true."""
    if current().options.debug:
        device_assert(as_tensor(x) == 0, "expect_zero found a value that is not zero", mask)
    return x


@primitive
def assume(cond: Any) -> None:
    """A promise that `cond` holds. It is checked with `debug=True`, and the compiler does not rely on it."""
    device_assert(cond, "the condition of tl.assume is false")


@primitive
def debug_barrier() -> None:
    """Wait for all the threads of this program, and make their earlier writes visible to each other."""
    effect("barrier")


def _hint(kind: str, promise: str) -> Callable[..., Any]:
    def hint(input: Any, values: Any) -> Any:
        amounts = tuple(static_int(value, f"each value of `tl.{kind}`") for value in as_tuple(values))
        if not isinstance(input, tensor):
            return input
        require(
            len(amounts) == max(1, len(input.shape)) and min(amounts) >= 1,
            f"`tl.{kind}` takes one positive value for each axis of {input}, and was given {list(amounts)}",
        )
        return operation("hint", input, kind=kind, values=amounts)

    hint.__name__, hint.__qualname__, hint.__doc__ = kind, kind, promise
    return primitive(hint)


multiple_of = _hint("multiple_of", "Promise that each run of consecutive values starts at a multiple of `values`.")
max_contiguous = _hint("max_contiguous", "Promise that `input` counts up by one in aligned groups of `values`.")
max_constancy = _hint("max_constancy", "Promise that `input` is constant in aligned groups of `values`.")
HINTS = (multiple_of, max_contiguous, max_constancy)
