"""The GPUs: data-sheet figures, this machine's card, or the user's own figures."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from typing import Any

from despina.core.targets import TARGETS
from despina.estimate.names import choose, find
from despina.estimate.records import EstimateError, Gpu, Link, Rate

# The hop latencies are those that NCCL's own tuning model assumes for small messages.
NVLINK_HOP_S, PCIE_HOP_S, NETWORK_HOP_S = 0.5e-6, 1e-6, 5e-6
PCIE_4 = Link(label="PCIe 4", gb_per_s=64, hop_s=PCIE_HOP_S)
PCIE_5 = Link(label="PCIe 5", gb_per_s=128, hop_s=PCIE_HOP_S)
CLUSTER_NETWORK = Link(label="a 400 Gbit/s network", gb_per_s=100, hop_s=NETWORK_HOP_S)
SPARK_NETWORK = Link(label="200 Gbit/s Ethernet", gb_per_s=50, hop_s=NETWORK_HOP_S)


def _gpu(name: str, label: str, gib: float, gb_per_s: float, *rates: float, pcie: Link, nvlink: float = 0) -> Gpu:
    bf16, fp8, fp4 = rates
    return Gpu(
        name=name,
        label=label,
        memory_gib=gib,
        gb_per_s=gb_per_s,
        tflops={"bf16": bf16, "fp8": fp8, "fp4": fp4},
        link=Link(label="NVLink", gb_per_s=nvlink, hop_s=NVLINK_HOP_S) if nvlink else pcie,
        pcie=pcie,
        network=CLUSTER_NETWORK,
    )


# Memory is the nominal size, but for the L40S (with ECC), the B300 and the GB10, where programs see much less.
GPUS = {
    gpu.name: gpu
    for gpu in (
        _gpu("a100", "A100 SXM", 80, 2039, 312, 0, 0, pcie=PCIE_4, nvlink=600),
        _gpu("rtx-3090", "RTX 3090", 24, 936, 71.2, 0, 0, pcie=PCIE_4),
        _gpu("rtx-4090", "RTX 4090", 24, 1008, 165.2, 330.3, 0, pcie=PCIE_4),
        _gpu("l40s", "L40S", 45, 864, 362, 733, 0, pcie=PCIE_4),
        _gpu("h100", "H100 SXM", 80, 3350, 989, 1979, 0, pcie=PCIE_5, nvlink=900),
        _gpu("h200", "H200 SXM", 141, 4800, 989, 1979, 0, pcie=PCIE_5, nvlink=900),
        _gpu("b200", "B200", 180, 8000, 2250, 4500, 9000, pcie=PCIE_5, nvlink=1800),
        _gpu("b300", "B300", 268.6, 8000, 2250, 4500, 13500, pcie=PCIE_5, nvlink=1800),
        _gpu("rtx-5090", "RTX 5090", 32, 1792, 209.5, 419, 1676, pcie=PCIE_5),
        _gpu("rtx-pro-6000", "RTX PRO 6000", 96, 1792, 503.8, 1008, 2015, pcie=PCIE_5),
        _gpu("rtx-pro-6000-server", "RTX PRO 6000 Server", 96, 1597, 468, 936, 1871, pcie=PCIE_5),
        # Only its FP4 rate is published; the others are in the RTX PRO's proportions. A machine has one.
        replace(_gpu("gb10", "GB10", 120, 273, 125, 250, 500, pcie=SPARK_NETWORK), network=SPARK_NETWORK, per_node=1),
    )
}

# The driver's names. PCIe, NVL, laptop and Max-Q parts are slower than their namesakes, and match none of these.
_DRIVER_NAMES = {
    "a100": r"A100-SXM4-80GB",
    "rtx-3090": r"GeForce RTX 3090",
    "rtx-4090": r"GeForce RTX 4090",
    "l40s": r"L40S",
    "h100": r"H100( 80GB HBM3| SXM.*)",
    "h200": r"H200",
    "b200": r"B200",
    "b300": r"B300( SXM.*)?",
    "rtx-5090": r"GeForce RTX 5090",
    "rtx-pro-6000": r"RTX PRO 6000 Blackwell Workstation Edition",
    "rtx-pro-6000-server": r"RTX PRO 6000 Blackwell Server Edition",
    "gb10": r"GB10",
}


def describe_card(card: Any, memory_bytes: int) -> Gpu:
    """A card of the table with the memory that its driver reports, or else figures from its clocks and widths."""
    label, gib = card.name.removeprefix("NVIDIA "), memory_bytes / 2**30
    for name, pattern in _DRIVER_NAMES.items():
        if re.fullmatch(pattern, label):
            return replace(GPUS[name], name="local", label=f"{GPUS[name].label} (local)", memory_gib=gib)
    # The card's own `target` raises for one that the compiler cannot use, which can still be estimated.
    major, minor = card.capability
    target = TARGETS.get(f"sm_{major}{minor}")
    if not target or not target.multiprocessor.bf16_flops:
        raise EstimateError(
            f"the tensor-core rates of this {label} are not known. "
            "Give its figures: --gpu custom --vram GIB --bandwidth GB/S --tflops TFLOP/S"
        )
    generation = target.multiprocessor
    tera_clocks = card.attribute("MULTIPROCESSOR_COUNT") * card.attribute("CLOCK_RATE") / 1e9
    halved = 0.5 if "GeForce" in label else 1
    per_clock = generation.bf16_flops * halved, generation.fp8_flops * halved, generation.fp4_flops
    rates = [flops * tera_clocks for flops in per_clock]
    # The clock is in kHz and the bus in bits, which move on both edges.
    gb_per_s = 2 * card.attribute("MEMORY_CLOCK_RATE") * card.attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8e6
    return _gpu("local", f"{label} (local)", gib, gb_per_s, *rates, pcie=PCIE_5 if card.capability >= (9,) else PCIE_4)


def local_gpu() -> Gpu | None:
    from despina.runtime.gpu import cuda

    if not cuda.device_count():
        return None
    card = cuda.get_device(0)
    return describe_card(card, int(cuda.call("cuDeviceTotalMem", card.handle)))


def gpu_named(name: str | None) -> Gpu:
    """With no name, this machine's card, or an H100 where it has none."""
    if name is None:
        return local_gpu() or GPUS["h100"]
    if not find(name, {"local": True}):
        return choose("GPU", name, GPUS, others=["local", "custom"])
    if gpu := local_gpu():
        return gpu
    raise EstimateError(f"this machine has no NVIDIA GPU. Name one with --gpu: {', '.join(GPUS)}.")


