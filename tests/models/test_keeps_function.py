"""Whatever a model computed before `optimize`, with whatever was attached to it, it computes afterwards."""

import copy
import weakref

import accelerate
import pytest
import torch
import transformers
from torch import nn
from transformers.models.llama import modeling_llama

from despina import models
from despina.models import inspection, masks

WINDOW = {"sliding_window": 6, "num_experts_per_tok": 2, "intermediate_size": 64}
QWEN_MOE = {"num_experts": 4, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
MASKED = {
    "phimoe": WINDOW | {"num_local_experts": 4},
    "qwen2_moe": WINDOW | QWEN_MOE | {"use_sliding_window": True},
    "llama4_text": {"attention_chunk_size": 5, "num_local_experts": 2, "intermediate_size_mlp": 64},
    "gemma3_text": {"sliding_window": 6, "use_bidirectional_attention": True},
    "mistral": {"is_causal": False},
}
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def optimized(reference, *arguments, **options):
    models.optimize(model := copy.deepcopy(reference), *arguments, **options)
    return model


@pytest.mark.parametrize("family", MASKED)
def test_the_mask_says_which_keys_are_seen(small, tokens, family):
    reference = small(family, **MASKED[family])
    model, real = optimized(reference), torch.arange(19) >= torch.tensor([[5], [0]])
    one_row = torch.zeros(2, 1, 1, 19).masked_fill(~real[:, None, None], -1e9)
    packed = {"position_ids": torch.arange(19)[None] % 8}
    for given in ({}, {"attention_mask": real}, {"attention_mask": one_row}, packed):
        got, wanted = (each(tokens, use_cache=False, **given).logits[real] for each in (model, reference))
        torch.testing.assert_close(got, wanted, **CLOSE)
    got, wanted = (
        each(tokens[:, 12:], past_key_values=each(tokens[:, :12]).past_key_values).logits for each in (model, reference)
    )
    torch.testing.assert_close(got, wanted, **CLOSE)


def test_continuous_batching_has_the_window_that_only_the_mask_had(small, tokens):
    reference = small("phimoe", **MASKED["phimoe"])
    settings = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(block_size=8, num_blocks=64, max_batch_tokens=32)
    (answer,) = (
        optimized(reference).generate_batch([tokens[0].tolist()], settings, batching, progress_bar=False).values()
    )
    assert (
        answer.generated_tokens == reference.generate(tokens[:1], max_new_tokens=6, eos_token_id=None)[0, 19:].tolist()
    )


def test_a_mask_is_spelled_out_only_for_code_that_computes_with_it(small, tokens, assert_same_logits):
    reference, seen = small("mistral"), []
    model = optimized(reference)
    model.model.layers[1].register_forward_hook(lambda _, __, named, out: seen.append(named), with_kwargs=True)
    model(tokens, attention_mask=torch.ones_like(tokens))
    assert isinstance(seen[0]["attention_mask"], masks.LazyMask) and seen[0]["attention_mask"].elements is None

    def hide_a_key(_, arguments, named):
        mask = named["attention_mask"].clone()
        mask[..., 3] = False if mask.dtype == torch.bool else -1e9
        return arguments, named | {"attention_mask": mask}

    for each in (model, reference):
        each.model.layers[0].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    assert_same_logits(model, reference)


def test_a_padded_batch_with_a_window_traces_as_one_graph(small, tokens):
    reference, real = small("mistral", num_hidden_layers=1), torch.arange(19) >= torch.tensor([[5], [0]])
    traced = torch.compile(optimized(reference), fullgraph=True, backend="aot_eager")
    got, wanted = (each(tokens, attention_mask=real, use_cache=False).logits[real] for each in (traced, reference))
    torch.testing.assert_close(got, wanted, **CLOSE)


def test_an_attention_function_of_the_users_own_is_left(small, assert_same_logits):
    def halved(*arguments, **named):
        return modeling_llama.eager_attention_forward(*arguments, **named)[0] / 2, None

    transformers.AttentionInterface.register("halved", halved)
    (reference := small()).set_attn_implementation("halved")
    assert_same_logits(model := optimized(reference), reference)
    assert "'halved'" in models.report(model).left["attention"]


def doubled(out):
    return (2 * out[0], *out[1:]) if isinstance(out, tuple) else 2 * out


def replace_forward(module):
    forward = module.forward
    module.forward = lambda *arguments, **named: doubled(forward(*arguments, **named))


def subclass(module):
    class Steered(type(module)):
        def forward(self, *arguments, **named):
            return doubled(super().forward(*arguments, **named))

    module.__class__ = Steered


CHANGES = {
    "hook": lambda module: module.register_forward_hook(lambda _, __, out: doubled(out)),
    "pre-hook": lambda module: module.register_forward_pre_hook(lambda _, inputs: doubled(inputs) if inputs else None),
    "backward hook": lambda module: module.register_full_backward_pre_hook(lambda _, gradients: doubled(gradients)),
    "forward": replace_forward,
    "subclass": subclass,
}
PLACES = [f"0.{name}" for name in ("self_attn", "self_attn.k_proj", "self_attn.o_proj", "self_attn.q_norm", "mlp")]
PLACES += ["0.mlp.act_fn", "0.mlp.up_proj", "0.mlp.down_proj", "1.mlp.experts", "1.mlp.experts.act_fn", "1.mlp", "1"]


def logits_and_gradient(model):
    x = torch.randn(1, 7, 128, generator=torch.Generator().manual_seed(0), requires_grad=True)
    logits = model(inputs_embeds=x).logits
    return logits, torch.autograd.grad(logits.square().mean(), x)[0] * 100


@pytest.mark.filterwarnings("ignore:.*backward hook")
@pytest.mark.parametrize("change", CHANGES)
def test_what_is_attached_to_a_module_keeps_its_effect(small, change):
    original = small("qwen3_moe")
    for place in PLACES:
        model = copy.deepcopy(original)
        CHANGES[change](model.model.layers.get_submodule(place))
        wanted = logits_and_gradient(model)
        models.optimize(model)
        torch.testing.assert_close(logits_and_gradient(model), wanted, **CLOSE, msg=lambda text, at=place: at + text)
        with pytest.raises(models.ModelError, match="Decoder cannot run"):
            models.Decoder(model, 8)


def test_a_hook_is_reported_and_can_be_removed_or_added_later(small, assert_same_logits):
    model, reference = small(), small()
    handle = CHANGES["hook"](model.model.layers[0].self_attn.v_proj)
    left = models.optimize(model).left
    assert (
        left["model.layers.0.self_attn.v_proj"] == "it has a hook" and "not fused" in left["model.layers.0.self_attn"]
    )
    handle.remove()
    assert set(models.optimize(model).left) == {"model.embed_tokens"}
    decoder = models.Decoder(model, 8)
    for place in ("0.self_attn.k_proj", "1.mlp.up_proj"):
        for each in (model, reference):
            CHANGES["hook"](each.model.layers.get_submodule(place))
    assert_same_logits(model, reference)
    with pytest.raises(models.ModelError, match="it has a hook"):
        decoder.feed([1])


def test_a_model_from_files_and_with_a_device_map_is_still_fused(small, tokens, tmp_path):
    (reference := small()).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    accelerate.dispatch_model(model, {"model": "cpu", "lm_head": "cpu"}, force_hooks=True)
    assert set(models.optimize(model).left) == {"model.embed_tokens"}
    torch.testing.assert_close(models.Decoder(model, 19).feed(tokens[0]), reference(tokens).logits[0, -1], **CLOSE)


def test_a_patched_class_or_function_is_left(small, assert_same_logits, monkeypatch):
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_: (q, k))
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: self.down_proj(self.up_proj(x)))
    assert_same_logits(optimized(small()), small())


