"""The interpreter is the reference for compiled code, which is tested with the host's vectors and with AVX2's."""

import pytest

from despina.native import llvm


@pytest.fixture(params=["host", "avx2"])
def machine(request, monkeypatch):
    """Kernels that are first launched in the test are compiled for this machine."""
    host = llvm.host()
    if request.param == "host":
        return host
    if not host.has("avx512bw"):
        pytest.skip("the host has no narrower vectors than its own")
    narrower = host._replace(cpu="haswell", features="+avx2,+fma,+f16c")
    monkeypatch.setattr(llvm, "host", lambda: narrower)
    return narrower