def custom_gpu(
    base: str | Gpu | None = None,
    *,
    vram: float | None = None,
    bandwidth: float | None = None,
    tflops: float | None = None,
    fp8_tflops: float | None = None,
    fp4_tflops: float | None = None,
    link: str | None = None,
    link_bandwidth: float | None = None,
) -> Gpu:
    """`base` with some figures changed, in GiB, GB/s and TFLOP/s. The base "custom" needs the first three."""
    essential = {"vram": vram, "bandwidth": bandwidth, "tflops": tflops}
    figures = essential | {"fp8-tflops": fp8_tflops, "fp4-tflops": fp4_tflops, "link-bandwidth": link_bandwidth}
    for option, value in figures.items():
        lacking = value == 0 and option.startswith("fp")
        if value is not None and not lacking and not (math.isfinite(value) and 1e-3 <= value <= 1e6):
            raise EstimateError(f"--{option} is {value:g}, and must be between 0.001 and 1,000,000.")
    missing = [f"--{option}" for option, value in essential.items() if value is None]
    if isinstance(base, Gpu):
        gpu = base
    elif find(base, {"custom": True}) if base else not missing:
        if missing:
            raise EstimateError(f"a custom GPU needs {' and '.join(missing)} too.")
        gpu = _gpu("custom", "custom GPU", 0, 0, 0, 0, 0, pcie=PCIE_5)
    else:
        gpu = gpu_named(base)

    joined = gpu.link
    if link is not None:
        nvlink = Link(label="NVLink", gb_per_s=link_bandwidth or 0, hop_s=NVLINK_HOP_S)
        joined = choose("link", link, {"nvlink": gpu.link if gpu.link != gpu.pcie else nvlink, "pcie": gpu.pcie})
        if not joined.gb_per_s:
            raise EstimateError(f"the {gpu.label} has no NVLink. To suppose one, add --link-bandwidth GB/S.")
    if link_bandwidth:
        joined = replace(joined, label=f"a {link_bandwidth:g} GB/s link", gb_per_s=link_bandwidth)
    rates: dict[Rate, float | None] = {"bf16": tflops, "fp8": fp8_tflops, "fp4": fp4_tflops}
    changed = replace(
        gpu,
        memory_gib=vram or gpu.memory_gib,
        gb_per_s=bandwidth or gpu.gb_per_s,
        tflops=gpu.tflops | {rate: value for rate, value in rates.items() if value is not None},
        link=joined,
        network=joined if gpu.per_node == 1 else gpu.network,
    )
    if gpu.name != "custom" and any(value is not None for value in figures.values()):
        return replace(changed, name="custom", label=f"{gpu.label} (modified)")
    return changed
