"""`torch.compile`, with Inductor's kernels compiled by whichever compiler answers to `import triton`."""

import contextlib
import copy
import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from checking import DEVICE, TOLERANCES, assert_near, compare, noise, sized
from torch import nn

STEPS = 4


class Model(nn.Module):
    """An embedding, one transformer block, and the loss of predicting the next token."""

    def __init__(self, vocabulary, width, heads):
        super().__init__()
        self.heads = heads
        self.embedding, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.RMSNorm(width, eps=1e-6)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(2 * width, width)

    def forward(self, tokens):
        x = self.embedding(tokens[:, :-1])
        q, k, v = self.qkv(self.first_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        # Written out, so that Inductor generates the softmax.
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
        weights = (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(future, -torch.inf).softmax(-1)
        x = x + self.mix((weights @ v).transpose(1, 2).flatten(2))
        gate, up = self.up(self.second_norm(x)).chunk(2, dim=-1)
        x = x + self.down(F.gelu(gate) * up)
        return F.cross_entropy(self.head(x).flatten(0, 1).float(), tokens[:, 1:].flatten())


def transformer_block(dtype, workers, mode=None):
    """Trains a compiled model beside an eager one. With several `workers`, kernels come back pickled."""
    from torch._inductor import async_compile, config, metrics

    config.compile_threads, config.force_disable_caches = workers, True
    if workers > 1:
        async_compile.AsyncCompile.warm_pool()
        async_compile.AsyncCompile.wait_pool_ready()
    vocabulary, width, heads, length = sized((1000, 512, 8, 256), (50, 32, 2, 16))
    eager = Model(vocabulary, width, heads).to(DEVICE)
    twin = copy.deepcopy(eager)
    compiled = torch.compile(twin, fullgraph=True, mode=mode)
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (eager, twin)]
    tokens = torch.randint(vocabulary, (4, length + 1), device=DEVICE)
    history = []
    for step in range(STEPS):
        losses = []
        for model, optimizer in zip((eager, compiled), optimizers):
            optimizer.zero_grad()
            with torch.autocast(DEVICE, dtype, enabled=dtype is not torch.float32):
                loss = model(tokens)
            loss.backward()
            optimizer.step()
            losses.append(loss.detach().clone())
        assert_near(f"loss at step {step}", losses[1], losses[0], TOLERANCES[dtype])
        for (name, expected), found in zip(eager.named_parameters(), twin.parameters()):
            assert_near(f"gradient of {name}", found.grad, expected.grad, 2 * TOLERANCES[dtype])
        history.append(losses[1].item())
    assert history[-1] < history[0], f"the loss did not fall: {history}"
    assert metrics.generated_kernel_count > 0, "Inductor generated no kernel"


def matmul_templates():
    from torch._inductor import config

    config.force_disable_caches = True
    config.max_autotune_gemm, config.max_autotune_gemm_backends, config.compile_threads = True, "TRITON", 4
    config.test_configs.max_mm_configs = 3
    a, b = noise(300, 512, dtype=torch.bfloat16), noise(512, 256, dtype=torch.bfloat16)
    found = torch.compile(lambda a, b: (a @ b).relu())(a, b)
    assert_near("product", found, (a.float() @ b.float()).relu(), TOLERANCES[torch.bfloat16])


def triton_op():
    """Eagerly, and then compiled."""
    from custom_operator import scaled_tanh

    for function in (scaled_tanh, torch.compile(lambda x: scaled_tanh(x + 0), fullgraph=True)):
        compare(function, lambda x: 2 * x.tanh(), [noise(1000)])


def alternating_compilers():
    """Inductor launches the cubins that it finds at Triton's cache path, which must never happen under Despina."""
    from despina.compat import SITE

    path = os.pathsep.join(entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry != SITE)
    with tempfile.TemporaryDirectory() as cache, contextlib.ExitStack() as stack:
        shared = {"TORCHINDUCTOR_CACHE_DIR": cache, "TORCHINDUCTOR_COMPILE_THREADS": "1", "PYTHONPATH": path}
        # Most of a run is importing PyTorch, so all four start at once and then take turns.
        turns = []
        for prefix in ([], ["-m", "despina", "run"]) * 2:
            command = [sys.executable, *prefix, Path(__file__).with_name("warm_cache.py")]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = stack.enter_context(subprocess.Popen(command, env=os.environ | shared, text=True, **pipes))
            stack.callback(process.kill)
            turns.append((prefix, process))
        for prefix, process in turns:
            output, _ = process.communicate("\n")
            assert process.returncode == 0, f"{process.args} failed:\n{output}"
            assert not prefix or int(output.split()[-1]), "under Despina, Inductor launched a kernel of Triton's"


CASES = {
    "compile-alternating": alternating_compilers,
    "compile-block-fp32": functools.partial(transformer_block, torch.float32, workers=1),
    "compile-block-bf16-workers": functools.partial(transformer_block, torch.bfloat16, workers=4),
    "compile-block-graphs": functools.partial(transformer_block, torch.float32, workers=1, mode="reduce-overhead"),
    "compile-matmul-templates": matmul_templates,
    "compile-triton-op": triton_op,
}
