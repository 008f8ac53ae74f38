"""How the results of the row-wise operators are compared."""

import pytest
import torch

import despina
from despina.ops.device import DeviceInfo


@pytest.fixture
def one_sm(monkeypatch):
    """On a simulated card this small, a few rows take the tiles and loops of a large problem."""
    monkeypatch.setattr(DeviceInfo, "typical", lambda target: DeviceInfo(target, 1, target.typical.gb_per_s))
    with despina.configure(target="sm_90"):
        torch.manual_seed(0)
        yield


@pytest.fixture
def close():
    """Allows one rounding to the result's dtype, and FP32's error relative to the largest value."""

    def check(got, exact, noise=3e-6):
        assert got.shape == exact.shape
        size = float(exact.detach().nan_to_num(0, 0, 0).abs().max()) if exact.numel() else 0.0
        bounds = {"rtol": torch.finfo(got.dtype).eps * 0.51, "atol": noise * size + 1e-7}
        torch.testing.assert_close(got.detach().cpu().double(), exact.detach().cpu(), equal_nan=True, **bounds)

    return check


@pytest.fixture
def against_float64(close):
    """Compares an operator's results, and the gradients of all its operands, with a formula's."""

    def check(operator, formula, *operands, noise=3e-6):
        ours = [None if x is None else x.detach().requires_grad_() for x in operands]
        exact = [None if x is None else x.detach().cpu().double().requires_grad_() for x in operands]
        results = [result if isinstance(result, tuple) else (result,) for result in (operator(*ours), formula(*exact))]
        seeds = [torch.randn_like(result) for result in results[0]]
        torch.autograd.backward(results[0], seeds)
        torch.autograd.backward(results[1], [seed.cpu().double() for seed in seeds])
        for got, wanted in zip(*results, strict=True):
            close(got, wanted, noise)
        for got, wanted in zip(ours, exact):
            if got is not None:
                close(got.grad, wanted.grad, noise)

    return check
