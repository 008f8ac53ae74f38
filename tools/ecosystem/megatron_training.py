"""Megatron-Core's optimisers and checkpoints, around its TransformerEngine layers."""

import functools
import runpy
import tempfile
from pathlib import Path

import torch
from checking import DEVICE, assert_near
from cpu_as_card import as_rank, redirect_cuda
from megatron_models import EXPERTS, FP8, FUSED_EXPERTS, LLAMA, build, forward_and_backward, on_ranks

BF16 = {"bf16": True, "params_dtype": torch.bfloat16}
# The architecture, the model's options and the optimiser's.
VARIANTS = {
    "sharded": (EXPERTS, FP8 | FUSED_EXPERTS, {}),
    "remainders": (LLAMA, FP8, {"use_precision_aware_optimizer": True}),
    "fp8-gather": (LLAMA, FP8 | {"fp8_param": True}, {"fp8_recipe": "delayed"}),
}


def train(architecture, options, of_optimizer, folder):
    """With the distributed optimiser, the loss falls, and a run that resumes from a checkpoint goes the same way."""
    from megatron.core import dist_checkpointing
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    def start():
        sharding = {"use_distributed_optimizer": True}
        model = build(architecture, options | BF16, True, fp8_param_gather="fp8_param" in options, **sharding)
        return model, get_megatron_optimizer(OptimizerConfig(lr=1e-3, **sharding, **BF16, **of_optimizer), [model])

    def steps(count):
        losses = []
        for _ in range(count):
            optimizer.zero_grad()
            losses.append(torch.stack(forward_and_backward(model)).mean())
            optimizer.step()
        return torch.stack(losses)

    def state(**options):
        weights = model.module.sharded_state_dict()
        metadata = {"distrib_optim_sharding_type": "dp_reshardable"}
        return {"model": weights, "optimizer": optimizer.sharded_state_dict(weights, metadata=metadata, **options)}

    model, optimizer = start()
    first = steps(3)
    dist_checkpointing.save(state(), folder)
    expected = steps(3)
    print("losses:", *(f"{loss:.3f}" for loss in [*first, *expected]))
    assert expected[-1] < 0.8 * first[0]
    model, optimizer = start()
    stored = dist_checkpointing.load(state(is_loading=True), folder)
    model.module.load_state_dict(stored["model"])
    optimizer.load_state_dict(stored["optimizer"])
    assert_near("losses after resuming", steps(3), expected, 5e-3)


def train_and_resume(*variant):
    with tempfile.TemporaryDirectory() as folder:
        on_ranks(2 if DEVICE == "cpu" else min(2, torch.cuda.device_count()), train, *variant, folder)


def example():
    redirect_cuda()
    from megatron.core import parallel_state

    parallel_state.destroy_model_parallel()
    with as_rank():
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / "megatron_gpt.py"), run_name="__main__")


CASES = {f"megatron-resume-{name}": functools.partial(train_and_resume, *each) for name, each in VARIANTS.items()}
CASES["megatron-example"] = example
