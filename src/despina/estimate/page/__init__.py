"""The interactive page: one file, which loads nothing."""

from __future__ import annotations

import base64
import hashlib
from dataclasses import replace
from importlib import resources
from string import Template

from despina.estimate import counts
from despina.estimate.formulas import advice, answer, outcome, timing, units, words
from despina.estimate.gpus import GPUS
from despina.estimate.page.javascript import literal, translate
from despina.estimate.precisions import KV_PRECISIONS, PRECISIONS
from despina.estimate.presets import PRESETS
from despina.estimate.records import Gpu, Setup

_SCRIPTS = ("elements.js", "charts.js", "page.js", "controls.js")
_EXPORTS = (
    answer.answer,
    answer.problem,
    outcome.possible_tps,
    outcome.usual_cache,
    timing.rate_on,
    units.counted,
    units.duration,
    units.figure,
    units.percent,
    units.rounded,
    units.size,
    words.all_reduce_line,
    words.model_line,
    words.phase_line,
    words.work_line,
)


def _asset(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")


def _is_built_in(gpu: Gpu) -> bool:
    """Whichever of its links was chosen."""
    return any(gpu in (other, replace(other, link=other.pcie)) for other in GPUS.values())


def render_page(setup: Setup) -> str:
    """A page that opens on `setup`, and offers its model and GPU beside the built-in ones."""
    choices = {
        "own_models": [] if setup.model in PRESETS.values() else [setup.model],
        "own_gpus": [] if _is_built_in(setup.gpu) else [setup.gpu],
        "models": list(PRESETS.values()),
        "gpus": list(GPUS.values()),
        "precisions": PRECISIONS,
        "kv_precisions": list(KV_PRECISIONS),
        "max_gpus": outcome.MAX_GPUS,
        "supposed_link": replace(advice.NVLINK, label=f"a supposed {advice.NVLINK.gb_per_s} GB/s NVLink"),
        "counts": {"pattern": counts.PATTERN, "units": counts.UNITS, "hint": counts.HINT},
        "opening": setup,
    }
    exported = ", ".join(function.__name__ for function in _EXPORTS)
    formulas = (
        f"const formulas = (() => {{\n{_asset('prelude.js')}\n{translate(_EXPORTS)}\nreturn {{{exported}}};\n}})();"
    )
    script = "\n".join(['"use strict";', f"const choices = {literal(choices)};", formulas, *map(_asset, _SCRIPTS)])
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return Template(_asset("page.html")).substitute(style=_asset("page.css"), script=script, script_digest=digest)
