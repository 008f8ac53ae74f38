"""What the compiler asks the launcher to encode for TMA."""

from typing import NamedTuple

# The driver sets this bit of a map that declares 128 KiB or more. Blackwell may then touch the 128 KiB after the base
# for the part of a box that is out of bounds, and faults if they are not all mapped. Hopper ignores the bit. NVIDIA's
# remedy is to clear it (release notes of driver 595.71.05, "Known Issues").
_LARGE_TENSOR_BIT = 85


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
    # "uint", "float" or "bfloat". It matters only where TMA adds.
    kind: str = "uint"


def without_large_tensor_bit(encoded: bytes) -> bytes:
    """Every map goes through this, on every driver: a floating or ragged one declares far more memory than it has."""
    cleared = bytearray(encoded)
    cleared[_LARGE_TENSOR_BIT // 8] &= ~(1 << _LARGE_TENSOR_BIT % 8)
    return bytes(cleared)
