"""The math library, under the names of NVIDIA's libdevice. It is written in the language, so every back end has it."""

from despina.language.extra.libdevice import (  # noqa: F401 (importing them fills FUNCTIONS)
    bessel,
    error_functions,
    exponentials,
    fast,
    gamma,
    instructions,
    integers,
    logarithms,
    manipulation,
    powers,
    trigonometry,
)
from despina.language.extra.libdevice.signatures import FUNCTIONS, Public

__all__ = sorted(FUNCTIONS)


def __getattr__(name: str) -> Public:
    if name not in FUNCTIONS:
        raise AttributeError(f"libdevice has no function {name!r}")
    return FUNCTIONS[name]


def __dir__() -> list[str]:
    return list(__all__)
