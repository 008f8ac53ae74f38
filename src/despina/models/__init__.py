"""Hugging Face models on Despina's operators. It needs the `models` extra."""

import importlib.util

from despina.models.errors import CheckpointError, ModelError

if _missing := [name for name in ("torch", "transformers", "accelerate") if not importlib.util.find_spec(name)]:
    raise ModuleNotFoundError(f"despina.models needs {_missing[0]}: pip install 'despina[models]'", name=_missing[0])

from despina.models.checkpoints.writer import quantize_checkpoint
from despina.models.decoding import Decoder
from despina.models.engine import Engine, Request, Sampling
from despina.models.loading import load
from despina.models.quantizer import DespinaConfig
from despina.models.replacement import optimize
from despina.models.reports import Report, report

__all__ = [
    "CheckpointError",
    "Decoder",
    "DespinaConfig",
    "Engine",
    "ModelError",
    "Report",
    "Request",
    "Sampling",
    "load",
    "optimize",
    "quantize_checkpoint",
    "report",
]
