"""What the compiler asks the launcher to encode for TMA."""

from typing import NamedTuple


class TensorMap(NamedTuple):
    """A TMA descriptor that the launcher encodes, innermost dimension first.

    `base`, `dims` and `strides` are Python expressions over `p0`, `p1`, ...: the kernel's integer and pointer
    parameters as Python ints. Strides are in bytes, and start at the second dimension.
    """

    base: str
    dims: tuple[str, ...]
    strides: tuple[str, ...]
    box: tuple[int, ...]
    element_bytes: int
    swizzle_bytes: int
