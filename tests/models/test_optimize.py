"""`optimize` against transformers' own modules."""

import copy

import pytest
import torch
import transformers
from torch import nn
from transformers.activations import ACT2FN

from despina import models, ops
from despina.models import recognition
from despina.models.fusion import FUSED_FAMILIES

OTHER_FAMILIES = ("gpt2", "gemma2", "phi3", "olmo2", "deepseek_v3", "gpt_neo")


def optimized(reference, *arguments, **options):
    model = copy.deepcopy(reference)
    models.optimize(model, *arguments, **options)
    return model


@pytest.mark.parametrize("family", [*FUSED_FAMILIES, *OTHER_FAMILIES])
def test_logits_match_in_padded_batches_and_with_a_cache(small, tokens, assert_same_logits, family):
    reference = small(family, **({"attention_types": [[["global"], 2]]} if family == "gpt_neo" else {}))
    model = optimized(reference)
    assert_same_logits(model, reference)
    for padding in (slice(None, 7), slice(-7, None)):
        mask = torch.ones_like(tokens)
        mask[0, padding] = 0
        got, wanted = (each(tokens, attention_mask=mask).logits for each in (model, reference))
        assert got.isfinite().all()
        torch.testing.assert_close(got[mask.bool()], wanted[mask.bool()], atol=1e-4, rtol=1e-4)
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    wanted = reference.generate(tokens, attention_mask=mask.flip(1), **options).logits
    for cache in ("dynamic", "static") if family in ("llama", "gpt_oss", "gemma2") else ("dynamic",):
        got = model.generate(tokens, attention_mask=mask.flip(1), cache_implementation=cache, **options).logits
        torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)


def test_an_encoder_attends_both_ways(small, tokens):
    reference = small("bert", kind=transformers.AutoModel)
    mask = torch.ones_like(tokens)
    mask[0, 11:] = 0
    got, wanted = (each(tokens, attention_mask=mask)[0] for each in (optimized(reference), reference))
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)


def test_packed_sequences_and_a_mask_of_the_callers_own_are_kept(small, tokens):
    reference = small()
    model = optimized(reference)
    hidden = torch.rand(2, 1, 19, 19, generator=torch.Generator().manual_seed(0)) < 0.3
    own_mask = {"attention_mask": torch.zeros(hidden.shape).masked_fill(hidden, -1e9)}
    for given in ({"position_ids": torch.arange(19)[None] % 8, "use_cache": False}, own_mask):
        torch.testing.assert_close(
            model(tokens, **given).logits, reference(tokens, **given).logits, atol=1e-4, rtol=1e-4
        )


@pytest.mark.parametrize("format", ops.FORMATS)
@pytest.mark.parametrize("family", ["llama", "gpt_oss", "granitemoe"])
def test_a_quantised_model_equals_one_with_rounded_weights(small, rounded, assert_same_logits, family, format):
    reference = small(family)
    assert_same_logits(optimized(reference, format), rounded(reference, format))


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "gemma2"])
def test_continuous_batching_gives_what_each_prompt_gets_alone(small, tokens, family):
    reference = small(family)
    prompts = [tokens[0].tolist(), tokens[1, :3].tolist(), tokens.flatten().tolist()]
    settings = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1)
    # Prompts are cut into chunks, which share steps with decoding.
    batching = transformers.ContinuousBatchingConfig(block_size=8, num_blocks=64, max_batch_tokens=16)
    answers = optimized(reference).generate_batch(prompts, settings, batching, progress_bar=False)
    got = {tuple(answer.prompt_ids): answer.generated_tokens for answer in answers.values()}
    for prompt in prompts:
        wanted = reference.generate(torch.tensor([prompt]), max_new_tokens=6, eos_token_id=None)
        assert got[tuple(prompt)] == wanted[0, len(prompt) :].tolist()


def test_the_report_tells_what_was_replaced_what_was_left_and_the_memory(small):
    model = small("granitemoe", torch.bfloat16)
    before = sum(parameter.nbytes for parameter in model.parameters())
    report = models.optimize(model, "mxfp4", keep=["layers.1.self_attn"])
    assert report.replaced["model.layers.0.self_attn.qkv_proj"] == "linear, mxfp4"
    assert report.replaced["model.layers.1.self_attn.qkv_proj"] == report.replaced["lm_head"] == "linear, bfloat16"
    assert report.replaced["model.layers.1.block_sparse_moe.experts"] == "experts, mxfp4"
    assert set(report.left) == {"model.embed_tokens", *(f"model.layers.{n}.block_sparse_moe.router" for n in (0, 1))}
    quantized = 128 * (256 + 128) + 2 * 4 * 3 * 128 * 128
    assert (report.bytes_before, report.bytes_saved) == (before, quantized * (16 - 4.25) / 8)
    assert "2 x model.layers.*.block_sparse_moe.experts" in str(report) and "saved" in str(report)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert "attention" in models.optimize(small("gpt_neo", attention_types=[[["global"], 2]])).left


