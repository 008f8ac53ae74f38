"""What a transformers module computes, found by running it on a sample, since each model has classes of its own."""

from __future__ import annotations

import copy
import inspect
import warnings
from collections.abc import Callable

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from despina.models import inspection
from despina.ops.rowwise.activation import ACTIVATIONS, Activation, activated, as_activation

# Fine enough to tell GELU from its tanh approximation, and wide enough to meet any clamp.
_TOLERANCE = 2e-5
_SAMPLE = torch.logspace(-2, 2, 64, device="cpu") * torch.tensor([1, -1, -1, 1, 1], device="cpu").repeat(13)[:64]
_EXPERT_PARAMETERS = {f"{name}_proj{suffix}" for name in ("gate_up", "up", "down") for suffix in ("", "_bias")}


def is_linear(module: nn.Module) -> bool:
    """A subclass may compute anything, so it does not count. Falcon's only adds its bias in a second step."""
    is_known = type(module) in (nn.Linear, Conv1D) or type(module).__name__ == "FalconLinear"
    plain = set(module._parameters) <= {"weight", "bias"} and not module._modules
    return is_known and plain and inspection.is_stock(type(module))


def activation_of(function: Callable[[torch.Tensor], torch.Tensor], owner: object = None) -> Activation | None:
    """The activation that equals `function`. The `alpha` and `limit` that it may use are attributes of `owner`."""
    sample = torch.stack([_SAMPLE, _SAMPLE.flip(0), _SAMPLE.roll(21)])
    try:
        wanted = function(sample.clone())
    except (RuntimeError, TypeError, ValueError):
        return None
    limits = {None, *(getattr(owner, name, None) for name in ("limit", "swiglu_limit"))}
    alphas = {None, *(getattr(owner, name, None) for name in ("alpha", "swiglu_alpha"))}
    candidates = [
        Activation(name, interleaved, alpha, limit)
        for name in ACTIVATIONS
        for interleaved in (False, True)
        for alpha in (alphas if name == "clamped_swiglu" else [None])
        for limit in limits
        if all(number is None or (isinstance(number, (int, float)) and 0 < number < 1e30) for number in (alpha, limit))
    ]
    return next((as_activation(each) for each in candidates if _equal(activated(sample, each), wanted)), None)


def gated_activation_of(function: Callable[[torch.Tensor], torch.Tensor]) -> Activation | None:
    return activation_of(lambda x: function(x.chunk(2, -1)[0].clone()) * x.chunk(2, -1)[1])


def expert_activation(module: nn.Module) -> Activation | None:
    """None unless this is a module of transformers' experts interface that holds nothing but its projections."""
    if not hasattr(module, "is_transposed") or not hasattr(module, "_apply_gate"):
        return None
    if not inspection.is_stock(type(module)):
        return None
    if getattr(module, "has_post_expert_norm", False) or not set(dict(module.named_parameters())) <= _EXPERT_PARAMETERS:
        return None
    return activation_of(module._apply_gate if module.has_gate else module.act_fn, module)


def rms_norm_of(module: nn.Module) -> tuple[float, bool] | None:
    """The epsilon of an RMS norm over the last axis, and whether its gain is 1 + weight."""
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    shapes = {name: parameter.shape for name, parameter in module.named_parameters()}
    if not isinstance(eps, float) or list(shapes) != ["weight"] or len(shapes["weight"]) != 1 or module._modules:
        return None
    if len(inspect.signature(module.forward).parameters) != 1:
        return None
    generator, (width,) = torch.Generator().manual_seed(0), shapes["weight"]
    gain = torch.randn(width, generator=generator, device="cpu")
    # The second row is so small that it shows where the epsilon goes, and the third so large that it meets any clamp.
    sizes = torch.tensor([[1], [eps**0.5], [1e6]], device="cpu")
    x = (torch.randn(1, 3, width, generator=generator, device="cpu") + 1) * sizes
    results = [_normed(module, x, gain, training) for training in (False, True)]
    normal = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    shifts = (shift for shift in (0, 1) if all(_equal(normal * (gain + shift), result) for result in results))
    return next(((eps, bool(shift)) for shift in shifts), None)


def norm_dtype_of(module: nn.Module) -> str:
    """Whose dtype a norm's result has when they differ: that of the "input", of the "weight" or the "wider"."""
    wide = torch.ones(1, 1, len(module.weight), dtype=torch.float32, device="cpu")
    narrow = wide.bfloat16()
    results = _normed(module, narrow, wide[0, 0]), _normed(module, wide, narrow[0, 0])
    match [getattr(result, "dtype", None) == torch.float32 for result in results]:
        case [True, True]:
            return "wider"
        case [True, False]:
            return "weight"
    return "input"


def _normed(module: nn.Module, x: torch.Tensor, gain: torch.Tensor, training: bool = False) -> object:
    """From a copy's own `forward`, so that no hook sees the sample."""
    twin = copy.copy(module)
    twin._parameters, twin.training = module._parameters | {"weight": gain}, training
    try:
        with torch.random.fork_rng([]), warnings.catch_warnings():
            # PyTorch's own norm warns that mixed dtypes are slow.
            warnings.simplefilter("ignore")
            return type(module).forward(twin, x)
    except (RuntimeError, TypeError, ValueError, IndexError):
        return None


def _equal(ours: torch.Tensor, theirs: object) -> bool:
    if not isinstance(theirs, torch.Tensor) or ours.shape != theirs.shape:
        return False
    return bool(torch.allclose(ours, theirs.to(ours), rtol=_TOLERANCE, atol=_TOLERANCE))
