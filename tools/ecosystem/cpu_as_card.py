"""With no GPU: runs a program that names CUDA on the CPU, and on Gloo. A real card is left alone."""

import contextlib
import functools
import os
import socket
import time
from unittest import mock

import torch
import torch.distributed as dist
from checking import DEVICE


def _on_cpu(value):
    return "cpu" if isinstance(value, (str, torch.device)) and str(value).startswith("cuda") else value


class _CudaIsCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.cuda:
            return args[0]
        if function is torch.Tensor.type and len(args) == 1 and not kwargs:
            return function(*args).replace("torch.", "torch.cuda.")
        kwargs = {name: _on_cpu(value) for name, value in (kwargs or {}).items()}
        return function(*map(_on_cpu, args), **kwargs)


class _Event:
    def __init__(self, **options):
        self.record()

    def record(self):
        self.seconds = time.perf_counter()

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return 1000 * (end.seconds - self.seconds)


class _Stream(torch.cpu.Stream):
    def record_event(self):
        return _Event()


@functools.cache
def redirect_cuda():
    if DEVICE == "cuda":
        return
    # Megatron compiles its small functions, which on the CPU would take a C++ compiler.
    torch._dynamo.config.disable = True
    _CudaIsCpu().__enter__()
    for name in ("synchronize", "set_device", "reset_peak_memory_stats", "memory_allocated", "max_memory_allocated"):
        setattr(torch.cuda, name, lambda *args, **kwargs: 0)
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    torch.cuda.get_rng_state = torch.cuda.random.get_rng_state = lambda device=None: torch.get_rng_state()
    torch.cuda.Event = _Event
    torch.cuda.Stream = torch.cuda.current_stream = _Stream
    torch.cuda.stream = contextlib.nullcontext
    torch.cuda.is_current_stream_capturing = lambda: False
    # Gloo joins the tensors of coalesced collectives, and corrupts them if their dtypes differ.
    dist._coalescing_manager = lambda *args, **options: contextlib.nullcontext()
    start, new_group = dist.init_process_group, dist.new_group
    dist.init_process_group = lambda backend=None, **options: start("gloo", **options)
    dist.new_group = lambda *args, **options: new_group(*args, **options | {"backend": "gloo", "pg_options": None})


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def as_rank(rank=0, ranks=1, port=None):
    """What `torchrun` would set, on the loopback interface."""
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port or free_port()}
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    with mock.patch.dict(os.environ, {name: str(value) for name, value in variables.items()}):
        try:
            yield
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()
