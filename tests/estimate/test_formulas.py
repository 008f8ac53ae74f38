"""The performance model, against arithmetic done by hand and against what must hold for any setup."""

import random
import re
from dataclasses import replace

import numpy as np
import pytest

from despina.estimate import GPUS, PRECISIONS, PRESETS, Efficiency, EstimateError, custom_gpu, estimate
from despina.estimate.formulas import units
from despina.estimate.formulas.links import all_reduce_s
from despina.estimate.formulas.memory import fits
from despina.estimate.formulas.timing import experts_touched, mean_keys

GIB = 2**30
IDEAL = Efficiency(tensor_cores=1, expert_tensor_cores=1, bandwidth=1, layer_s=0, token_s=0, link=1, all_reduce_s=0)


def work(phase, name):
    return next(part for part in phase.work if part.name == name)


@pytest.mark.parametrize(
    ("name", "total", "active"),
    [
        ("llama-3.1-8b", 8_030_261_248, None),
        ("llama-3.3-70b", 70_553_706_496, None),
        ("llama-3.1-405b", 405_853_388_800, None),
        ("gpt-oss-20b", 20.91e9, 3.6e9),
        ("gpt-oss-120b", 116.83e9, 5.1e9),
        ("qwen3-30b-a3b", 30_532_122_624, 3.0e9),
        ("deepseek-r1", 671.03e9, 37e9),
    ],
)
def test_presets_have_the_published_parameter_counts(name, total, active):
    result = estimate(name, gpu="h100")
    # Llama has no biases, so its counts are exact.
    assert result.parameters == (pytest.approx(total, rel=5e-4) if active else total)
    assert not active or result.active_parameters == pytest.approx(active, rel=0.02)


@pytest.mark.parametrize(("name", "gib"), [("gpt-oss-20b", 11.27), ("gpt-oss-120b", 59.02)])
def test_weights_are_as_large_as_the_published_gguf_files(name, gib):
    assert estimate(name, gpu="gb10", other_precision="q8_0").memory.weights / GIB == pytest.approx(gib, rel=0.005)


@pytest.mark.parametrize(("precision", "bytes_each"), [("bf16", 2), ("fp8", 1), ("nvfp4", 9 / 16), ("mxfp4", 17 / 32)])
def test_weights_carry_their_scales_and_the_embedding_and_head_stay_wide(precision, bytes_each):
    layers = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
    expected = layers * bytes_each + 2 * (8_030_261_248 - layers)
    assert estimate("llama-3.1-8b", gpu="h100", precision=precision).memory.weights == expected


@pytest.mark.parametrize(
    ("name", "tp", "kv_precision", "expected"),
    [
        ("llama-3.3-70b", 1, "bf16", 80 * 2000 * 2 * 8 * 128 * 2),
        ("llama-3.3-70b", 4, "fp8", 80 * 2000 * 2 * 2 * 128),
        ("llama-3.3-70b", 32, "fp8", 80 * 2000 * 2 * 1 * 128),
        ("gpt-oss-20b", 1, "bf16", (12 * 2000 + 12 * 128) * 2 * 8 * 64 * 2),
        ("deepseek-r1", 1, "bf16", 61 * 2000 * 576 * 2),
        ("deepseek-r1", 8, "bf16", 61 * 2000 * 576 * 2),
    ],
)
def test_cache_of_grouped_sliding_and_latent_attention(name, tp, kv_precision, expected):
    assert estimate(name, gpu="h200", tp=tp, kv_precision=kv_precision, batch=3).memory.kv_cache == 3 * expected


def test_the_cache_follows_the_weights_unless_it_is_given():
    def cache(**settings):
        return estimate("llama-3.1-8b", gpu="h100", **settings).setup.kv_precision.name

    assert (cache(), cache(precision="fp8"), cache(precision="int4")) == ("bf16", "fp8", "bf16")
    assert cache(precision="fp8", kv_precision="bf16") == "bf16"


def test_mean_keys_is_the_mean():
    for first, last, window in [
        (1, 1, 5),
        (1, 9, 4),
        (5, 9, 2),
        (5, 9, 4),
        (5, 9, 5),
        (5, 9, 9),
        (5, 9, 30),
        (3, 8, 0),
    ]:
        assert mean_keys(first, last, window) == pytest.approx(np.minimum(np.arange(first, last + 1), window).mean())


@pytest.mark.parametrize("tokens", [1, 5, 40])
def test_experts_touched_agrees_with_drawing_routes(tokens):
    routes = np.random.default_rng(0).random((500, tokens, 32)).argsort(-1)[..., :4]
    drawn = np.mean([len(np.unique(route)) for route in routes])
    assert experts_touched(32, 4, tokens) == pytest.approx(drawn, rel=0.02)


def test_one_token_takes_the_time_to_read_the_active_weights():
    for name in ("llama-3.1-8b", "qwen3-30b-a3b"):
        result = estimate(name, gpu="h100", input_len=1, output_len=2, efficiency=IDEAL)
        assert result.timing.per_token_s == pytest.approx(2 * result.active_parameters / 3350e9, rel=0.01)


