"""Trains a small Megatron-Core GPT in FP8, with its TransformerEngine layers. Nothing here names Despina.

pip install megatron-core
despina run -m torch.distributed.run --standalone --nproc-per-node 1 examples/megatron_gpt.py
"""

import os

import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig

VOCABULARY, TOKENS, BATCH, STEPS = 256, 64, 8, 40

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.distributed.init_process_group("nccl")
parallel_state.initialize_model_parallel()
model_parallel_cuda_manual_seed(0)

config = TransformerConfig(
    num_layers=2,
    hidden_size=128,
    num_attention_heads=2,
    bf16=True,
    params_dtype=torch.bfloat16,
    fp8="hybrid",
    finalize_model_grads_func=finalize_model_grads,
)
gpt = GPTModel(config, get_gpt_layer_with_transformer_engine_spec(), VOCABULARY, TOKENS).cuda().bfloat16()
model = DistributedDataParallel(config, DistributedDataParallelConfig(), gpt)
optimizer = get_megatron_optimizer(OptimizerConfig(lr=3e-3, bf16=True, params_dtype=torch.bfloat16), [model])


def forward_step(batches, model):
    """The task is to count on from a random number."""
    positions = torch.arange(TOKENS, device="cuda").expand(BATCH, TOKENS)
    tokens = (positions + torch.randint(VOCABULARY, (BATCH, 1), device="cuda")) % VOCABULARY
    losses = model(tokens, positions, None, labels=(tokens + 1) % VOCABULARY)
    return losses, lambda losses: (losses.mean(), losses.mean().item())


history = []
for _ in range(STEPS):
    model.zero_grad_buffer()
    optimizer.zero_grad()
    history += get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=None,
        model=[model],
        num_microbatches=1,
        seq_length=TOKENS,
        micro_batch_size=BATCH,
    )
    optimizer.step()

assert history[-1] < 0.2 * history[0], history
print(f"the loss fell from {history[0]:.2f} to {history[-1]:.2f}")
torch.distributed.destroy_process_group()
