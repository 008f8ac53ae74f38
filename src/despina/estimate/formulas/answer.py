"""Checking a question, and the whole answer to it."""

from __future__ import annotations

from despina.estimate.formulas.advice import advice
from despina.estimate.formulas.memory import (
    MAX_REQUESTS,
    MAX_TOKENS,
    fits,
    largest_batch,
    largest_context,
    memory,
    with_batch_settled,
)
from despina.estimate.formulas.outcome import by_precision, by_tp, outcome, possible_tps
from despina.estimate.formulas.shapes import active_parameters, indivisible, parameters, splits_over
from despina.estimate.formulas.timing import timing
from despina.estimate.formulas.units import rounded
from despina.estimate.formulas.words import notes, summary
from despina.estimate.records import Estimate, Setup

MAX_TP = 1024


def _out_of_range(what: str, value: float, most: int) -> str:
    if 1 <= value <= most and value % 1 == 0:
        return ""
    return f"{what} is {value}, and must be a whole number from 1 to {rounded(most, 0)}."


def problem(setup: Setup) -> str:
    """Why the setup is impossible, or nothing."""
    model = setup.model
    wrong = (
        _out_of_range("the batch", setup.batch, MAX_REQUESTS)
        or _out_of_range("the input length", setup.input_len, MAX_TOKENS)
        or _out_of_range("the output length", setup.output_len, MAX_TOKENS)
        or _out_of_range("tp", setup.tp, MAX_TP)
    )
    if wrong or splits_over(model, setup.tp):
        return wrong
    choices = ", ".join([f"{tp}" for tp in possible_tps(model, MAX_TP)])
    return f"tp {setup.tp} does not divide the {indivisible(model, setup.tp)} of {model.name}. Choose from {choices}."


def answer(setup: Setup) -> Estimate:
    setup = with_batch_settled(setup)
    now = outcome(setup)
    times = timing(setup) if fits(setup) else None
    return Estimate(
        verdict=now.verdict,
        output_tokens_per_s=now.output_tokens_per_s,
        summary=summary(setup, now.verdict, times),
        advice=advice(setup, now),
        notes=notes(setup),
        parameters=parameters(setup.model),
        active_parameters=active_parameters(setup.model),
        memory=memory(setup),
        largest_batch=largest_batch(setup),
        largest_context=largest_context(setup),
        timing=times,
        by_tp=by_tp(setup),
        by_precision=by_precision(setup),
        setup=setup,
    )
