"""The GEMMs that the planner is timed on: layers of published models, in each format, at 1 to 4,096 tokens.

`timings.csv` also has mixtures of experts and gated activations, which `measure.py` does not draw.
"""

import functools
import random
from typing import NamedTuple

import torch

from despina import ops
from despina.ops.device import DeviceInfo
from despina.ops.gemm.launch import Launch
from despina.ops.gemm.plans import Problem
from despina.ops.gemm.request import Matrix, Request
from despina.ops.quantization.formats import FOUR_BIT
from despina.ops.rowwise.activation import as_activation


class Model(NamedTuple):
    hidden: int
    qkv: int
    attention: int
    inner: int
    experts: int = 0
    top_k: int = 0


MODELS = {
    "llama-3.2-1b": Model(2048, 3072, 2048, 8192),
    "llama-3.1-8b": Model(4096, 6144, 4096, 14336),
    "llama-3.3-70b": Model(8192, 10240, 8192, 28672),
    "qwen2.5-7b": Model(3584, 4608, 3584, 18944),
    "qwen3-0.6b": Model(1024, 4096, 2048, 3072),
    "qwen3-32b": Model(5120, 10240, 8192, 25600),
    "phi-3-mini": Model(3072, 9216, 3072, 8192),
    "gemma-2-2b": Model(2304, 4096, 2048, 9216),
    "llama-2-13b": Model(5120, 15360, 5120, 13824),
    "qwen2.5-1.5b": Model(1536, 2048, 1536, 8960),
    "qwen3-4b": Model(2560, 6144, 4096, 9728),
    "internlm2-20b": Model(6144, 8192, 6144, 16384),
    "yi-34b": Model(7168, 9216, 7168, 20480),
    "llama-3.3-70b/8": Model(8192, 1280, 1024, 3584),
    "gpt-oss-20b": Model(2880, 5120, 4096, 2880, 32, 4),
    "qwen3-30b-a3b": Model(2048, 5120, 4096, 768, 128, 8),
    "olmoe-1b-7b": Model(2048, 6144, 2048, 1024, 64, 8),
}
# No constant is fitted to these, nor to any weight of `despina bench unseen`.
HELD_OUT = ("qwen2.5-7b", "qwen3-32b", "gemma-2-2b", "olmoe-1b-7b")
LAYERS = ("qkv", "out", "gate_up", "down")
# The formats of the activations and of the weight. "plain" is a weight that was not reordered for the card, and
# "fast" is FP8's fast accumulation.
FORMATS = {
    "bf16": (None, None),
    "fp8": ("fp8", "fp8"),
    "fp8_fast": ("fp8", "fp8"),
    "fp8_block": ("fp8_block", "fp8_block"),
    "bf16_fp8": (None, "fp8"),
    "mxfp4": (None, "mxfp4"),
    "nvfp4": (None, "nvfp4"),
    "int4": (None, "int4"),
    "mxfp4_plain": (None, "mxfp4"),
    "fp8_int4": ("fp8", "int4"),
    "fp8_nvfp4": ("fp8", "nvfp4"),
}
# Token counts are drawn from each of these ranges. Most lie in the middle, where the choice is hardest.
_TOKEN_RANGES = ((2, 16), (17, 64), (65, 128), (129, 256), (257, 512), (33, 512), (513, 1500), (1501, 4096))


class Case(NamedTuple):
    model: str
    layer: str
    format: str
    tokens: int
    # Whether a "gate_up" layer applies its activation.
    gated: bool = False
    # Without it, the last tile was the short one, as it is for activations that are stored transposed.
    short_first: bool = True

    @property
    def experts(self) -> int:
        return MODELS[self.model].experts if self.layer in ("gate_up", "down") else 0

    @property
    def weight_shape(self) -> tuple[int, ...]:
        hidden, qkv, attention, inner, *_ = MODELS[self.model]
        shapes = (qkv, hidden), (hidden, attention), (2 * inner, hidden), (hidden, inner)
        shape = shapes[LAYERS.index(self.layer)]
        return (self.experts, *shape) if self.experts else shape


def cases(format: str, rounds: int, seed: int) -> list[Case]:
    """Each round has a token count from each range, on layers that are drawn at random.

    None is a multiple of 16, for which each kernel would be compiled once more.
    """
    generator = random.Random(f"{format} {seed}")
    dense = [name for name, model in MODELS.items() if not model.experts]
    counts = [generator.randint(*bounds) for _ in range(rounds) for bounds in _TOKEN_RANGES]
    counts = [count - (count % 16 == 0) for count in counts]
    return [Case(generator.choice(dense), generator.choice(LAYERS), format, count) for count in counts]


def weight_of(case: Case, device: str) -> Matrix:
    values = torch.randn(case.weight_shape, dtype=torch.bfloat16, device=device)
    format = FORMATS[case.format][1]
    if format is None:
        return values
    return ops.quantize(
        values, format, layout="fragments" if format in FOUR_BIT and "plain" not in case.format else "plain"
    )


def request_of(case: Case, weight: Matrix) -> Request:
    """The experts' GEMMs are as `ops.moe` makes them, with tokens that choose their experts at random."""
    device, options, rows = weight.device, {}, case.tokens
    if case.experts:
        top_k = MODELS[case.model].top_k
        scores = torch.rand(case.tokens, case.experts, generator=torch.Generator().manual_seed(0))
        experts, order = scores.topk(top_k).indices.flatten().sort()
        options["ragged_m"] = torch.searchsorted(experts, torch.arange(case.experts + 1)).int().to(device)
        if case.layer == "gate_up":
            options["gather"] = (order // top_k).int().to(device)
        else:
            rows *= top_k
    if case.layer == "gate_up" and case.gated:
        options["activation"] = as_activation(ops.Activation("swiglu", interleaved=case.model == "gpt-oss-20b"))
    x = torch.randn(rows, weight.shape[-1], dtype=torch.bfloat16, device=device)
    if format := FORMATS[case.format][0]:
        scales = {"block": (1, 128)} if format == "fp8_block" else {} if case.format == "fp8" else {"per": "row"}
        x = ops.quantize(x, format, layout="plain", **scales)
        options["rounds_b"] = weight.format in FOUR_BIT
        options["fast_accumulation"] = options["rounds_b"] or case.format == "fp8_fast"
    return Request(x, weight.mT, torch.bfloat16, **options)


def problem_of(case: Case, gpu: DeviceInfo) -> Problem:
    """Describing operands is slow, so the dense layers of one format share a description, and differ in its sizes."""
    if case.experts or case.gated:
        problem = _described(case, gpu)
    else:
        n, k = case.weight_shape
        problem = _described(Case("llama-3.2-1b", "out", case.format, 2), gpu)._replace(m=case.tokens, n=n, k=k)
    return problem._replace(short_first=problem.short_first and case.short_first)


@functools.cache
def _described(case: Case, gpu: DeviceInfo) -> Problem:
    request = request_of(case, weight_of(case, "meta"))
    return Launch(request, gpu, torch.empty(request.out_shape, dtype=request.out_dtype, device="meta")).problem