def test_prefill_counts_two_flops_a_weight_and_causal_attention():
    prefill = estimate("llama-3.1-8b", gpu="h100", input_len=4096, efficiency=IDEAL).timing.prefill
    flops = 2 * 4096 * 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336) + 2 * 4096 * 128256
    assert work(prefill, "matmuls").flops == flops
    assert work(prefill, "matmuls").seconds == pytest.approx(flops / 989e12, rel=0.03)
    assert work(prefill, "attention").flops == 32 * 32 * 4 * 128 * (4096 * 4097 // 2)


def test_latent_decoding_works_on_the_latent():
    result = estimate("deepseek-r1", gpu="b200", tp=8, input_len=999, output_len=2)
    assert work(result.timing.decode, "attention").flops == 61 * 1000 * 16 * 2 * (576 + 512)


def test_a_format_that_the_gpu_lacks_runs_at_the_bf16_rate():
    def compute_s(gpu, precision):
        result = estimate("llama-3.1-8b", gpu=gpu, precision=precision, input_len=8000)
        return work(result.timing.prefill, "matmuls").compute_s, bool(result.notes)

    assert compute_s("h100", "nvfp4") == (compute_s("h100", "bf16")[0], True)
    assert compute_s("a100", "fp8") == (compute_s("a100", "bf16")[0], True)
    assert compute_s("b200", "nvfp4") == (pytest.approx(compute_s("b200", "bf16")[0] / 4, rel=1e-3), False)


def test_all_reduce_by_ring_and_by_tree():
    setup = estimate("llama-3.3-70b", gpu="h100", tp=8, efficiency=IDEAL).setup
    assert all_reduce_s(setup, "ring", 1e9) == pytest.approx(14 * 0.5e-6 + 1.75e9 / 450e9)
    assert all_reduce_s(setup, "tree", 1e9) == pytest.approx(6 * 0.5e-6 + 2e9 / 450e9)
    two_nodes = all_reduce_s(setup, "ring", 1e9) + 2 * 5e-6 + 1e9 / 8 / 50e9
    assert all_reduce_s(replace(setup, tp=16), "ring", 1e9) == pytest.approx(two_nodes)

    times = {name: estimate("llama-3.3-70b", gpu="h100", tp=8, all_reduce=name).timing for name in ("auto", "ring")}
    assert (times["auto"].prefill.all_reduce, times["auto"].decode.all_reduce) == ("ring", "tree")
    assert times["auto"].per_token_s < times["ring"].per_token_s


def test_lower_precision_and_slower_links_raise_the_share_of_communication():
    def shares(gpu):
        return [row.communication_share for row in estimate("llama-3.3-70b", gpu=gpu, tp=4, batch=64).by_precision]

    nvlink, pcie = shares("b200"), shares(custom_gpu("b200", link="pcie"))
    assert 0 < nvlink[0] < nvlink[1] < nvlink[2] < pcie[0] < pcie[1] < pcie[2]


@pytest.mark.parametrize(
    ("verdict", "cause", "remedy", "settings"),
    [
        ("decode-bound", "reading the weights", "A batch of 8", {"tp": 4}),
        ("decode-bound", "reading the KV cache", "An FP8 cache", {"tp": 8, "batch": "max", "output_len": 8000}),
        ("prefill-bound", "arithmetic of the matmuls", "FP8 weights", {"tp": 4, "input_len": 9000, "output_len": 9}),
        ("communication-bound", "PCIe 4", "NVLink", {"gpu": "l40s", "tp": 8, "batch": 64, "output_len": 9}),
        ("out of VRAM", "short", "2 GPUs would fit", {}),
    ],
)
def test_verdicts_name_a_cause_and_a_remedy(verdict, cause, remedy, settings):
    result = estimate("llama-3.3-70b", **{"gpu": "h100"} | settings)
    assert result.verdict == verdict and cause in result.summary
    assert any(remedy in line for line in result.advice)


def test_following_advice_gives_the_figure_that_it_promised():
    def ask(**changes):
        return estimate("llama-3.3-70b", **{"gpu": "rtx-pro-6000", "tp": 8, "batch": 64} | changes)

    promised = {line.partition(" would")[0]: line for line in ask().advice}
    for words, rate in {
        "FP8 weights and FP8 cache": ask(precision="fp8").output_tokens_per_s,
        "A batch of 256": ask(batch=256).output_tokens_per_s,
    }.items():
        assert f" {units.figure(rate)} tokens/s" in promised[words]
    line = next(line for line in ask(output_len=9).advice if "replicas" in line)
    rate = 4 * ask(output_len=9, tp=2, batch=16).output_tokens_per_s
    assert line.startswith(f"4 replicas of 2 GPUs, each with a batch of 16, would give {units.figure(rate)} tokens/s")


def test_what_holds_for_any_setup():
    rng, verdicts = random.Random(0), set()
    for _ in range(120):
        settings = {
            "gpu": rng.choice(list(GPUS)),
            "precision": rng.choice(list(PRECISIONS)),
            "tp": rng.choice([1, 2, 4, 8, 16]),
            "batch": rng.choice([1, 7, 300, "max"]),
            "input_len": rng.choice([1, 100, 8193, 30000]),
            "output_len": rng.choice([1, 2, 500]),
        }
        result = estimate(rng.choice(list(PRESETS)), **settings)
        setup, times = result.setup, result.timing
        verdicts.add(result.verdict)
        assert (times is not None) == (setup.batch <= result.largest_batch) == (result.verdict != "out of VRAM")
        assert not fits(replace(setup, batch=result.largest_batch + 1))
        if result.largest_context < setup.model.max_context:
            assert not fits(replace(setup, input_len=result.largest_context, output_len=1))
        if not times:
            assert result.output_tokens_per_s == 0 and result.advice
            continue
        assert result.largest_context >= setup.input_len + setup.output_len
        assert times.prefill_share + times.decode_share + times.communication_share == pytest.approx(1)
        seconds = times.first_token_s + (setup.output_len - 1) * times.per_token_s
        assert result.output_tokens_per_s == pytest.approx(setup.batch * setup.output_len / seconds)
        for part in (*times.prefill.work, *times.decode.work):
            assert part.bytes <= part.seconds * setup.gpu.gb_per_s * 1e9
            assert part.flops <= part.seconds * max(setup.gpu.tflops.values()) * 1e12
    assert len(verdicts) == 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tp": 3}, "tp 3 does not divide the 32 attention heads of llama-3.1-8b. Choose from 1, 2, 4, 8, 16, 32."),
        ({"tp": 0}, "tp is 0"),
        ({"batch": -1}, "the batch is -1"),
        ({"batch": "most"}, "'most'"),
        ({"input_len": -5}, "the input length is -5"),
        ({"input_len": 10**400}, "the input length is 1000"),
        ({"output_len": 1.5}, "the output length is 1.5"),
        ({"gpu": "h1000"}, "Did you mean h100"),
        ({"gpu": "4090"}, "Did you mean rtx-4090"),
        ({"precision": "nvpf4"}, "Did you mean nvfp4"),
        ({"kv_precision": "int4"}, "unknown KV precision 'int4'"),
        ({"all_reduce": "rng"}, "Did you mean ring"),
    ],
)
def test_impossible_settings_are_named(settings, message):
    with pytest.raises(EstimateError, match=message):
        estimate("llama-3.1-8b", **{"gpu": "h100"} | settings)


