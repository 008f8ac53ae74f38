"""Reading from a config how its checkpoint is stored, matrix by matrix."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from despina.estimate.configs.modules import Modules, is_unfamiliar, module_names
from despina.estimate.configs.settings import Config
from despina.estimate.formulas.shapes import layer_matrices, numbers_in
from despina.estimate.records import LayerKind, Stored

_MODELOPT = {
    "NVFP4": "nvfp4",
    "NVFP4_AWQ": "nvfp4",
    "W4A16_NVFP4": "nvfp4_a16",
    "FP8": "fp8",
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8",
    "FP8_PB_WO": "fp8_block",
    "MXFP8": "mxfp8",
    "W4A16_AWQ": "int4",
}
_EXPERT_DTYPES = {"fp4": "mxfp4", "fp8": "fp8_block"}
_SPARED_LISTS = ("modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules", "llm_int8_skip_modules")
# Other tools' ways to give modules formats of their own.
_UNREAD = ("dynamic", "extra_config", "layer_quant_config")
_HEAD = ("lm_head", "head")


class FormatNotKnown(Exception):
    """Its argument names the format."""


class Storage(NamedTuple):
    """`layers` record which of their matrices are not in `precision`."""

    layers: list[list[LayerKind]]
    precision: str
    kv_precision: str
    only_experts: bool = False
    head_precision: str = ""


class _Rules(NamedTuple):
    """A matrix takes the format of the first list that names it, or else the general one. "" is not quantised."""

    spared: Modules
    named: list[tuple[Modules, str]]
    general: str


def _table(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _integers(bits: Any, group: Any) -> str:
    """Groups of 128 or more, or whole rows, differ too little to tell apart."""
    small = group if isinstance(group, int) and 0 < group < 128 else 0
    formats = {
        (4, 0): "int4",
        (4, 64): "int4_g64",
        (4, 32): "int4_g32",
        (8, 0): "int8",
        (8, 64): "int8",
        (8, 32): "q8_0",
    }
    if not isinstance(bits, int) or (bits, small) not in formats:
        raise FormatNotKnown(f"of {bits!r:.20} bits" + (f" in groups of {small}" if small else ""))
    return formats[bits, small]


def _group_format(group: Mapping[str, Any]) -> str:
    """Of one of compressed-tensors' groups."""
    weights = _table(group.get("weights"))
    bits, microscaled = weights.get("num_bits"), weights.get("group_size") == 32
    if not weights:
        return ""
    if weights.get("type") != "float" or bits not in (4, 8):
        return _integers(bits, weights.get("group_size"))
    if bits == 4:
        return "mxfp4" if microscaled else "nvfp4" if group.get("input_activations") else "nvfp4_a16"
    return "mxfp8" if microscaled else "fp8_block" if weights.get("strategy") == "block" else "fp8"


def _modelopt_format(algorithm: Any) -> str:
    if str(algorithm) not in _MODELOPT:
        raise FormatNotKnown(f"{algorithm!r:.60}")
    return _MODELOPT[algorithm]


def _method_format(settings: Mapping[str, Any]) -> str:
    method = settings.get("quant_method")
    if method in ("fp8", "fbgemm_fp8"):
        return "fp8_block" if settings.get("weight_block_size") else "fp8"
    if method in ("mxfp4", "mxfp8", "nvfp4"):
        return str(method)
    if settings.get("load_in_4bit"):
        # bitsandbytes has an FP32 scale for 64 numbers, unless it quantises the scales too.
        return "int4" if settings.get("bnb_4bit_use_double_quant") else "int4_g32"
    if bits := 8 if settings.get("load_in_8bit") else settings.get("bits"):
        return _integers(bits, settings.get("group_size"))
    raise FormatNotKnown(f"{method!r:.60}")


