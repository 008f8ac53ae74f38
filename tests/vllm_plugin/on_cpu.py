"""A platform on which vLLM's wheel for CUDA runs on a CPU, with its Triton kernels and none of its compiled ones."""

import contextlib
import os
import time

import torch
from vllm.platforms import PlatformEnum
from vllm.platforms.cpu import CpuPlatform


class Platform(CpuPlatform):
    # As one from outside vLLM, it gets the PyTorch form of each norm, rotation and activation.
    _enum = PlatformEnum.OOT

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, *_, **__):
        from vllm.v1.attention.backends.registry import AttentionBackendEnum

        return (selected_backend or AttentionBackendEnum.TRITON_ATTN).get_path()

    @classmethod
    def check_and_update_config(cls, vllm_config):
        super().check_and_update_config(vllm_config)
        # A forked worker need not import vLLM again.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"


def name():
    """The entry point."""
    return f"{__name__}.Platform"


def route(weights, experts, _, logits, renormalize, *rest, **keywords):
    """In place of vLLM's compiled `topk_softmax`."""
    best = logits.float().softmax(-1).topk(weights.shape[1])
    weights.copy_(best.values / best.values.sum(-1, keepdim=True) if renormalize else best.values)
    experts.copy_(best.indices)


def supply_what_is_compiled():
    from vllm import _custom_ops
    from vllm.distributed.device_communicators import shm_broadcast
    from vllm.v1.worker.cpu_worker import CPUWorker

    torch.library.define("_C::init_cpu_memory_env", "(int[] nodes) -> ()")
    torch.library.impl("_C::init_cpu_memory_env", "CompositeExplicitAutograd", lambda nodes: None)
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    torch.accelerator.empty_host_cache = lambda: None
    # Waiting processes spin, and there may be more of them than cores.
    shm_broadcast.sched_yield = lambda: time.sleep(0.005)
    # Gloo's thread spins too, if on waking it takes the core from the thread that holds its lock.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    _custom_ops.topk_softmax = route
    CPUWorker._maybe_get_memory_pool_context = lambda self, tag: contextlib.nullcontext()
