"""Arithmetic on Python's integers, for the packages that lie below `despina.cdiv`."""


def cdiv(dividend: int, divisor: int) -> int:
    """The quotient, rounded up."""
    return (dividend + divisor - 1) // divisor
