"""Megatron-Core's GPT with its TransformerEngine layers, against the same weights in its plain PyTorch layers.

The reference is one process's. The model under test is split over the ranks, wrapped and scheduled as Megatron does.
"""

import functools
import re

import torch
from checking import DEVICE, NotApplicable, assert_near
from cpu_as_card import as_rank, free_port, redirect_cuda

VOCABULARY, TOKENS, BATCH, MICROBATCHES = 128, 32, 2, 2
LLAMA = {
    "normalization": "RMSNorm",
    "gated_linear_unit": True,
    "activation_func": torch.nn.functional.silu,
    "add_bias_linear": False,
    "num_query_groups": 2,
    "qk_layernorm": True,
}
EXPERTS = LLAMA | {"num_moe_experts": 4, "moe_router_topk": 2, "moe_token_dispatcher_type": "alltoall"}
FUSED = {
    "gradient_accumulation_fusion": True,
    "apply_rope_fusion": True,
    "cross_entropy_loss_fusion": True,
    "cross_entropy_fusion_impl": "te",
}
FUSED_EXPERTS = {"moe_grouped_gemm": True, "moe_permute_fusion": True}
RECOMPUTED = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
TENSOR, PIPELINE = {"tensor_model_parallel_size": 2}, {"pipeline_model_parallel_size": 2}
SEQUENCE = TENSOR | {"sequence_parallel": True}
FP8 = {"fp8": "hybrid"}
# The architecture, and the options that only the model under test has.
VARIANTS = {
    "plain": ({}, {}),
    "fp8": ({}, FP8),
    "fp8-fused": (LLAMA, FP8 | FUSED | RECOMPUTED),
    "fp8-weights": (LLAMA, FP8 | {"fp8_recipe": "tensorwise", "fp8_param": True}),
    "fp8-blocks": (LLAMA, {"fp8": "e4m3", "fp8_recipe": "blockwise"}),
    "offload": (LLAMA, {"cpu_offloading": True, "cpu_offloading_num_layers": 1, "cpu_offloading_weights": False}),
    "experts": (EXPERTS, FUSED_EXPERTS),
    # Every token goes to every expert, so that rounding cannot change its choice.
    "experts-fp8": (EXPERTS | {"moe_router_topk": 4}, FP8 | FUSED_EXPERTS),
    "tensor": ({}, TENSOR),
    "tensor-sequence": (LLAMA, SEQUENCE | FUSED),
    "tensor-sequence-fp8": ({}, SEQUENCE | FP8 | RECOMPUTED),
    "tensor-experts": (EXPERTS, SEQUENCE | FUSED_EXPERTS),
    "pipeline": ({}, PIPELINE),
    "pipeline-fp8": (LLAMA, PIPELINE | FP8 | FUSED),
}


def build(architecture, options, uses_engine, **of_wrapper):
    from megatron.core import parallel_state
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
    from megatron.core.transformer import TransformerConfig

    config = TransformerConfig(
        num_layers=2,
        hidden_size=128,
        num_attention_heads=4,
        ffn_hidden_size=256,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        pipeline_dtype=torch.float32,
        finalize_model_grads_func=finalize_model_grads,
        **architecture,
        **options,
    )
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(config.tensor_model_parallel_size, config.pipeline_model_parallel_size)
    torch.manual_seed(0)
    model_parallel_cuda_manual_seed(0, te_rng_tracker=True, force_reset_rng=True)
    kind = {"num_experts": config.num_moe_experts, "qk_layernorm": config.qk_layernorm}
    if uses_engine:
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(**kind, moe_grouped_gemm=True)
    else:
        spec = gpt_layer_specs.get_gpt_layer_local_spec(**kind, normalization=config.normalization)
    model = GPTModel(
        config,
        spec,
        VOCABULARY,
        TOKENS,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        position_embedding_type="rope" if architecture else "learned_absolute",
    ).to(DEVICE, config.params_dtype)
    if model.post_process:
        model.output_layer.gradient_accumulation_fusion = False
    return DistributedDataParallel(config, DistributedDataParallelConfig(**of_wrapper), model)


