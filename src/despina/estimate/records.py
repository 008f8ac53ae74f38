"""What the estimator is given and what it answers. These fields are the JSON format too."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from despina.core.errors import DespinaError

Rate = Literal["bf16", "fp8", "fp4"]
Role = Literal["attention", "mlp", "experts", "router", "head"]
Verdict = Literal["decode-bound", "prefill-bound", "communication-bound", "out of VRAM", "too long"]


class EstimateError(DespinaError, ValueError):
    """A model, a GPU or a setting that cannot be estimated."""


@dataclass(frozen=True, kw_only=True)
class Stored:
    """A matrix of a layer that a checkpoint does not hold in its main precision. An empty one means not quantised."""

    part: str
    precision: str


@dataclass(frozen=True, kw_only=True)
class Attention:
    """`count` layers of softmax attention. Here and below, a width of 0 means that there is no such part."""

    kind: Literal["attention"] = "attention"
    count: int = 1
    stored: tuple[Stored, ...] = ()

    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    window: int = 0
    # Latent attention caches `kv_rank + rope_dim` numbers for a token, which all heads share.
    kv_rank: int = 0
    query_rank: int = 0
    rope_dim: int = 0
    # Each head's output is scaled by this many numbers, and each of the groups of heads is then narrowed to a rank.
    gate_dim: int = 0
    output_groups: int = 0
    output_rank: int = 0
    # A value is projected for itself, made from its key's projection, or the very vector that is cached as the key.
    values: Literal["projected", "derived", "keys"] = "projected"
    borrows_cache: bool = False
    # Beside its window, it keeps one entry for every `compression` tokens, pooled from `overlap` times as many.
    compression: int = 0
    overlap: int = 1
    # Sparse attention reads `selected` entries. An indexer scores them all; a layer without one reuses a choice.
    selected: int = 0
    index_heads: int = 0
    index_dim: int = 0
    index_bits: int = 16


@dataclass(frozen=True, kw_only=True)
class Recurrence:
    """`count` linear-attention or state-space layers. Each head keeps a state of `key_dim` by `value_dim` numbers.

    Queries and keys, which Mamba calls C and B, are shared by the heads of each of `kv_heads` groups.
    """

    kind: Literal["recurrence"] = "recurrence"
    count: int = 1
    stored: tuple[Stored, ...] = ()

    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    convolution: int = 0
    # Gates: how many numbers each head projects from the token, and how many more gates pass through `key_dim`.
    gate_dim: int = 0
    low_rank_gates: int = 0
    state_bits: int = 16


@dataclass(frozen=True, kw_only=True)
class FeedForward:
    """`count` MLPs. Every token takes one of `width`, and its experts, which may work in a narrower `latent` space."""

    kind: Literal["feed-forward"] = "feed-forward"
    count: int = 1
    stored: tuple[Stored, ...] = ()

    gated: bool = True
    width: int = 0
    experts: int = 0
    active_experts: int = 0
    expert_width: int = 0
    latent: int = 0


LayerKind = Attention | Recurrence | FeedForward


@dataclass(frozen=True, kw_only=True)
class Model:
    """The shape of a decoder-only model. A width or a count of 0 means that it has no such part.

    The fields from `heads` to `shared_expert_width` describe a plain transformer in full. Any other model lists its
    `layer_kinds`, which are then what is estimated, and those fields give only its commonest attention and MLPs.
    """

    name: str
    layers: int
    hidden: int
    vocabulary: int
    tied_head: bool = False
    max_context: int = 0
    learned_positions: int = 0

    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    sliding_layers: int = 0
    window: int = 0
    # Latent attention caches `kv_rank + rope_dim` numbers for a token, which all heads share.
    kv_rank: int = 0
    query_rank: int = 0
    rope_dim: int = 0

    gated: bool = True
    mlp_width: int
    expert_layers: int = 0
    experts: int = 0
    active_experts: int = 0
    expert_width: int = 0
    shared_expert_width: int = 0

    layer_kinds: tuple[LayerKind, ...] = ()
    residual_streams: int = 1
    # Each layer may look up an embedding of its own for the token.
    layer_embedding: int = 0
    layer_vocabulary: int = 0

    # How the checkpoint is stored. An empty `kv_precision` leaves the choice to the weights' precision.
    precision: str = "bf16"
    kv_precision: str = ""
    only_experts_quantized: bool = False
    head_precision: str = ""
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Precision:
    """A storage format. `bits` includes its scales.

    `rate` is the tensor-core rate that it multiplies at, on a GPU that has the rate `needs`. On any other it is
    widened to 16 bits on the way in. `kv_precision` is the cache that its checkpoints usually ask for.
    """

    name: str
    label: str
    bits: float
    rate: Rate = "bf16"
    needs: Rate = "bf16"
    kv_precision: str = "bf16"


@dataclass(frozen=True, kw_only=True)
class Link:
    """What joins GPUs. `gb_per_s` counts both directions of one GPU, as data sheets do."""

    label: str
    gb_per_s: float
    hop_s: float


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """`tflops` is dense with FP32 accumulation, and 0 for a rate that the card lacks.

    `link` joins up to `per_node` cards, and `network` joins nodes. `pcie` is what is left without NVLink.
    """

    name: str
    label: str
    memory_gib: float
    gb_per_s: float
    tflops: dict[Rate, float]
    link: Link
    pcie: Link
    network: Link
    per_node: int = 8


@dataclass(frozen=True, kw_only=True)
class Efficiency:
    """What a well-tuned engine makes of the hardware. The first three are fitted, by `benchmarks/estimator/run.py`."""

    tensor_cores: float = 0.66
    expert_tensor_cores: float = 0.21
    token_s: float = 6e-6
    bandwidth: float = 0.8
    layer_s: float = 40e-6
    link: float = 0.75
    all_reduce_s: float = 4e-6
    reserved_memory: float = 0.05
    prefill_chunk: int = 8192


@dataclass(frozen=True, kw_only=True)
class Setup:
    """One question. With `fill_memory`, the batch is the largest that fits.

    With `cache_follows_weights`, no KV precision was asked for, so other weights bring their own usual cache.
    """

    model: Model
    gpu: Gpu
    precision: Precision
    kv_precision: Precision
    cache_follows_weights: bool
    other_precision: Precision
    tp: int
    batch: int
    fill_memory: bool
    input_len: int
    output_len: int
    all_reduce: str
    efficiency: Efficiency


@dataclass(frozen=True, kw_only=True)
class Matrix:
    """`count` weight matrices of one shape, as one GPU holds them. For experts, that is each expert's count."""

    role: Role
    part: str
    count: int
    inputs: float
    outputs: float
    experts: int = 1
    active_experts: int = 1
    stored: Stored | None = None