def test_a_fused_block_is_freed_without_the_garbage_collector(small):
    model = optimized(small())
    weight = weakref.ref(model.model.layers[0].self_attn.qkv_proj.weight)
    del model.model.layers[0]
    assert weight() is None


def test_a_decoder_notices_that_the_weights_were_replaced(small):
    decoder = models.Decoder(model := optimized(small(), "fp8"), 8)
    model.load_state_dict(model.state_dict())
    with pytest.raises(models.ModelError, match="make a new Decoder"):
        decoder.feed([1])


def test_recording_hidden_states_does_not_stand_in_the_way(small, tokens):
    model = small("mixtral")
    wanted = model(tokens, output_hidden_states=True, output_router_logits=True)
    assert "model.layers.0.self_attn.qkv_proj" in models.optimize(model).replaced
    got = model(tokens, output_hidden_states=True, output_router_logits=True)
    torch.testing.assert_close(
        got.hidden_states + got.router_logits, wanted.hidden_states + wanted.router_logits, **CLOSE
    )


def freeze_some(model):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.endswith(("k_proj.weight", "v_proj.bias", "gate_proj.weight")))


def tie_layers(model):
    first, second = model.model.layers
    second.mlp, second.self_attn.q_proj.weight = first.mlp, first.self_attn.q_proj.weight


