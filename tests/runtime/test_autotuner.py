"""The autotuner. On the CPU it times only with a `do_bench` of the caller's, so these tests script the times."""

import numpy as np
import pytest
import torch

import despina
import despina.language as tl
from despina import Config
from despina.core.errors import CompileTimeAssertionFailure
from despina.runtime.errors import AutotunerError

CONFIGS = [Config({"BLOCK": size}) for size in (8, 16, 32)]


@despina.jit
def add_one(x, out, count, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK <= 32)
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + offsets, tl.load(x + offsets, mask=offsets < count) + 1, mask=offsets < count)


def grid(meta):
    return (despina.cdiv(meta["count"], meta["BLOCK"]),)


class Timer:
    """Runs each candidate three times. The second that it is given is the fastest."""

    def __init__(self):
        self.calls = 0

    def __call__(self, call, quantiles):
        for _ in range(3):
            call()
        self.calls += 1
        return [1.0 if self.calls == 2 else 2.0] * len(quantiles)


def tuned(kernel=add_one, configs=CONFIGS, **options):
    return despina.autotune(configs, ["count"], **{"do_bench": Timer(), **options})(kernel)


def test_the_fastest_is_kept_for_each_key_and_dtype():
    kernel, x = tuned(), torch.zeros(40)
    for _ in range(2):
        kernel[grid](x, x.clone(), 40)
    assert kernel.best_config is CONFIGS[1] and kernel.do_bench.calls == 3
    kernel[grid](x, x.clone(), count=39)
    kernel[grid](x.half(), x.clone(), 40)
    assert len(kernel.cache) == 3


def test_without_a_timer_the_cpu_runs_the_first_that_compiles():
    kernel, x = tuned(configs=[Config({"BLOCK": 64}), *CONFIGS], do_bench=None), np.zeros(40)
    kernel[grid](x, x, 40)
    assert kernel.best_config is CONFIGS[0] and not kernel.cache and (x == 1).all()


@pytest.mark.parametrize("options", [{}, {"restore_value": ["out"]}])
def test_an_update_in_place_happens_once(backend, options):
    x = torch.zeros(50, device=backend.device)
    tuned(**options)[grid](x[5:], x[5:45], 40)
    assert x.tolist() == [0] * 5 + [1] * 40 + [0] * 5


def test_without_room_for_a_copy_nothing_is_timed(monkeypatch):
    monkeypatch.setattr("despina.runtime.autotune.snapshot._host_scratch", lambda nbytes: None)
    x = np.zeros(40)
    with pytest.warns(despina.DespinaWarning, match="no room to save the 320 bytes"):
        tuned()[grid](x, x, 40)
    assert (x == 1).all()


def test_what_only_a_losing_candidate_writes_is_put_back(backend):
    @despina.jit
    def partial_sums(out, count, BLOCK: tl.constexpr):
        tl.store(out + tl.program_id(0), BLOCK)

    out = torch.zeros(8, device=backend.device)
    tuned(partial_sums)[grid](out, 64)
    assert out.tolist() == [16] * 4 + [0] * 4


def test_atomics_are_undone_and_reset_to_zero_still_zeroes():
    @despina.jit
    def tally(total, count, BLOCK: tl.constexpr):
        tl.atomic_add(total, count)

    for options, expected in (({}, 12), ({"reset_to_zero": ["total"]}, 7)):
        total = torch.tensor([5], dtype=torch.int32)
        tuned(tally, **options)[(1,)](total, 7)
        assert total.item() == expected


def test_a_pointer_from_memory_stops_tuning_unless_the_caller_answers_for_it():
    @despina.jit
    def indirect(table, count, BLOCK: tl.constexpr):
        pointer = tl.load(table).to(tl.pointer_type(tl.float32))
        tl.store(pointer, tl.load(pointer) + 1)

    x = torch.zeros(1)
    with pytest.warns(despina.DespinaWarning, match="comes from memory"):
        tuned(indirect)[(1,)](torch.tensor([x.data_ptr()]), 2)
    assert x.item() == 1
    kernel = tuned(indirect, restore_value=[])
    kernel[(1,)](torch.tensor([x.data_ptr()]), 2)
    assert kernel.do_bench.calls == 3


