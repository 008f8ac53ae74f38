"""What an activation is, and its formulas in PyTorch."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch.nn import functional

from despina.ops.checks import OperandError, check_choice

_PLAIN = ("relu", "gelu", "gelu_tanh", "qgelu", "silu", "srelu", "sigmoid")
# The function that each applies to its gate.
_GATED = {
    "glu": "sigmoid",
    "reglu": "relu",
    "geglu": "gelu",
    "geglu_tanh": "gelu_tanh",
    "qgeglu": "qgelu",
    "sreglu": "srelu",
    "swiglu": "silu",
    "clamped_swiglu": "silu",
}
ACTIVATIONS = (*_PLAIN, *_GATED)
_QUICK_GELU = 1.702
# gelu_tanh(x) is x * sigmoid(TANH_LINEAR * x + TANH_CUBIC * x**3), since (1 + tanh(z)) / 2 is sigmoid(2z).
TANH_LINEAR = 2 * math.sqrt(2 / math.pi)
TANH_CUBIC = 0.044715 * TANH_LINEAR


class Activation(NamedTuple):
    """A plain one gives `f(min(x, limit))`, and a gated one `f(min(gate, limit)) * (clamp(up, limit) + offset)`.

    Gate and up are the two halves of the last axis, or with `interleaved` its even and odd elements. `alpha` belongs to
    the functions of the form `x * sigmoid(alpha * x)`. None stands for what the name implies: no limit, no offset and
    an alpha of 1, except for the quick GELUs (1.702) and "clamped_swiglu" (1.702, limit 7, offset 1).
    """

    name: str
    interleaved: bool = False
    alpha: float | None = None
    limit: float | None = None
    offset: float | None = None

    @property
    def is_gated(self) -> bool:
        return self.name in _GATED

    @property
    def function(self) -> str:
        """The name of `f`."""
        return _GATED.get(self.name, self.name)

    @property
    def text(self) -> str:
        """A string that stands for exactly this activation wherever one is accepted."""
        alpha, limit, offset = _constant(self.alpha), _constant(self.limit), _constant(self.offset)
        return f"{self.name},{int(self.interleaved)},{alpha},{limit},{offset}"


def _constant(number: float | None) -> float | None:
    """Under `torch.compile` a float may be a symbol, and kernels need its value."""
    if number is None or not torch.compiler.is_compiling():
        return number
    return torch.fx.experimental.symbolic_shapes.guard_scalar(number)


def as_activation(given: Activation | str) -> Activation:
    """Checks an activation, a name or a `text`, and spells out the alpha and the offset."""
    if isinstance(given, str):
        given = _parsed(given)
    if not isinstance(given, Activation):
        raise OperandError(f"`activation` must be a name or an Activation, but it is a {type(given).__name__}")
    check_choice("activation", given.name, ACTIVATIONS)
    name, clamped = given.name, given.name == "clamped_swiglu"
    alpha = _number("alpha", given.alpha, _QUICK_GELU if clamped or given.function == "qgelu" else 1.0)
    limit = _number("limit", given.limit, 7.0 if clamped else None)
    offset = _number("offset", given.offset, 1.0 if clamped else 0.0)
    if alpha != 1 and given.function not in ("silu", "qgelu"):
        raise OperandError(f"{name!r} has no `alpha`, which scales the argument of SiLU's sigmoid; leave it out")
    if offset != 0 and not given.is_gated:
        raise OperandError(f"{name!r} has no gate, and so no `offset`; leave it out, or choose a gated activation")
    if limit is not None and limit <= 0:
        raise OperandError(f"an activation's `limit` is {limit}, and must be positive, or None for no limit")
    return Activation("swiglu" if clamped else name, bool(given.interleaved) and given.is_gated, alpha, limit, offset)


def _parsed(text: str) -> Activation:
    name, *fields = text.split(",")
    if len(fields) != 4:
        return Activation(text)
    return Activation(name, fields[0] == "1", *[None if field == "None" else float(field) for field in fields[1:]])


def _number(name: str, value: float | None, default: float | None) -> float | None:
    if value is None:
        return default
    if not isinstance(value, (int, float)) or not -math.inf < value < math.inf:
        raise OperandError(f"an activation's `{name}` is {value!r}, and must be a finite number or None")
    return float(value)


def activated_shape(x: torch.Tensor, activation: Activation | str) -> tuple[int, ...]:
    return (*x.shape[:-1], x.shape[-1] // 2 if as_activation(activation).is_gated else x.shape[-1])


def seam_of(x: torch.Tensor, activation: Activation | str) -> int:
    """The column at which the second of two halves starts, or 0."""
    activation = as_activation(activation)
    return x.shape[-1] // 2 if activation.is_gated and not activation.interleaved else 0


def gate_and_up(x: torch.Tensor, activation: Activation) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of the two parts of a gated activation's input."""
    half = x.shape[-1] // 2
    return (x[..., 0::2], x[..., 1::2]) if activation.interleaved else (x[..., :half], x[..., half:])


