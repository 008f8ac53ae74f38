"""What a compiled kernel assumes of the memory behind its pointers, and what a launch may find instead."""

from typing import NamedTuple

# The count of a digit that may take any value.
UNBOUNDED = 1 << 64
# A longer step could wrap an int32 offset round to where it has been.
_MAX_STRIDE = 1 << 30


class Separation(NamedTuple):
    """An assumption about two pointer parameters, by their indices, that the launcher tests.

    It holds if their storages lie apart, or if `test` does, which is an expression like a kernel's guard. Where the two
    are one parameter, `test` says that the tiles which threads access through it do not overlap.
    """

    first: int
    second: int
    test: str = ""


class Overlap(NamedTuple):
    """A separation that failed. The launch then runs a variant that was compiled with this knowledge."""

    first: int
    second: int
    same_address: bool


def is_mixed_radix(*strides_and_counts: int) -> bool:
    """Whether a sum of digits, each less than its count and times its stride, determines the digits.

    It does if each stride steps past all that the smaller ones can reach. For 100 columns and any number of rows that
    are 128 apart, `is_mixed_radix(1, 100, 128, UNBOUNDED)`.
    """
    reach = 0
    for stride, count in sorted(zip(map(abs, strides_and_counts[::2]), strides_and_counts[1::2])):
        if count > 1:
            if not reach < stride < _MAX_STRIDE:
                return False
            reach += stride * (count - 1)
    return True