def hook_a_parameter(model):
    model.model.layers[0].mlp.up_proj.weight.register_hook(lambda gradient: -gradient)


def checkpoint(model):
    model.gradient_checkpointing_enable()
    for module in model.train().modules():
        module.training = not isinstance(module, nn.Dropout)


@pytest.mark.parametrize(
    ("family", "prepare"),
    [
        *[(family, None) for family in ("qwen2", "gpt2", "gpt_oss")],
        *[("qwen2", prepare) for prepare in (freeze_some, tie_layers, hook_a_parameter, checkpoint)],
        ("gpt2", checkpoint),
    ],
)
def test_a_step_of_training_changes_the_model_as_it_did(small, tokens, assert_same_logits, family, prepare):
    model, reference = (small(family, attn_pdrop=0.0).requires_grad_() for _ in range(2))
    for each in (model, reference) if prepare else ():
        prepare(each)
    with torch.inference_mode():
        models.optimize(model)
    for each in (model, reference):
        each(tokens, labels=tokens, use_cache=False).loss.backward()
        torch.optim.SGD(each.parameters(), lr=0.1).step()
    assert_same_logits(model.eval(), reference.eval())


def test_an_optimiser_from_before_is_refused(small):
    optimiser = torch.optim.SGD((model := small().requires_grad_()).parameters())
    models.optimize(model)
    with pytest.raises(models.ModelError, match="create the optimiser after"):
        optimiser.step()


def test_a_weight_that_was_chosen_for_training_is_not_quantised(small):
    (model := small()).model.layers[1].mlp.down_proj.requires_grad_()
    report = models.optimize(model, "fp8")
    assert report.replaced["model.layers.0.mlp.down_proj"] == "linear, fp8"
    assert model.model.layers[1].mlp.down_proj.weight.requires_grad
    assert "being trained" in report.left["model.layers.1.mlp.down_proj.weight"]


@pytest.mark.parametrize(("family", "format"), [("qwen3_moe", None), ("gpt2", None), ("gpt_oss", "fp8")])
def test_autocast_gives_its_dtype(small, rounded, tokens, family, format):
    reference = small(family, num_experts_per_tok=4)
    model, reference = optimized(reference, format), rounded(reference, format) if format else reference
    with torch.autocast("cpu", torch.bfloat16):
        got, wanted = (each(tokens, attention_mask=torch.zeros(2, 1, 19, 19)).logits for each in (model, reference))
        decoded = models.Decoder(model, 19).feed(tokens[0]) if format else model(tokens).logits[0, -1].float()
    assert got.dtype == wanted.dtype == torch.bfloat16 and (got - wanted).norm() < 0.03 * wanted.norm()
    assert (decoded - reference(tokens).logits[0, -1]).norm() < 0.03 * decoded.norm()


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_norm_in_another_dtype_gives_the_dtype_that_it_did(small, family):
    norms = [each.model.norm for each in (optimized(small(family)), small(family))]
    for weight, x in ((torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)):
        assert len({norm.to(weight)(torch.ones(1, 128, dtype=x)).dtype for norm in norms}) == 1


