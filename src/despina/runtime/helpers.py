"""Small functions of the host API. They are plain Python, so that `torch.compile` can trace them."""

from __future__ import annotations

from typing import Any

from despina.language.constants import constexpr
from despina.language.context import builtin


@builtin
def cdiv(x: Any, y: Any, _semantic: object = None) -> Any:
    """`x / y`, rounded up."""
    quotient = (x + y - 1) // y
    return quotient.value if isinstance(quotient, constexpr) else quotient


@builtin
def next_power_of_2(n: Any, _semantic: object = None) -> Any:
    """The least power of two that is not below `n`, or 0 for 0."""
    below = (n.value if isinstance(n, constexpr) else n) - 1
    # Symbolic and NumPy integers have no `bit_length`.
    for shift in (1, 2, 4, 8, 16, 32):
        below |= below >> shift
    return below + 1


def set_allocator(allocator: Any) -> None:
    """Accepted for kernels that make tensor descriptors. These need no scratch memory here, so it is never called."""
    if not callable(allocator):
        raise TypeError(f"an allocator is a function of a size, an alignment and a stream, not {allocator!r}")