def _rules(config: Config, settings: Mapping[str, Any]) -> _Rules:
    for key, value in settings.items():
        is_sparse = key == "sparsity_config" and _table(value).get("format", "dense") != "dense"
        if is_sparse or (key in _UNREAD and value) or "bits" in _table(value):
            raise FormatNotKnown(f"with {key!r:.60}")
    excluded = [name for key in _SPARED_LISTS for name in _list(settings.get(key))]
    spared, listed = Modules(config, excluded), _table(settings.get("quantized_layers"))
    if unfamiliar := next(filter(is_unfamiliar, [*excluded, *listed]), None):
        raise FormatNotKnown(f"for {unfamiliar!r:.80}")
    if listed:
        by_format = defaultdict(list)
        for name, entry in listed.items():
            by_format[_modelopt_format(_table(entry).get("quant_algo"))].append(name)
        # What ModelOpt leaves of an FP8 checkpoint is still in FP8.
        rest = _method_format(settings) if settings.get("quant_method") == "fp8" else ""
        return _Rules(Modules(config, ()), [(Modules(config, names), key) for key, names in by_format.items()], rest)
    if algorithm := settings.get("quant_algo"):
        return _Rules(spared, [], _modelopt_format(algorithm))
    if "config_groups" in settings:
        named, general = [], ""
        for group in map(_table, _table(settings["config_groups"]).values()):
            targets = _list(group.get("targets")) or ["Linear"]
            if "Linear" in targets:
                general = general or _group_format(group)
            if names := [target for target in targets if target != "Linear"]:
                named.append((Modules(config, names), _group_format(group)))
        return _Rules(spared, named, general)
    if settings.keys() <= {"quant_algo", "kv_cache_quant_algo", "exclude_modules", "group_size"}:
        return _Rules(spared, [], "")
    return _Rules(spared, [], _method_format(settings))


def _cache_format(settings: Mapping[str, Any]) -> str:
    scheme = settings.get("kv_cache_scheme")
    cache = settings.get("kv_cache_quant_algo") or (scheme.get("num_bits") if isinstance(scheme, Mapping) else scheme)
    if cache in ("NVFP4", 4):
        return "nvfp4"
    if cache in ("FP8", "INT8", 8):
        return "fp8"
    if cache and str(cache).lower() != "none":
        raise FormatNotKnown(f"with a cache of {cache!r:.60}")
    return ""


def unquantized(config: Config, layers: list[list[LayerKind]]) -> Storage:
    """Engines serve an FP32 checkpoint in 16 bits, so it counts as BF16."""
    plain = "fp16" if config.value("dtype") == "float16" else "bf16"
    return Storage(layers, plain, plain, config.flag("quantizes_only_experts"))


def _formats(config: Config, rules: _Rules, index: int, layer: LayerKind) -> dict[str, str]:
    expert_dtype = config.value("expert_dtype")
    if expert_dtype and str(expert_dtype) not in _EXPERT_DTYPES:
        raise FormatNotKnown(f"with experts in {expert_dtype!r:.60}")
    formats = {}
    for matrix in layer_matrices(layer, 1, 1):
        if matrix.role == "router":
            continue
        names = [f"layers.{index}.{name}" for name in module_names(config, layer, matrix.part)]
        routed = matrix.role == "experts"
        if (config.flag("quantizes_only_experts") and not routed) or rules.spared.has_any(names):
            formats[matrix.part] = ""
            continue
        general = _EXPERT_DTYPES[expert_dtype] if routed and expert_dtype else rules.general
        formats[matrix.part] = next((key for modules, key in rules.named if modules.has_any(names)), general)
    return formats


def storage(config: Config, layers: list[list[LayerKind]]) -> Storage:
    """The main precision is the one that holds the most weights. Raises `FormatNotKnown`."""
    plain = unquantized(config, layers)
    if not (settings := config.table("quantization_config")):
        return plain
    rules, cache = _rules(config, settings), _cache_format(settings) or plain.kv_precision
    formats = [[_formats(config, rules, index, layer) for layer in sublayers] for index, sublayers in enumerate(layers)]
    weights: Counter[str] = Counter()
    by_role: set[tuple[bool, str]] = set()
    for sublayers, their_formats in zip(layers, formats):
        for layer, parts in zip(sublayers, their_formats):
            for matrix in layer_matrices(layer, config.number("hidden_size"), 1):
                if matrix.part in parts:
                    weights[parts[matrix.part]] += round(numbers_in(matrix, matrix.experts))
                    by_role.add((matrix.role == "experts", parts[matrix.part]))

    head = next((key for modules, key in rules.named if modules.has_any(_HEAD)), "")
    if settings.get("lm_head") is True:
        head = rules.general
    if lost := next((key for _, key in rules.named if key not in (*weights, head, "")), None):
        raise FormatNotKnown(f"with {lost} for modules whose names are unfamiliar")
    del weights[""]
    if not weights:
        return plain._replace(kv_precision=cache)
    main = weights.most_common(1)[0][0]
    if by_role == {(True, main), (False, "")}:
        return Storage(layers, main, cache, True, head)

    def marked(layer: LayerKind, parts: dict[str, str]) -> LayerKind:
        return replace(
            layer, stored=tuple(Stored(part=part, precision=key) for part, key in parts.items() if key != main)
        )

    return Storage([list(map(marked, *pair)) for pair in zip(layers, formats)], main, cache, False, head)
