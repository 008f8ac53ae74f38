"""Runs many requests at once on one GPU, or on the CPU."""

from despina.models.engine.engine import Engine
from despina.models.engine.requests import MAX_LOGPROBS, Constraint, Logprobs, Output, Request, Sampling, Statistics

__all__ = ["MAX_LOGPROBS", "Constraint", "Engine", "Logprobs", "Output", "Request", "Sampling", "Statistics"]