def activated(x: torch.Tensor, activation: Activation | str) -> torch.Tensor:
    """The activation of an FP32 tensor, in differentiable PyTorch. A gated one halves the last axis."""
    activation = as_activation(activation)
    if not activation.is_gated:
        return _value(x, activation)
    gate, up = gate_and_up(x, activation)
    return _value(gate, activation) * _linear(up, activation)


def activation_gradient(gradient: torch.Tensor, x: torch.Tensor, activation: Activation | str) -> torch.Tensor:
    """The gradient of FP32 `x`, given that of `activated(x, activation)`."""
    activation = as_activation(activation)
    if not activation.is_gated:
        return gradient * _slope(x, activation)
    gate, up = gate_and_up(x, activation)
    grad_gate = gradient * _linear(up, activation) * _slope(gate, activation)
    grad_up = gradient * _value(gate, activation)
    if activation.limit is not None:
        grad_up = grad_up.masked_fill(up.abs() > activation.limit, 0)
    return torch.stack((grad_gate, grad_up), -1 if activation.interleaved else -2).flatten(-2)


def _linear(up: torch.Tensor, activation: Activation) -> torch.Tensor:
    up = up if activation.limit is None else up.clamp(-activation.limit, activation.limit)
    return up + activation.offset if activation.offset else up


def _value(x: torch.Tensor, activation: Activation) -> torch.Tensor:
    x = x if activation.limit is None else x.clamp(max=activation.limit)
    match activation.function:
        case "relu":
            return x.relu()
        case "srelu":
            return x.relu().square()
        case "sigmoid":
            return x.sigmoid()
        case "gelu":
            return functional.gelu(x)
        case "gelu_tanh":
            return functional.gelu(x, approximate="tanh")
    return functional.silu(x) if activation.alpha == 1 else x * (activation.alpha * x).sigmoid()


def _slope(x: torch.Tensor, activation: Activation) -> torch.Tensor:
    match activation.function:
        case "relu":
            slope = (x > 0).to(x.dtype)
        case "srelu":
            slope = 2 * x.relu()
        case "sigmoid":
            slope = x.sigmoid() * (-x).sigmoid()
        case "gelu":
            slope = torch.special.ndtr(x) + x * (-0.5 * x * x).exp() / math.sqrt(2 * math.pi)
        case "gelu_tanh":
            share = (x * (TANH_LINEAR + TANH_CUBIC * x * x)).sigmoid()
            slope = share + share * (1 - share) * x * (TANH_LINEAR + 3 * TANH_CUBIC * x * x)
        case _:
            share = (activation.alpha * x).sigmoid()
            slope = share + share * (1 - share) * x * activation.alpha
    return slope if activation.limit is None else slope.masked_fill(x > activation.limit, 0)
