"""The Python interface: from what a user asks to an answer, and from the answer to a file."""

from __future__ import annotations

import dataclasses
import json
import operator
from collections.abc import Mapping
from typing import Any

from despina.estimate.configs import UnknownFormatError
from despina.estimate.counts import read_count
from despina.estimate.formulas.answer import answer, problem
from despina.estimate.formulas.outcome import usual_cache
from despina.estimate.gpus import custom_gpu
from despina.estimate.names import choose, find
from despina.estimate.page import render_page
from despina.estimate.precisions import KV_PRECISIONS, PRECISIONS, SYNONYMS
from despina.estimate.records import Efficiency, Estimate, EstimateError, Gpu, Precision, Setup
from despina.estimate.sources import ModelSource, load_model

FORMAT_VERSION = 1
ALL_REDUCES = {name: name for name in ("auto", "ring", "tree")}


def _precision(what: str, name: str, table: Mapping[str, Precision]) -> Precision:
    synonym = find(str(name), SYNONYMS)
    return table[synonym] if synonym and synonym in table else choose(what, name, table)


def _whole(what: str, value: Any) -> int:
    if isinstance(value, str):
        return read_count(what, value)
    try:
        return operator.index(value)
    except TypeError:
        raise EstimateError(f"{what} is {value!r}, and must be a whole number.") from None


def estimate(
    model: ModelSource,
    *,
    gpu: str | Gpu | None = None,
    precision: str | None = None,
    kv_precision: str | None = None,
    other_precision: str = "bf16",
    tp: int = 1,
    batch: int | str = 1,
    input_len: int | str = 1000,
    output_len: int | str = 1000,
    all_reduce: str = "auto",
    efficiency: Efficiency | None = None,
) -> Estimate:
    """Whether `batch` requests fit on `tp` GPUs, and how fast a well-tuned engine would serve them.

    `model` is a preset, a path, a hub name or a config's dictionary. `precision` is the checkpoint's own unless it is
    given, and `other_precision` is that of the weights which it leaves: the embedding, the head and the routers.
    A count may be written out, as in "128k", and `batch` may be "max".
    Raises `EstimateError` for a question that makes no sense; running out of memory is an answer.
    """
    card = custom_gpu(gpu)
    try:
        shape = load_model(model)
    except UnknownFormatError as error:
        if precision is None:
            raise
        shape = error.unquantized
    weights = _precision("precision", shape.precision if precision is None else precision, PRECISIONS)
    cache = usual_cache(shape, weights).name if kv_precision is None else kv_precision
    fill_memory = isinstance(batch, str) and batch.lower() == "max"
    setup = Setup(
        model=shape,
        gpu=card,
        precision=weights,
        kv_precision=_precision("KV precision", cache, KV_PRECISIONS),
        cache_follows_weights=kv_precision is None,
        other_precision=_precision("precision", other_precision, PRECISIONS),
        tp=_whole("tp", tp),
        batch=1 if fill_memory else _whole('the batch, unless "max",', batch),
        fill_memory=fill_memory,
        input_len=_whole("the input length", input_len),
        output_len=_whole("the output length", output_len),
        all_reduce=choose("all-reduce", all_reduce, ALL_REDUCES),
        efficiency=efficiency or Efficiency(),
    )
    if reason := problem(setup):
        raise EstimateError(reason)
    return answer(setup)


def to_json(result: Estimate) -> str:
    return json.dumps({"version": FORMAT_VERSION, **dataclasses.asdict(result)}, indent=2, allow_nan=False)


def to_html(result: Estimate) -> str:
    """One self-contained interactive page, which opens on this estimate."""
    return render_page(result.setup)
