"""Which `.target` has which instruction. Whatever no rule here names is on every target from sm_80."""

from __future__ import annotations

import re
from functools import cache
from typing import NamedTuple

from despina.sim.errors import InvalidPtx


class _Need(NamedTuple):
    """Either every target from `least` on, or only the listed ones, and those only with one of `suffixes`."""

    least: int = 0
    only: tuple[int, ...] = ()
    suffixes: str = "af"

    def is_met_by(self, target: str) -> bool:
        number = int(target.removeprefix("sm_").rstrip("af"))
        return number in self.only and target[-1] in self.suffixes if self.only else number >= self.least

    def describe(self) -> str:
        return f"one of {', '.join(f'sm_{each}a' for each in self.only)}" if self.only else f"sm_{self.least} or later"


_TENSOR_MEMORY = (100, 101, 103, 110)
_SCALED_MMA = (120, 121)
_BLACKWELL = (*_TENSOR_MEMORY, *_SCALED_MMA)
_RULES = [
    (r"wgmma\.", _Need(only=(90,))),
    (r"tcgen05\.|.*\.tile::scatter4|(?=.*shared::cluster).*\.tile::gather4", _Need(only=_TENSOR_MEMORY)),
    (r"tcgen05\..*\.kind::i8", _Need(only=(100, 101, 110), suffixes="a")),
    (r"mma\..*\.kind::", _Need(only=_SCALED_MMA)),
    (r"cvt\..*(e2m1|e2m3|e3m2|ue8m0)x2|(ld|st)matrix\..*\.b8", _Need(only=_BLACKWELL)),
    (r"cvt\.(.*\.)?rs\.", _Need(only=(100, 103), suffixes="a")),
    (r"redux\..*\.f32", _Need(only=(100, 103))),
    (r"setmaxnreg\.", _Need(only=(90, *_BLACKWELL))),
    (r".*\.tile::gather4|.*\.f32x2|(add|sub|fma)\..*f32\.b?f16|(ld|st)\..*\.(v8\..32|v4\..64)", _Need(100)),
    (r"cp\.(reduce\.)?async\.bulk|stmatrix|griddepcontrol|elect|fence\.proxy\.(async|tensormap)", _Need(90)),
    (r"mbarrier\..*(try_wait|expect_tx|complete_tx)|.*\.(shared::)?cluster\b", _Need(90)),
    (r"(add|sub|mul|set|setp|ex2|tanh|atom|red)\..*bf16|(atom|red)\..*\.v[248]\.", _Need(90)),
    (r"mma\..*m16n8k\d+\..*f64|cvt\.r[nz]\..*tf32", _Need(90)),
    (r"cvt\..*(bf16\.([us]\d+|f16|f64|bf16)|\.([us]\d+|f16|f64)\.bf16)$", _Need(90)),
    (r"(cvt|mma)\..*(e4m3|e5m2)", _Need(89)),
    (r"(min|max)\..*xorsign", _Need(86)),
]
"""Patterns for the start of an opcode."""


def is_blackwell(target: str) -> bool:
    return _Need(100).is_met_by(target)


@cache
def require_on_target(opcode: str, operand_count: int, target: str) -> None:
    needs = [need for pattern, need in _RULES if re.match(pattern, opcode)]
    if opcode.startswith(("min.", "max.")) and operand_count == 4:
        needs.append(_Need(100))
    for need in needs:
        if not need.is_met_by(target):
            raise InvalidPtx(f"The module's target, {target}, does not have this {opcode}: it needs {need.describe()}.")