@pytest.mark.parametrize("tied", [False, True])
def test_embeddings_can_be_resized_before_and_after(small, tokens, assert_same_logits, tied):
    reference = small(tie_word_embeddings=tied)
    reference.resize_token_embeddings(100)
    model = optimized(reference)
    for each in (model, reference):
        torch.manual_seed(0)
        each.resize_token_embeddings(120, mean_resizing=False)
    assert_same_logits(model, reference)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    models.optimize(model)
    torch.testing.assert_close(models.Decoder(model, 19).feed(tokens[0]), reference(tokens).logits[0, -1], **CLOSE)
    models.optimize(model, "fp8", head=True)
    with pytest.raises(models.ModelError, match="cannot be resized"):
        model.resize_token_embeddings(130)
    assert model.model.embed_tokens.num_embeddings == 120


@pytest.mark.parametrize(
    ("family", "kind", "head"),
    [
        ("llama", transformers.AutoModelForSequenceClassification, "score"),
        ("qwen2", transformers.AutoModelForQuestionAnswering, "qa_outputs"),
        ("bert", transformers.AutoModelForMaskedLM, "cls.predictions.transform.dense"),
    ],
)
def test_no_head_is_quantised_unless_asked(small, family, kind, head):
    model = small(family, kind=kind)
    report = models.optimize(model, "fp8")
    assert report.replaced[head] == "linear, float32" and report.bytes_saved > 0
    assert models.optimize(model, "fp8", head=True).replaced[head] == "linear, fp8"


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "o_proj", "up_proj"], **options)
    model, generator = peft.get_peft_model(model, config), torch.Generator().manual_seed(0)
    for _, parameter in sorted((name, each) for name, each in model.named_parameters() if each.requires_grad):
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    return model


@pytest.mark.parametrize("first", ["adapter", "optimize"])
def test_lora_trains_over_quantised_weights(small, rounded, tokens, assert_same_logits, first):
    options = {"init_lora_weights": "gaussian"}
    reference = with_lora(rounded(small(), "fp8"), **options)
    model = with_lora(small() if first == "adapter" else optimized(small(), "fp8"), **options)
    if first == "adapter":
        assert models.optimize(model, "fp8").replaced["model.layers.0.mlp.up_proj.base_layer"] == "linear, fp8"
    model.load_state_dict({name: each for name, each in reference.state_dict().items() if "lora" in name}, strict=False)
    for each in (model, reference):
        each(tokens, labels=tokens).loss.backward()
        torch.optim.SGD(each.parameters(), lr=0.1).step()
    assert_same_logits(model, reference)
    with pytest.raises(models.ModelError, match="not transformers' own"):
        models.Decoder(model, 8)


def test_adapters_that_use_the_weight_keep_it_and_merge(small, assert_same_logits):
    model, reference = (with_lora(small(), use_dora=True) for _ in range(2))
    assert_same_logits(optimized(model).merge_and_unload(), reference)
    assert "adapter uses it" in models.optimize(model, "fp8").left["model.layers.0.mlp.up_proj.base_layer.weight"]
    assert_same_logits(model, reference, 0.1)


def test_weights_that_are_read_are_found_through_inheritance_and_without_source():
    namespace = {"nn": nn, "__name__": "notebook"}
    exec(
        "class Base(nn.Module):\n"
        "    def reset(self): self.unused.weight.zero_()\n"
        "    def mix(self, x): return x @ self.inner.direct.weight + self.weight\n"
        "    def forward(self, x): return self.mix(self.called(x.to(self.called.weight.dtype)))\n"
        "class Child(Base):\n"
        "    def forward(self, x): return super().forward(x) + sum(x @ each.weight for each in self.layers)\n",
        namespace,
    )
    assert inspection.weights_read_by(namespace["Base"]) == {"direct"}
    assert inspection.weights_read_by(namespace["Child"]) == {"direct", inspection.ANY_LAYER}