def test_projections_of_different_formats_stay_apart(small, rounded, assert_same_logits):
    original = small()
    reference = rounded(original, "mxfp8")
    for name, parameter in original.named_parameters():
        if "k_proj" in name or "up_proj" in name:
            reference.get_parameter(name).copy_(parameter)
    assert_same_logits(optimized(original, "mxfp8", keep=["k_proj", "up_proj"]), reference)


def test_a_weight_that_the_model_multiplies_by_itself_is_not_quantised(small, assert_same_logits):
    model = optimized(small("mamba"), "fp8")
    replaced = models.report(model).replaced
    assert replaced["backbone.layers.0.mixer.dt_proj"] == "linear, float32"
    assert replaced["backbone.layers.0.mixer.in_proj"] == "linear, fp8"
    assert_same_logits(model, small("mamba"), 0.15)


def test_a_second_call_quantises_the_rest_and_rounds_nothing_twice(small):
    model = optimized(small(), "fp8", keep=["mlp"])
    report = models.optimize(model, "int4", head=True)
    assert report.replaced["model.layers.0.self_attn.o_proj"] == "linear, fp8"
    assert report.replaced["model.layers.0.mlp.gate_up_proj"] == report.replaced["lm_head"] == "linear, int4"


def test_quantised_weights_follow_the_state_dict_and_the_dtype(small, assert_same_logits):
    reference = small("gpt_oss")
    model = optimized(reference, "nvfp4")
    for parameter in reference.parameters():
        parameter.mul_(2)
    other = optimized(reference, "nvfp4")
    other.load_state_dict(model.state_dict())
    assert_same_logits(other, model, 0)
    with pytest.raises(RuntimeError, match=r"qkv_proj\.weight"):
        optimized(reference, "mxfp4").load_state_dict(model.state_dict())
    assert_same_logits(other.to(torch.float16), model, 0.05)
    assert other.model.layers[0].mlp.experts.down_proj.dtype == torch.float16


def test_gradients_reach_the_input_through_quantised_weights(small, rounded):
    gradients = []
    for model in (optimized(small(), "int4"), rounded(small(), "int4")):
        x = torch.randn(1, 5, 128, generator=torch.Generator().manual_seed(0), requires_grad=True)
        model(inputs_embeds=x).logits.square().sum().backward()
        gradients.append(x.grad)
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_a_model_traces_as_one_graph(small, tokens):
    model = optimized(small("gpt_oss", num_hidden_layers=1), "mxfp4")
    traced = torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close(traced(tokens, use_cache=False).logits, model(tokens).logits)


@pytest.mark.parametrize(
    ("name", "found"),
    [("silu", "swiglu"), ("gelu", "geglu"), ("gelu_new", "geglu_tanh"), ("relu2", "sreglu"), ("mish", None)],
)
def test_activations_are_known_by_their_values(name, found):
    assert getattr(recognition.gated_activation_of(ACT2FN[name]), "name", None) == found


def test_a_norm_that_only_looks_like_an_rms_norm_is_left():
    class OddRMSNorm(nn.RMSNorm):
        def forward(self, x):
            return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.eps)

    assert recognition.rms_norm_of(nn.RMSNorm(8, 1e-6)) == (1e-6, False)
    assert recognition.rms_norm_of(OddRMSNorm(8, 1e-6)) is None


def test_bad_requests_are_named_and_change_nothing(small, tokens, tmp_path):
    model = small()
    for options, complaint in (({"weights": "fp4"}, "choose from fp8"), ({"keep": ["mpl"]}, "'mpl' in `keep`")):
        with pytest.raises(models.ModelError, match=complaint):
            models.optimize(model, **{"weights": "fp8"} | options)
    assert not models.report(model).replaced and not models.report(model).bytes_saved
    for wrong, complaint in (
        ("name", "`load` takes a name"),
        (small().to("meta"), "meta"),
        (small().double(), "float64"),
    ):
        with pytest.raises(models.ModelError, match=complaint):
            models.optimize(wrong)
    models.optimize(model)
    with pytest.raises(models.ModelError, match="despina quantize"):
        model.save_pretrained(tmp_path)
    with pytest.raises(models.ModelError, match="never forms its weights"):
        model(tokens, output_attentions=True)