def test_a_tp_must_suit_the_kv_heads_too():
    with pytest.raises(EstimateError, match="the 4 KV heads"):
        estimate(replace(PRESETS["llama-3.1-8b"], heads=28, kv_heads=4), gpu="h100", tp=7)


def test_a_request_past_the_models_limit_is_too_long():
    assert estimate("qwen3-30b-a3b", gpu="h200", input_len=39960).verdict == "decode-bound"
    result = estimate("qwen3-30b-a3b", gpu="h200", input_len=39961)
    assert (result.verdict, result.timing, result.output_tokens_per_s, result.largest_batch) == ("too long", None, 0, 0)
    assert "allows 40,960" in result.summary and result.advice == ["An input length of 39,960 fits."]


@pytest.mark.parametrize("batch", [1, 40])
@pytest.mark.parametrize(("input_len", "output_len"), [(200_000, 1000), (100, 200_000), (200_000, 200_000)])
@pytest.mark.parametrize("scale", [1, 4])
def test_advised_lengths_fit_as_given_and_are_the_longest(batch, input_len, output_len, scale):
    asked = {"gpu": "h100", "batch": batch, "input_len": input_len // scale, "output_len": output_len // scale}
    lines = [line for line in estimate("llama-3.1-8b", **asked).advice if "length of" in line]
    if not lines:
        assert (batch, scale) == (1, 4)
        return
    given = {f"{end}_len": int(n.replace(",", "")) for end, n in re.findall(r"(\w+) length of ([\d,]+)", lines[0])}
    followed = estimate("llama-3.1-8b", **asked | given)
    assert followed.timing and followed.setup.input_len + followed.setup.output_len == followed.largest_context


@pytest.mark.parametrize(("link", "blamed"), [("pcie", "PCIe 5"), ("nvlink", "a 400 Gbit/s network")])
def test_the_link_that_takes_longest_is_blamed(link, blamed):
    card = custom_gpu("h200", link=link)
    if link == "nvlink":
        card = replace(card, network=replace(card.network, gb_per_s=5))
    result = estimate("llama-3.1-405b", gpu=card, tp=16, batch=64, input_len=4000, output_len=100)
    assert result.verdict == "communication-bound" and result.summary.endswith(f"of that is over {blamed}.")


def test_units():
    assert [units.figure(x) for x in (0, 1.005, 9.996, 99.96, 12345.5)] == ["0", "1.00", "10.0", "100", "12,346"]
    assert [units.duration(x) for x in (0.0021, 0.9996, 900)] == ["2.10 ms", "1.00 s", "15.0 min"]
    assert [units.size(x) for x in (2048, 5 * 2**20, 1023 * 2**20)] == ["2.00 KiB", "5.00 MiB", "1.00 GiB"]
    assert [units.percent(x) for x in (0, 0.001, 0.125)] == ["0%", "<1%", "13%"]
