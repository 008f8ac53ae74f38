"""`despina.testing`."""

import time

import pytest
import torch

import despina
from despina import testing
from despina.runtime.timing import summarize


def test_summaries():
    times = [4.0, 1.0, 2.0, 9.0]
    assert [summarize(times, None, mode) for mode in ("min", "max", "mean", "median")] == [1, 9, 4, 3]
    assert summarize(times, [0, 0.5, 1], "mean") == [1, 3, 9] and summarize(times, [0.5], "mean") == 3


def test_do_bench_times_the_host_where_kernels_run_there():
    with despina.configure(interpret=True):
        assert 2 <= testing.do_bench(lambda: time.sleep(0.002), warmup=1, rep=20, return_mode="min") < 200
    with pytest.raises(ValueError, match="return_mode must be one of"):
        testing.do_bench(print, return_mode="best")


def test_a_sweep_prints_and_saves_its_table(tmp_path, capsys):
    @testing.perf_report(
        testing.Benchmark(["m", "n"], [2, (3, 4)], "power", [1, 2], ["one", "two"], "", {"scale": 0.5})
    )
    def area(m, n, power, scale):
        return scale * (m * n) ** power, 0, 100

    area.run(print_data=True, save_path=tmp_path, save_precision=1)
    assert (tmp_path / ".csv").read_text().split() == ["m,n,one,two", "2,2,2.0,8.0", "3,4,6.0,72.0"]
    assert "72.0" in capsys.readouterr().out


def test_assert_close():
    testing.assert_close(torch.tensor([1.0, torch.nan]).bfloat16(), [1.005, float("nan")])
    with pytest.raises(AssertionError):
        testing.assert_close(torch.ones(2), [1.0, 1.005], atol=lambda dtype: 1e-3)
