"""Host code that chooses kernels by target, and writes them from templates."""

import numpy as np
import pytest

import despina
import despina.language as tl
from despina.core.errors import CompilationError


@pytest.mark.parametrize(("target", "arch"), [("sm_80", 80), ("sm_90", 90), ("sm_121", 121)])
def test_host_code_sees_the_target_that_kernels_see(target, arch):
    @despina.jit
    def kernel(out):
        tl.store(out, tl.target_info.current_target().arch)

    out = np.zeros(1, np.int32)
    with despina.configure(target=target, interpret=True):
        kernel[(1,)](out)
        assert tl.target_info.current_target().arch == out[0] == arch
        assert tl.target_info.is_cuda()
        assert tl.target_info.cuda_capability_geq(10) == (arch >= 100)


def test_host_code_sees_no_target_where_kernels_are_interpreted(monkeypatch):
    monkeypatch.delenv("DESPINA_TARGET", raising=False)
    with despina.configure(interpret=True):
        assert tl.target_info.current_target() is None


def test_a_generated_kernel_can_point_its_errors_at_its_template(tmp_path):
    def blank():
        pass

    template = tmp_path / "template.py"
    template.write_text("\n" * 39 + "def blank():\n    tl.arange(0, 3)\n")
    kernel = despina.jit(blank)
    assert kernel.raw_src[0] == "def blank():\n"
    kernel._unsafe_update_src("def blank():\n    tl.arange(0, 3)\n")
    key = kernel.cache_key
    kernel.raw_src, kernel.starting_line_number = [], 40
    blank.__code__ = blank.__code__.replace(co_filename=str(template))
    assert kernel.cache_key != key
    with pytest.raises(CompilationError, match=r'template\.py", line 41'):
        kernel[(1,)]()
