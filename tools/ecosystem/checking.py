"""What the cases share: random tensors, comparisons, and stand-ins for modules that are beside the point."""

import sys
from types import ModuleType

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The share of the reference's norm by which a result may differ.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}


class NotApplicable(Exception):
    """The other project itself does not offer this case on this target."""


def sized(on_gpu, on_cpu):
    return on_gpu if DEVICE == "cuda" else on_cpu


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def assert_near(label, found, expected, tolerance):
    assert found.shape == expected.shape, f"{label} has the shape {found.shape}, not {expected.shape}"
    error = ((found.double() - expected.double()).norm() / expected.double().norm()).item()
    print(f"{label}: error {error:.2e}")
    assert error < tolerance, f"{label} is off by {error:.2e} of its norm, and may be by {tolerance:.0e}"


def compare(function, reference, inputs, tolerance=None):
    """Forward and backward. The reference works in FP32; each side gets copies, which it may overwrite."""
    tolerance = tolerance or TOLERANCES[inputs[0].dtype]
    ours = [tensor.clone().requires_grad_() for tensor in inputs]
    theirs = [tensor.float().clone().requires_grad_() for tensor in inputs]
    found = _as_tuple(function(*(leaf.clone() for leaf in ours)))
    expected = _as_tuple(reference(*theirs))
    for index, pair in enumerate(zip(found, expected, strict=True)):
        assert_near(f"output {index}", *pair, tolerance)
    gradients = [torch.randn_like(output) for output in found]
    torch.autograd.backward(expected, [gradient.float() for gradient in gradients])
    torch.autograd.backward(found, gradients)
    for index, (mine, other) in enumerate(zip(ours, theirs)):
        assert_near(f"gradient {index}", mine.grad, other.grad, tolerance)


def _as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def stand_in(name, **attributes):
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(attributes)
    return module
