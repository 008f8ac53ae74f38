"""The GEMMs that the planner is timed on: layers of published models, in each format, at 1 to 4,096 tokens."""

import random
from typing import NamedTuple

import torch

from despina import ops
from despina.ops.device import DeviceInfo
from despina.ops.gemm.launch import Launch
from despina.ops.gemm.request import Matrix, Request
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
    "gpt-oss-20b": Model(2880, 5120, 4096, 2880, 32, 4),
    "qwen3-30b-a3b": Model(2048, 5120, 4096, 768, 128, 8),
    "olmoe-1b-7b": Model(2048, 6144, 2048, 1024, 64, 8),
}
# No constant is fitted to these.
HELD_OUT = ("qwen2.5-7b", "gemma-2-2b", "olmoe-1b-7b")
LAYERS = ("qkv", "out", "gate_up", "down")
TOKENS = (1, 4, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
# The formats of the activations and of the weight. "plain" is a weight that was not reordered for the card.
FORMATS = {
    "bf16": (None, None),
    "fp8": ("fp8", "fp8"),
    "fp8_block": ("fp8_block", "fp8_block"),
    "bf16_fp8": (None, "fp8"),
    "mxfp4": (None, "mxfp4"),
    "nvfp4": (None, "nvfp4"),
    "int4": (None, "int4"),
    "mxfp4_plain": (None, "mxfp4"),
}
# The commonest formats come up twice as often.
_DRAWN_FORMATS = (*FORMATS, "bf16", "fp8", "mxfp4")
_ROUNDS = 2


class Case(NamedTuple):
    model: str
    layer: str
    format: str
    tokens: int

    @property
    def experts(self) -> int:
        return MODELS[self.model].experts if self.layer in ("gate_up", "down") else 0

    @property
    def weight_shape(self) -> tuple[int, ...]:
        hidden, qkv, attention, inner, *_ = MODELS[self.model]
        shapes = (qkv, hidden), (hidden, attention), (2 * inner, hidden), (hidden, inner)
        shape = shapes[LAYERS.index(self.layer)]
        return (self.experts, *shape) if self.experts else shape


def cases() -> list[Case]:
    """Each format meets each number of tokens, on layers that are drawn at random. The order is random too."""
    generator, drawn = random.Random(0), []
    for _ in range(_ROUNDS):
        pairs = [(format, tokens) for format in _DRAWN_FORMATS for tokens in TOKENS]
        generator.shuffle(pairs)
        drawn += [Case(generator.choice(list(MODELS)), generator.choice(LAYERS), *pair) for pair in pairs]
    return list(dict.fromkeys(drawn))


def weight_of(case: Case, device: str) -> Matrix:
    values = torch.randn(case.weight_shape, dtype=torch.bfloat16, device=device)
    format = FORMATS[case.format][1]
    if format is None:
        return values
    return ops.quantize(values, format, layout="fragments" if case.format in ("mxfp4", "nvfp4", "int4") else "plain")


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
    if case.layer == "gate_up":
        options["activation"] = as_activation(ops.Activation("swiglu", interleaved=case.model == "gpt-oss-20b"))
    x = torch.randn(rows, weight.shape[-1], dtype=torch.bfloat16, device=device)
    if format := FORMATS[case.format][0]:
        x = ops.quantize(x, format, layout="plain", block=(1, 128) if format == "fp8_block" else None)
    return Request(x, weight.mT, torch.bfloat16, **options)


def launch_of(case: Case, gpu: DeviceInfo) -> Launch:
    """For planning only, with no memory behind it."""
    request = request_of(case, weight_of(case, "meta"))
    return Launch(request, gpu, torch.empty(request.out_shape, dtype=request.out_dtype, device="meta"))