def forward_and_backward(model):
    """The losses, which only the last stage has."""
    from megatron.core.pipeline_parallel import get_forward_backward_func

    def forward(batches, model):
        tokens, positions = next(batches), torch.arange(TOKENS, device=DEVICE).expand(BATCH, TOKENS)
        losses = model(tokens[:, :-1], positions, None, labels=tokens[:, 1:])
        return losses, lambda losses: (losses.mean(), losses.detach())

    generator = torch.Generator().manual_seed(1)
    batches = torch.randint(VOCABULARY, (MICROBATCHES, BATCH, TOKENS + 1), generator=generator).to(DEVICE)
    model.zero_grad_buffer()
    return get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=iter(batches),
        model=[model],
        num_microbatches=MICROBATCHES,
        seq_length=TOKENS,
        micro_batch_size=BATCH,
    )


def step(model):
    """The losses of a second pass, which uses delayed scales, and the norm by which its gradients would be clipped."""
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    forward_and_backward(model)
    losses = forward_and_backward(model)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.0), [model])
    optimizer.prepare_grads()
    return losses, torch.as_tensor(optimizer.get_grad_norm()).reshape(()).cpu()


def reference_name(name, first_layer):
    name = re.sub(r"layers\.(\d+)", lambda found: f"layers.{int(found[1]) + first_layer}", name)
    name = re.sub(r"experts\.(linear_fc\d)\.weight(\d+)", r"experts.local_experts.\2.\1.weight", name)
    name = name.replace("self_attention.linear_qkv.layer_norm_", "input_layernorm.")
    return name.replace("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm.")


def own_part(whole, name, parameter, model):
    """The gate and the other half of `fc1` are each cut up."""
    from megatron.core import parallel_state

    if whole.shape == parameter.shape:
        return whole
    axis = next(axis for axis, length in enumerate(whole.shape) if length != parameter.shape[axis])
    sections = whole.chunk(2 if "linear_fc1" in name and model.config.gated_linear_unit else 1, axis)
    rank = parallel_state.get_tensor_model_parallel_rank()
    return torch.cat([section.chunk(2, axis)[rank] for section in sections], axis)


def compare(architecture, options):
    from megatron.core import parallel_state

    reference = build(architecture, {}, uses_engine=False)
    with torch.no_grad():
        for parameter in reference.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
    reference.broadcast_params()
    expected_losses, expected_norm = step(reference)
    wholes = dict(reference.named_parameters())
    model = build(architecture, options, uses_engine=True)
    first_layer = parallel_state.get_pipeline_model_parallel_rank()
    pairs = {name: (own, wholes[reference_name(name, first_layer)]) for name, own in model.named_parameters()}
    with torch.no_grad():
        for name, (own, whole) in pairs.items():
            own.copy_(own_part(whole, name, own, model))
    losses, norm = step(model)
    # A card multiplies FP32 as TF32.
    tolerance = 0.3 if "fp8" in options else 1e-2 if DEVICE == "cuda" else 1e-4
    if losses:
        assert_near("losses", torch.stack(losses), torch.stack(expected_losses), tolerance / 10)
    assert_near("norm of the gradients", norm, expected_norm, tolerance / 10)
    errors = {}
    for name, (own, whole) in pairs.items():
        expected = own_part(whole.main_grad, name, own, model)
        errors[name] = ((own.main_grad - expected).norm() / expected.norm()).item()
    worst = max(errors, key=errors.get)
    print(f"the worst gradient is {worst}'s: error {errors[worst]:.2e}")
    assert all(error < tolerance for error in errors.values())
    assert "fp8" not in options or errors[worst] > 1e-2, "nothing was quantised"


def _on_rank(rank, ranks, port, function, arguments):
    redirect_cuda()
    from megatron.core import tensor_parallel

    # Megatron's own output layer would need Apex to fuse its accumulation, so `build` turns that off.
    tensor_parallel.layers._grad_accum_fusion_available = True
    with as_rank(rank, ranks, port):
        torch.cuda.set_device(rank)
        torch.distributed.init_process_group("nccl")
        function(*arguments)


def on_ranks(ranks, function, *arguments):
    if DEVICE == "cuda" and ranks > torch.cuda.device_count():
        raise NotApplicable("it needs two cards, or none")
    if ranks == 1:
        _on_rank(0, 1, None, function, arguments)
    else:
        torch.multiprocessing.spawn(_on_rank, (ranks, free_port(), function, arguments), ranks)


def case(architecture, options):
    ranks = options.get("tensor_model_parallel_size", 1) * options.get("pipeline_model_parallel_size", 1)
    on_ranks(ranks, compare, architecture, options)


CASES = {f"megatron-{name}": functools.partial(case, *variant) for name, variant in VARIANTS.items()}
