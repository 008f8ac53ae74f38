"""The Triton language: what kernels import as `tl`."""

# This module exists to re-export.
# ruff: noqa: F401, F403

import importlib
from typing import Any

from despina.language import core, math, random, semantic, standard, target_info
from despina.language.core import *
from despina.language.math import (
    abs,
    ceil,
    cos,
    div_rn,
    erf,
    exp,
    exp2,
    fdiv,
    floor,
    fma,
    log,
    log2,
    rsqrt,
    sin,
    sqrt,
    sqrt_rn,
    umulhi,
)  # fmt: skip
from despina.language.random import (
    pair_uniform_to_normal,
    philox,
    philox_impl,
    rand,
    rand4x,
    randint,
    randint4x,
    randn,
    randn4x,
    uint_to_uniform_float,
)  # fmt: skip
from despina.language.standard import *


def __getattr__(name: str) -> Any:
    """`tl.extra` is written in the language, and is imported when it is first reached."""
    if name == "extra":
        return importlib.import_module(f"{__name__}.extra")
    raise AttributeError(f"`tl` has no attribute {name!r}")
