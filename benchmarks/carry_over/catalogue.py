"""Which rows there are, which share a process, and which autotuning candidates they keep."""

from dataclasses import dataclass, field

Settings = dict[str, object]


@dataclass(frozen=True)
class Group:
    """Rows that run in one process for each compiler. Each names a function of rows.py and its keywords.

    An autotuner keeps those of its own configurations that agree with one of `wanted`; with none, see tuning.py.
    `shares` processes divide the compilation of the candidates between them.
    """

    rows: dict[str, tuple[str, Settings]]
    tutorial: int | None = None
    wanted: list[Settings] = field(default_factory=list)
    shares: int = 1


def tiles(m: int, n: int, k: int, warps: int, stages: int) -> Settings:
    return {"BLOCK_SIZE_M": m, "BLOCK_SIZE_N": n, "BLOCK_SIZE_K": k, "num_warps": warps, "num_stages": stages}


def both_directions(name: str, function: str) -> dict[str, tuple[str, Settings]]:
    return {f"{name}-forward": (function, {}), f"{name}-backward": (function, {"backward": True})}


def attention(width: int, causal: bool, backward: bool = False) -> dict[str, tuple[str, Settings]]:
    name = f"06-attention-d{width}{'-causal' * causal}-{'backward' if backward else 'forward'}"
    return {name: ("attention", {"width": width, "causal": causal, "backward": backward})}


def persistent(*variants: str) -> dict[str, tuple[str, Settings]]:
    return {f"09-{variant.replace('_', '-')}": ("persistent_matmul", {"variant": variant}) for variant in variants}


MATMUL = [tiles(128, 256, 64, 8, 3), tiles(128, 128, 32, 4, 4), tiles(128, 256, 128, 8, 3), tiles(256, 128, 128, 8, 3)]
GROUPED = [tiles(128, 128, 64, 4, 3), tiles(64, 128, 64, 4, 3), tiles(128, 256, 64, 8, 3), tiles(128, 256, 64, 8, 4)]
PERSISTENT = [
    tiles(128, 256, 64, 8, 3) | {"EPILOGUE_SUBTILE": False},
    tiles(128, 256, 64, 8, 4) | {"EPILOGUE_SUBTILE": True},
    tiles(128, 128, 64, 4, 4) | {"EPILOGUE_SUBTILE": True},
]
ATTENTION: list[Settings] = [
    {"BLOCK_M": 128, "BLOCK_N": 128, "num_warps": 8, "num_stages": 3},
    {"BLOCK_M": 128, "BLOCK_N": 64, "num_warps": 4, "num_stages": 2},
    {"BLOCK_M": 64, "BLOCK_N": 64, "num_warps": 4, "num_stages": 3},
    {"BLOCK_M": 64, "BLOCK_N": 64, "num_warps": 4, "num_stages": 2},
]

GROUPS = [
    Group({"02-softmax": ("softmax", {})}, 2),
    Group({"03-matmul-fp16": ("matmul", {}), "03-matmul-fp8": ("matmul", {"fp8": True})}, 3, MATMUL),
    Group(both_directions("05-layer-norm", "layer_norm"), 5),
    Group(attention(64, False) | attention(64, True) | attention(64, True, backward=True), 6, ATTENTION),
    Group(attention(128, False) | attention(128, True) | attention(128, True, backward=True), 6, ATTENTION),
    Group(
        {
            "08-grouped": ("grouped_matmul", {}),
            "08-grouped-tma": ("grouped_matmul", {"descriptors": True}),
            "08-grouped-tma-vouched": ("grouped_matmul", {"descriptors": True, "vouched": True}),
        },
        8,
        GROUPED,
    ),
    Group(
        persistent(
            "matmul", "matmul_persistent", "matmul_tma", "matmul_tma_persistent", "matmul_descriptor_persistent"
        ),
        9,
        PERSISTENT,
    ),
    Group(
        both_directions("liger-rms-norm", "liger_rms_norm")
        | both_directions("liger-layer-norm", "liger_layer_norm")
        | both_directions("liger-rope", "liger_rope")
        | both_directions("liger-swiglu", "liger_swiglu")
        | {"liger-cross-entropy": ("liger_cross_entropy", {})}
    ),
    Group(both_directions("fla-gla", "fla_gla"), shares=3),
    Group(
        both_directions("fla-delta-rule", "fla_delta_rule")
        | {"fla-gated-delta-rule-forward": ("fla_gated_delta_rule", {})},
        shares=3,
    ),
]
GROUP_OF = {name: group for group in GROUPS for name in group.rows}
