"""Activations of FP32 tiles, for any kernel to fuse. `ACTIVATION` is an `Activation` or a string. NaN propagates."""

import math

import despina
import despina.language as tl
from despina.language.extra.libdevice.blocks import special
from despina.ops.rowwise import activation

_resolved = despina.constexpr_function(activation.as_activation)
_LOG2_E = tl.constexpr(math.log2(math.e))
_PEAK_DENSITY = tl.constexpr(1 / math.sqrt(2 * math.pi))
_TANH_LINEAR = tl.constexpr(activation.TANH_LINEAR)
_TANH_CUBIC = tl.constexpr(activation.TANH_CUBIC)


@despina.jit
def _logistic(exponent: tl.tensor) -> tl.tensor:
    """1 / (1 + 2**exponent), in two special-function instructions. The hardware's tanh takes one, but has 11 bits."""
    # A fast division would spend four more on a subnormal divisor, which this one never is.
    return special("rcp", 1.0 + tl.exp2(exponent))


@despina.jit
def _value_and_slope(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Whichever of the two a caller does not use costs nothing."""
    how: tl.constexpr = _resolved(ACTIVATION)
    given = x
    if how.limit is not None:
        x = tl.minimum(x, how.limit, tl.PropagateNan.ALL)
    if how.function == "relu":
        value, slope = tl.maximum(x, 0.0, tl.PropagateNan.ALL), tl.where(x > 0.0, 1.0, 0.0)
    elif how.function == "srelu":
        positive = tl.maximum(x, 0.0, tl.PropagateNan.ALL)
        value, slope = positive * positive, 2.0 * positive
    elif how.function == "sigmoid":
        value = _logistic(x * -_LOG2_E)
        slope = value - value * value
    elif how.function == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * 0.5**0.5)
        value, slope = x * share, share + x * _PEAK_DENSITY * tl.exp2(x * x * (-0.5 * _LOG2_E))
    elif how.function == "gelu_tanh":
        share = _logistic(x * (x * x * (-_LOG2_E * _TANH_CUBIC) - _LOG2_E * _TANH_LINEAR))
        value = x * share
        slope = share + (value - value * share) * (x * x * (3 * _TANH_CUBIC) + _TANH_LINEAR)
    else:
        share = _logistic(x * (-_LOG2_E * how.alpha))
        value = x * share
        slope = share + (value - value * share) * how.alpha
    if how.limit is not None:
        slope = tl.where(given > how.limit, 0.0, slope)
    return value, slope


@despina.jit
def _linear(up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    how: tl.constexpr = _resolved(ACTIVATION)
    if how.limit is not None:
        up = tl.clamp(up, -how.limit, how.limit, tl.PropagateNan.ALL)
    return up + how.offset if how.offset else up


@despina.jit
def plain(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """`f(x)`."""
    return _value_and_slope(x, ACTIVATION)[0]


@despina.jit
def gated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """`f(gate) * up`, with the activation's limit and offset."""
    return plain(gate, ACTIVATION) * _linear(up, ACTIVATION)


@despina.jit
def plain_gradient(gradient: tl.tensor, x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """The gradient of `x`, given that of `plain(x)`."""
    return gradient * _value_and_slope(x, ACTIVATION)[1]


@despina.jit
def gated_gradients(
    gradient: tl.tensor, gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The gradients of `gate` and `up`, given that of `gated(gate, up)`."""
    limit: tl.constexpr = _resolved(ACTIVATION).limit
    value, slope = _value_and_slope(gate, ACTIVATION)
    grad_up = gradient * value
    if limit is not None:
        grad_up = tl.where(tl.abs(up) > limit, 0.0, grad_up)
    return gradient * _linear(up, ACTIVATION) * slope, grad_up
