"""Naming a GPU, changing its figures, and reading this machine's."""

from types import SimpleNamespace

import pytest

from despina.estimate import GPUS, EstimateError, custom_gpu, estimate
from despina.estimate.gpus import describe_card
from despina.runtime.gpu import cuda


def card(name, capability, sms=0, mhz=0, memory_mhz=0, bus=0):
    attributes = {
        "MULTIPROCESSOR_COUNT": sms,
        "CLOCK_RATE": 1000 * mhz,
        "MEMORY_CLOCK_RATE": 1000 * memory_mhz,
        "GLOBAL_MEMORY_BUS_WIDTH": bus,
    }
    return SimpleNamespace(name=name, capability=capability, attribute=attributes.__getitem__, handle=0)


def test_names_ignore_case_and_separators():
    assert custom_gpu("RTX 5090") == custom_gpu("rtx_5090") == custom_gpu("RTX5090") == GPUS["rtx-5090"]


def test_the_users_own_figures_stand_for_a_card():
    own = custom_gpu(vram=80, bandwidth=3350, tflops=989, fp8_tflops=1979, link="nvlink", link_bandwidth=900)
    results = [estimate("llama-3.3-70b", gpu=gpu, precision="fp8", tp=4, batch="max") for gpu in (own, "h100")]
    assert results[0].output_tokens_per_s == results[1].output_tokens_per_s


def test_one_figure_changes_alone():
    small = custom_gpu("a100", vram=40)
    assert (small.memory_gib, small.gb_per_s, small.label) == (40, 2039, "A100 SXM (modified)")
    assert custom_gpu("h100", fp8_tflops=0).tflops == {"bf16": 989, "fp8": 0, "fp4": 0}
    assert custom_gpu("gb10", link_bandwidth=20).network.gb_per_s == 20


@pytest.mark.parametrize(
    ("base", "figures", "message"),
    [
        ("custom", {"vram": 8}, "needs --bandwidth and --tflops"),
        ("h100", {"vram": -8}, "--vram is -8"),
        ("h100", {"bandwidth": 0}, "--bandwidth is 0"),
        ("h100", {"tflops": float("nan")}, "--tflops is nan"),
        ("rtx-4090", {"link": "nvlink"}, "has no NVLink"),
        ("h100", {"link": "pci"}, "Did you mean pcie"),
    ],
)
def test_wrong_figures_are_named(base, figures, message):
    with pytest.raises(EstimateError, match=message):
        custom_gpu(base, **figures)


def test_a_known_local_card_has_the_tables_rates_and_the_drivers_memory(monkeypatch):
    monkeypatch.setattr(cuda, "device_count", lambda: 1)
    monkeypatch.setattr(cuda, "get_device", lambda index: card("NVIDIA H100 80GB HBM3", (9, 0)))
    monkeypatch.setattr(cuda, "call", lambda name, handle: {"cuDeviceTotalMem": 79 * 2**30}[name])
    gpu = custom_gpu("local")
    assert gpu == custom_gpu() and (gpu.memory_gib, gpu.gb_per_s, gpu.link.label) == (79, 3350, "NVLink")


@pytest.mark.parametrize(
    ("twin", "described"),
    [
        ("a100", card("NVIDIA A800", (8, 0), 108, 1410, 1593, 5120)),
        ("rtx-4090", card("NVIDIA GeForce RTX 4090 Twin", (8, 9), 128, 2520, 10501, 384)),
        ("rtx-5090", card("NVIDIA GeForce RTX 5090 Twin", (12, 0), 170, 2407, 14001, 512)),
    ],
)
def test_an_unknown_cards_clocks_give_its_twins_data_sheet(twin, described):
    gpu = describe_card(described, 2**30)
    assert gpu.tflops == pytest.approx(GPUS[twin].tflops, rel=0.01)
    assert gpu.gb_per_s == pytest.approx(GPUS[twin].gb_per_s, rel=0.01)


def test_without_a_usable_card(monkeypatch):
    with pytest.raises(EstimateError, match="--gpu custom"):
        describe_card(card("Tesla T4", (7, 5)), 2**30)
    monkeypatch.setattr(cuda, "device_count", lambda: 0)
    assert custom_gpu() == GPUS["h100"]
    with pytest.raises(EstimateError, match="no NVIDIA GPU"):
        custom_gpu("local")


@pytest.mark.gpu
def test_this_card():
    import torch

    gpu = custom_gpu("local")
    assert gpu.memory_gib * 2**30 == torch.cuda.get_device_properties(0).total_memory
    assert 100 < gpu.gb_per_s < 20000 and 10 < gpu.tflops["bf16"] < 10000
