"""Checkpoints of each kind, packed here from random codes by the layouts' descriptions, and damaged ones."""

import json
import re

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from despina import models

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
GROUP = 32


def spread(scales, shape, rows, columns):
    return scales.astype(np.float64).repeat(rows, -2).repeat(columns, -1)[..., : shape[-2], : shape[-1]]


def in_bytes(codes):
    return (codes[..., 0::2] | codes[..., 1::2] << 4).astype(np.uint8)


def in_words(codes, order=range(8)):
    """Nibble i of a word holds element `order[i]` of its eight."""
    eights = codes.reshape(*codes.shape[:-1], -1, 8).astype(np.uint32)
    return (
        sum(eights[..., element] << 4 * nibble for nibble, element in enumerate(order)).astype(np.uint32).view(np.int32)
    )


def e4m3(values):
    return values.astype(ml_dtypes.float8_e4m3fn)


def modelopt_nvfp4(random, shape):
    codes, scales = random.integers(0, 16, shape), e4m3(random.uniform(20, 448, (shape[0], shape[1] // 16)))
    outer = np.float32(random.uniform(5e-5, 1e-4))
    tensors = {"weight": in_bytes(codes), "weight_scale": scales, "weight_scale_2": outer, "input_scale": np.float32(3)}
    return tensors, E2M1[codes] * spread(scales, shape, 1, 16) * outer


def modelopt_fp8(random, shape):
    codes, scale = e4m3(random.normal(0, 60, shape)), np.float32(random.uniform(5e-4, 1e-3))
    return {"weight": codes, "weight_scale": scale, "input_scale": np.float32(3)}, codes.astype(np.float64) * scale


def block_fp8(random, shape):
    codes = e4m3(random.normal(0, 60, shape))
    scales = random.uniform(5e-4, 1e-3, [-(-size // 128) for size in shape]).astype(np.float32)
    return {"weight": codes, "weight_scale_inv": scales}, codes.astype(np.float64) * spread(scales, shape, 128, 128)


def int4_parts(random, shape, group):
    outputs, inputs = shape
    groups = (inputs // group, outputs)
    scales = random.uniform(0.005, 0.015, groups).astype(np.float16)
    return random.integers(0, 16, (inputs, outputs)), random.integers(0, 16, groups), scales


def gptq(group=GROUP, less=1, symmetric=False, order=None):
    def pack(random, shape):
        size = group if group > 0 else shape[1]
        codes, zeros, scales = int4_parts(random, shape, size)
        zeros = np.full_like(zeros, 8) if symmetric else zeros
        group_of = np.arange(shape[1], dtype=np.int32) // size
        if order:
            group_of = (np.random.default_rng(0) if order == "shared" else random).permutation(group_of)
        tensors = {
            "qweight": in_words(codes.T).T,
            "qzeros": in_words(zeros) - np.int32(less * 0x11111111),
            "scales": scales,
            "g_idx": group_of,
        }
        return tensors | {"bias": np.zeros(shape[0], np.float16)}, ((codes - zeros[group_of]) * scales[group_of]).T

    return pack


def awq(random, shape):
    codes, zeros, scales = int4_parts(random, shape, GROUP)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    tensors = {"qweight": in_words(codes, order), "qzeros": in_words(zeros, order), "scales": scales}
    return tensors, ((codes - zeros.repeat(GROUP, 0)) * scales.repeat(GROUP, 0)).T


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": False}
KINDS = {
    "modelopt nvfp4": ("nvfp4", modelopt_nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "modelopt nvfp4, described in another file": ("nvfp4", modelopt_nvfp4, None),
    "modelopt fp8": ("fp8", modelopt_fp8, {"quant_method": "modelopt", "quant_algo": "FP8"}),
    "block fp8": ("fp8_block", block_fp8, {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    "gptq": ("int4", gptq(), GPTQ),
    "gptq v2": ("int4", gptq(less=0), GPTQ | {"checkpoint_format": "gptq_v2"}),
    "gptq v2, as GPTQModel names it": (
        "int4",
        gptq(less=0),
        GPTQ | {"format": "gptq_v2", "rotation": None, "meta": {}},
    ),
    "gptq symmetric by row": ("int4", gptq(-1, symmetric=True), GPTQ | {"sym": True, "group_size": -1}),
    "gptq in one activation order": ("int4", gptq(order="shared"), GPTQ | {"desc_act": True}),
    "gptq in many activation orders": ("int4", gptq(order="each"), GPTQ | {"desc_act": True}),
    "awq": ("int4", awq, {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"}),
}


def as_torch(array):
    array = np.array(array, order="C")
    if array.dtype == ml_dtypes.float8_e4m3fn:
        return torch.from_numpy(array.view(np.uint8)).view(torch.float8_e4m3fn)
    return torch.from_numpy(array)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def write_both(model, folder, kind):
    """Writes a quantised checkpoint, and returns transformers' model with the same values."""
    _, pack, config = KINDS[kind]
    random, values, packed = np.random.default_rng(0), {}, {}
    for name in ("dense", "packed"):
        model.save_pretrained(folder / name)
    for name, tensor in load_file(folder / "dense" / "model.safetensors").items():
        if re.search(r"(_proj|w\d)\.weight", name):
            fields, exact = pack(random, tuple(tensor.shape))
            values[name] = as_torch(exact).float()
            packed |= {name.removesuffix("weight") + field: as_torch(array) for field, array in fields.items()}
    edit_tensors(folder / "dense", lambda tensors: tensors.update(values))
    edit_tensors(folder / "packed", lambda tensors: ([tensors.pop(name) for name in values], tensors.update(packed)))
    edit_config(folder / "packed", quantization_config=config)
    return type(model).from_pretrained(folder / "dense", attn_implementation="eager", experts_implementation="eager")


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        *[("llama", kind) for kind in KINDS],
        ("qwen3_moe", "block fp8"),
        ("qwen3_moe", "modelopt nvfp4"),
        ("deepseek_v3", "block fp8"),
        ("mixtral", "awq"),
    ],
)
def test_a_quantised_checkpoint_is_opened_exactly_and_not_expanded(small, assert_same_logits, tmp_path, family, kind):
    reference = write_both(small(family), tmp_path, kind)
    model = models.load(tmp_path / "packed", device="cpu")
    assert_same_logits(model, reference)
    report = models.report(model)
    kinds = {text for name, text in report.replaced.items() if re.search(r"(_proj(\.\d)?|\.experts)$", name)}
    assert kinds and all(text.endswith(f", {KINDS[kind][0]}") for text in kinds)
    assert report.bytes_after < 0.4 * report.bytes_before


def test_gpt_oss_mxfp4_equals_transformers_expansion(small, assert_same_logits, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    reference, generator = small("gpt_oss", intermediate_size=96), torch.Generator().manual_seed(0)
    reference.save_pretrained(tmp_path)

    def pack(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=generator, dtype=torch.uint8)
            scales = torch.randint(119, 123, blocks.shape[:-1], generator=generator, dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            reference.get_parameter(name).copy_(convert_moe_packed_tensors(blocks, scales))

    edit_tensors(tmp_path, pack)
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    model = models.load(tmp_path, device="cpu")
    assert_same_logits(model, reference)
    replaced = models.report(models.load(tmp_path, "fp8", device="cpu")).replaced
    assert replaced["model.layers.0.mlp.experts"] == "experts, mxfp4"
    assert replaced["model.layers.0.self_attn.o_proj"] == "linear, fp8"
    edit_tensors(tmp_path, lambda tensors: tensors["model.layers.0.mlp.experts.down_proj_scales"][0, 0].fill_(255))
    with pytest.raises(models.CheckpointError, match="block scale that is NaN"):
        models.load(tmp_path, device="cpu")


@pytest.mark.parametrize("family", ["llama", "granitemoe", "mixtral", "gpt_oss", "gpt2"])
def test_loading_equals_optimising(small, assert_same_logits, tmp_path, family):
    reference = small(family)
    reference.save_pretrained(tmp_path, max_shard_size="300KB")
    assert_same_logits(models.load(tmp_path, device="cpu"), reference)
    models.optimize(reference, "nvfp4", head=True)
    model = models.load(tmp_path, "nvfp4", head=True, device="cpu")
    assert_same_logits(model, reference, 1e-6)
    assert models.report(model) == models.report(reference)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


SHARD = r"model-00002-of-\d+\.safetensors"
SHARD_FAULTS = {
    "a truncated shard": (lambda _, shards: truncate(shards[1]), f"{SHARD} is truncated"),
    "an empty shard": (lambda _, shards: shards[1].write_bytes(b""), f"{SHARD} is truncated"),
    "a missing shard": (lambda _, shards: shards[1].unlink(), f"{SHARD} is missing"),
    "another's shard": (lambda _, shards: save_file({"x": torch.ones(1)}, shards[1]), f"{SHARD} lacks model"),
    "a truncated index": (lambda folder, _: truncate(folder / "model.safetensors.index.json"), r"index\.json is trunc"),
    "a truncated config": (lambda folder, _: truncate(folder / "config.json"), r"config\.json is truncated"),
    "no config": (lambda folder, _: (folder / "config.json").unlink(), r"config\.json is missing"),
    "a wider config": (
        lambda folder, _: edit_config(folder, intermediate_size=64),
        r"safetensors gives .*config\.json",
    ),
    "fewer layers": (
        lambda folder, _: edit_config(folder, num_hidden_layers=1),
        r"layers\.1.*safetensors has no place",
    ),
    "more layers": (
        lambda folder, _: edit_config(folder, num_hidden_layers=3),
        r"no file in .* holds model\.layers\.2",
    ),
    "an unknown model": (lambda folder, _: edit_config(folder, model_type="ours"), r"config\.json has the model_type"),
}


@pytest.mark.parametrize("fault", SHARD_FAULTS)
def test_a_damaged_or_mismatched_file_is_named(small, tmp_path, fault):
    small().save_pretrained(tmp_path, max_shard_size="300KB")
    damage, complaint = SHARD_FAULTS[fault]
    damage(tmp_path, sorted(tmp_path.glob("*.safetensors")))
    with pytest.raises(models.CheckpointError, match=complaint):
        models.load(tmp_path, device="cpu")


UP = "model.layers.0.mlp.up_proj"


def one_scale(field, value):
    def edit(tensors):
        scales = tensors[f"{UP}.{field}"].float()
        scales.view(-1)[0] = value
        tensors[f"{UP}.{field}"] = scales.to(tensors[f"{UP}.{field}"].dtype)

    return edit


def smear(tensors):
    """What AutoGPTQ makes of a zero point of 0 in the sixth place of a word."""
    tensors[f"{UP}.qzeros"].fill_(0x66666666)[0, 0] |= -1 << 20


@pytest.mark.parametrize(
    ("kind", "edit", "complaint"),
    [
        ("modelopt nvfp4", lambda t: t.pop(f"{UP}.weight_scale_2"), "lacks its .*up_proj.weight_scale_2"),
        ("modelopt nvfp4", lambda t: t.update({f"{UP}.weight_scale": torch.ones(3, 3)}), r"safetensors is .*\[3, 3\]"),
        ("modelopt nvfp4", lambda t: t.update({f"{UP}.pre_quant_scale": torch.ones(3)}), "has no place"),
        ("block fp8", lambda t: t.pop(f"{UP}.weight_scale_inv"), "lacks its .*up_proj.weight_scale"),
        ("block fp8", lambda t: t.update({f"{UP}.weight_scale_inv": torch.ones(4, 2)}), "not per tensor, per row or"),
        ("block fp8", lambda t: t.update({f"{UP}.weight": t[f"{UP}.weight"].view(torch.int8)}), "holds I8 codes"),
        ("gptq", lambda t: t[f"{UP}.g_idx"].zero_(), "groups do not have 32 columns"),
        ("gptq", smear, "AutoGPTQ overwrote"),
        ("gptq", lambda t: t.update({f"{UP}.weight": torch.ones(256, 128)}), "also there in full"),
        ("gptq", one_scale("scales", np.nan), "block scale that is NaN"),
        ("awq", lambda t: t[f"{UP}.scales"].zero_(), "zero where the codes are not"),
        ("gptq in one activation order", lambda t: t.pop(f"{UP}.g_idx"), "lacks its g_idx"),
        ("block fp8", one_scale("weight_scale_inv", np.inf), "block scale that is infinite"),
        ("block fp8", one_scale("weight_scale_inv", 0), "zero where the codes are not"),
        ("block fp8", lambda t: t.update({f"{UP}.weight_scale_inv": torch.ones(1, 1)}), r"call for \[2, 1\]"),
        ("modelopt fp8", one_scale("weight_scale", -1), "scale that is negative"),
        ("modelopt fp8", lambda t: t.update({f"{UP}.weight_zero_point": torch.ones(1)}), "has no use for"),
        ("modelopt nvfp4", one_scale("weight_scale", np.nan), "block scale that is NaN"),
        ("modelopt nvfp4", one_scale("weight_scale_2", 0), "zero where the codes are not"),
        ("modelopt nvfp4", {"quant_algo": "NVFP4_SVD"}, "quant_algo = 'NVFP4_SVD'"),
        ("gptq", {"rotation": "hadamard"}, "rotation = 'hadamard'"),
        ("gptq", {"meta": {"rotation": "random"}}, "meta.rotation = 'random'"),
        ("gptq", {"a_future_setting": 3}, "a_future_setting = 3"),
        ("gptq", {"dynamic": {"+:.*up_proj": {"bits": 8}}}, "up_proj.bits = 8"),
        ("gptq", {"sym": True}, "zero point other than 8"),
        ("gptq", {"format": "gptq", "checkpoint_format": "gptq_v2"}, "correct one"),
        ("awq", {"group_size": 64}, "settings say one for each 64"),
        ("gptq", {"bits": 8}, "bits = 8"),
        ("awq", {"version": "gemv"}, "version = 'gemv'"),
        ("awq", {"quant_method": "bitsandbytes"}, "quant_method = 'bitsandbytes'"),
        ("awq", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
    ],
)
def test_a_quantisation_that_cannot_be_read_rightly_is_refused(small, tmp_path, kind, edit, complaint):
    write_both(small(num_hidden_layers=1), tmp_path, kind)
    if isinstance(edit, dict):
        edit_config(tmp_path / "packed", quantization_config=KINDS[kind][2] | edit)
    else:
        edit_tensors(tmp_path / "packed", edit)
    with pytest.raises(models.CheckpointError, match=complaint):
        models.load(tmp_path / "packed", device="cpu")


def test_scales_that_only_look_odd_are_read(small, tmp_path):
    def erase_a_block(tensors):
        tensors[f"{UP}.weight"].view(torch.uint8)[:128] = tensors[f"{UP}.weight_scale_inv"][0] = 0

    for kind, edit in (("block fp8", erase_a_block), ("awq", one_scale("scales", -0.5))):
        write_both(small(num_hidden_layers=1), tmp_path / kind, kind)
        edit_tensors(tmp_path / kind / "packed", edit)
        gate_up = models.load(tmp_path / kind / "packed", device="cpu").model.layers[0].mlp.gate_up_proj
        assert gate_up.weight.dequantize()[1, :GROUP].remainder(0.5).eq(0).all()


def test_the_files_beside_config_json_count_too(small, assert_same_logits, tmp_path):
    reference, folder = write_both(small(num_hidden_layers=1), tmp_path, "gptq v2"), tmp_path / "packed"
    edit_config(folder, quantization_config=GPTQ)
    (folder / "quantize_config.json").write_text(json.dumps(KINDS["gptq v2"][2]))
    assert_same_logits(models.load(folder, device="cpu"), reference)
    for name, content, complaint in (
        ("quantize_config.json", GPTQ | {"rotation": "random"}, "quantize_config.json has rotation"),
        ("adapter_config.json", {}, "also holds an adapter"),
    ):
        (folder / "adapter_model.safetensors").touch()
        (folder / name).write_text(json.dumps(content))
        with pytest.raises(models.CheckpointError, match=complaint):
            models.load(folder, device="cpu")


def test_a_configuration_means_what_it_does_to_transformers(small, assert_same_logits, tmp_path):
    reference = small("ministral", sliding_window=5, layer_types=["full_attention", "sliding_attention"])
    reference.save_pretrained(tmp_path)
    edit_config(tmp_path, model_type="mistral")
    assert_same_logits(models.load(tmp_path, device="cpu"), reference)


def test_a_missing_expert_is_named(small, tmp_path):
    small("mixtral").save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors.pop("model.layers.1.block_sparse_moe.experts.2.w3.weight"))
    with pytest.raises(models.CheckpointError, match=r"experts beside model\.layers\.1.*are not the 4"):
        models.load(tmp_path, device="cpu")


def test_wrong_places_are_named(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    for place, complaint in (("absent", "no folder"), ("config.json", "is a file"), (".", "only safetensors")):
        with pytest.raises(models.CheckpointError, match=complaint):
            models.load(tmp_path / place)
    with pytest.raises(models.ModelError, match="cannot use cuda:99"):
        models.load(tmp_path, device="cuda:99")