def test_pruning():
    def drop_first(configs, arguments, **keywords):
        assert arguments["count"] == 40
        return configs[1:]

    x, configs = np.zeros(40), [Config({"BLOCK": 4}), *CONFIGS]
    pruning = {"early_config_prune": drop_first, "perf_model": lambda BLOCK, **rest: -BLOCK, "top_k": 2}
    kernel = tuned(configs=configs, prune_configs_by=pruning)
    kernel[grid](x, x.copy(), 40)
    assert list(kernel.configs_timings) == [CONFIGS[2], CONFIGS[1]]
    assert len(kernel.warmup(x, x, 40, grid=grid)) == 2


@pytest.mark.parametrize(("top_k", "kept"), [(0.5, 2), (0.01, 1), (1.0, 4), (np.int64(3), 3), (9, 4)])
def test_top_k_counts_what_early_pruning_left(top_k, kept):
    configs = [Config({"BLOCK": 1 << power}) for power in range(6)]
    pruning = {"early_config_prune": lambda configs, *args, **kwargs: configs[:4], "perf_model": lambda **all: 1}
    kernel = tuned(configs=configs, prune_configs_by=pruning | {"top_k": top_k})
    assert len(kernel.warmup(np.zeros(8), np.zeros(8), 8, grid=grid)) == kept


@pytest.mark.parametrize("top_k", [0, -1, -0.5, 1.5, "2"])
def test_a_top_k_that_keeps_nothing_is_refused(top_k):
    kernel = tuned(prune_configs_by={"perf_model": lambda **all: 1, "top_k": top_k})
    with pytest.raises(AutotunerError, match="top_k"):
        kernel[grid](np.zeros(8), np.zeros(8), 8)


def test_hooks_surround_each_trial():
    log = []
    configs = [Config({"BLOCK": size}, pre_hook=lambda arguments: log.append(arguments["BLOCK"])) for size in (8, 16)]
    kernel = tuned(
        configs=configs,
        pre_hook=lambda arguments, reset_only=False: log.append("reset" if reset_only else "before"),
        post_hook=lambda arguments, exception: log.append("after"),
    )
    kernel[grid](np.zeros(8), np.zeros(8), 8)
    assert log[-20:] == [8, "before", "after"] * 3 + [16, "before", "after"] * 3 + ["reset", 16]


def test_choices_can_be_kept_on_disk(tmp_path):
    first, second, x = tuned(cache_results=True), tuned(cache_results=True), np.zeros(40)
    with despina.configure(cache_dir=tmp_path):
        first[grid](x, x, 40)
        second[grid](x, x, 40)
    assert (second.best_config, second.do_bench.calls) == (CONFIGS[1], 0) and (x == 2).all()


def test_heuristics_see_the_configuration_and_each_other():
    @despina.heuristics({"HALF": lambda given: given["BLOCK"] // 2, "LAST": lambda given: given["HALF"] - 1})
    @despina.jit
    def kernel(out, count, BLOCK: tl.constexpr, HALF: tl.constexpr, LAST: tl.constexpr):
        tl.store(out, LAST)

    out = np.zeros(1)
    tuned(kernel)[(1,)](out, 2)
    assert out[0] == 7


def test_what_cannot_be_tuned_says_why():
    x = np.zeros(40)
    with pytest.raises(AutotunerError, match="Conflicting meta-parameters: BLOCK"):
        tuned()[grid](x, x, 40, BLOCK=8)
    with pytest.raises(AutotunerError, match="must keep a configuration"):
        tuned(prune_configs_by={"early_config_prune": lambda *args, **kwargs: []})[grid](x, x, 40)
    with pytest.raises(CompileTimeAssertionFailure):
        tuned(configs=[Config({"BLOCK": 64}), Config({"BLOCK": 128})])[grid](x, x, 40)
