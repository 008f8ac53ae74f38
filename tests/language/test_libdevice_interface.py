"""How the math library and `tl.extra.cuda` are named and called."""

import importlib.util
import re
from pathlib import Path

import pytest
import torch

import despina
import despina.language as tl
from despina.language.extra import libdevice
from despina.language.extra.cuda.libdevice import pow as power


def test_every_name_of_tritons_library_is_here():
    triton = importlib.util.find_spec("triton")
    listing = triton and Path(triton.origin).parent / "language/extra/libdevice.py"
    if not listing or not listing.exists():
        pytest.skip("needs Triton")
    assert set(re.findall(r"^def (\w+)", listing.read_text(), re.MULTILINE)) == set(libdevice.__all__)


def test_numbers_scalars_and_narrow_floats_are_accepted(backend):
    @despina.jit
    def kernel(x, out):
        at = tl.arange(0, 4)
        half = tl.load(x + at)
        tl.static_assert(libdevice.exp(half).dtype == tl.float32)
        tl.store(out + at, power(half.to(tl.float64), 0.1))
        tl.store(out + 4 + at, tl.extra.libdevice.hypot(tl.load(x + 2), half))
        tl.store(out + 8, tl.extra.cuda.libdevice.fmod(tl.load(x + 3).to(tl.float64) * 2.0**70, 7))

    x = torch.tensor([1, 2, 3, 4], dtype=torch.float16, device=backend.device)
    out = torch.zeros(9, dtype=torch.float64, device=backend.device)
    kernel[(1,)](x, out)
    torch.testing.assert_close(out[:4], x.double() ** 0.1, rtol=1e-15, atol=0)
    torch.testing.assert_close(out[4:8].float(), (9 + x.float() ** 2).sqrt())
    assert out[8].item() == 2**72 % 7


@pytest.mark.parametrize(
    ("name", "expected"),
    [("atan2", "takes floats, and was given int32"), ("jn", "orders 0 and 1"), ("exp", "takes 1"), ("cubic", "cubic")],
)
def test_a_bad_call_fails_only_when_it_is_reached(name, expected):
    @despina.jit
    def kernel(x, NAME: tl.constexpr, REACHED: tl.constexpr):
        if REACHED:
            getattr(libdevice, NAME)(tl.load(x), 1.0)

    x = torch.zeros(1, dtype=torch.int32)
    kernel[(1,)](x, name, False)
    with pytest.raises(despina.CompilationError, match=expected):
        kernel[(1,)](x, name, True)


def test_special_registers_and_dependent_launch(backend):
    @despina.jit
    def kernel(out):
        tl.extra.cuda.gdc_wait()
        began = tl.extra.cuda.globaltimer()
        tl.store(out + tl.arange(0, tl.extra.cuda.num_threads()), tl.extra.cuda.num_warps())
        tl.store(out + 64, tl.extra.cuda.smid() >= 0)
        tl.store(out + 65, tl.extra.cuda.globaltimer() >= began)
        tl.extra.cuda.gdc_launch_dependents()

    out = torch.zeros(66, dtype=torch.int32, device=backend.device)
    compiled = kernel[(1,)](out, num_warps=2)
    assert out.tolist() == [2] * 64 + [1, 1]
    if backend.target:
        assert ("griddepcontrol.wait" in compiled.asm["ptx"]) == (backend.target == "sm_90")