@dataclass(frozen=True, kw_only=True)
class Memory:
    """Bytes on each GPU. `kv_cache` is all that requests keep, so it includes recurrent states."""

    weights: float
    kv_cache: float
    activations: float
    reserved: float
    total: float
    capacity: float


@dataclass(frozen=True, kw_only=True)
class Work:
    """One kind of work in one step, on one GPU. `compute_s` is the time that its arithmetic alone would take."""

    name: str
    seconds: float
    bytes: float = 0
    flops: float = 0
    compute_s: float = 0


@dataclass(frozen=True, kw_only=True)
class Phase:
    """Prefill or decoding, as `steps` average steps. `total_s` includes `communication_s`, and that `network_s`."""

    steps: int
    step_s: float
    total_s: float
    communication_s: float
    network_s: float
    all_reduce: str
    work: list[Work]


@dataclass(frozen=True, kw_only=True)
class Timing:
    """The batch arrives at once, is prefilled and is then decoded. The three shares sum to 1."""

    first_token_s: float
    first_token_alone_s: float
    per_token_s: float
    total_s: float
    prefill_share: float
    decode_share: float
    communication_share: float
    prefill: Phase
    decode: Phase


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """A setup in brief, for comparing it with others."""

    verdict: Verdict
    output_tokens_per_s: float
    communication_share: float
    precision: str
    tp: int
    batch: int
    weights: float


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """The answer. `output_tokens_per_s` is summed over the GPUs and includes prefill.

    Out of VRAM or too long, it is 0 and `timing` is None. `largest_batch` is for these lengths, and `largest_context`
    is input plus output for this batch.
    """

    verdict: Verdict
    output_tokens_per_s: float
    summary: str
    advice: list[str]
    notes: list[str]
    parameters: float
    active_parameters: float
    memory: Memory
    largest_batch: int
    largest_context: int
    timing: Timing | None
    by_tp: list[Outcome]
    by_precision: list[Outcome]
    setup: Setup
