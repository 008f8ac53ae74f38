"""Operators that work on one row at a time: norms, activations, RoPE and sampling."""

from despina.ops.rowwise.activation import Activation
from despina.ops.rowwise.functions import (
    Normalized,
    activate,
    activate_backward,
    layer_norm,
    norm_backward,
    norm_forward,
    rms_norm,
    rope,
    sample,
)

__all__ = [
    "Activation",
    "Normalized",
    "activate",
    "activate_backward",
    "layer_norm",
    "norm_backward",
    "norm_forward",
    "rms_norm",
    "rope",
    "sample",
]
