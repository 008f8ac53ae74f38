"""With no GPU: answers to a library's `torch.cuda` queries, and a record of the kernels that it compiles."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from checking import DEVICE


def answer_device_queries() -> None:
    """Describe the selected target to host code that asks PyTorch about its card. A real card answers for itself."""
    import triton

    if DEVICE == "cuda":
        return
    driver = triton.runtime.driver.active
    assert driver.get_current_target().backend == "cuda", "with no GPU, set DESPINA_TARGET to a target such as sm_90"
    properties = driver.utils.get_device_properties(0)
    card = SimpleNamespace(
        multi_processor_count=properties["multiprocessor_count"],
        shared_memory_per_block_optin=properties["max_shared_mem"],
    )
    torch.cuda.get_device_capability = lambda device=None: driver.get_device_capability()
    torch.cuda.get_device_properties = lambda device=None: card


@contextlib.contextmanager
def compiled_kernels() -> Iterator[list[Any]]:
    """Gives a list that holds, after the block, each kernel that the block compiled. All of them must assemble."""
    import triton

    functions: list[Any] = []
    known: set[int] = set()
    kernels: list[Any] = []

    def variants(function: Any) -> list[Any]:
        return [kernel for cache in function.device_caches.values() for kernel in cache[0].values()]

    def before_compiling(fn: Any, **details: Any) -> None:
        if fn.jit_function not in functions:
            functions.append(fn.jit_function)
            known.update(map(id, variants(fn.jit_function)))

    previous, triton.knobs.runtime.jit_cache_hook = triton.knobs.runtime.jit_cache_hook, before_compiling
    try:
        yield kernels
    finally:
        triton.knobs.runtime.jit_cache_hook = previous
    kernels += [kernel for function in functions for kernel in variants(function) if id(kernel) not in known]
    pending = list(kernels)
    while pending:
        check_assembly(kernel := pending.pop())
        # Where a launch failed a kernel's guard, Despina ran another variant of it.
        pending += getattr(kernel, "fallbacks", {}).values()


def check_assembly(kernel: Any) -> None:
    """A kernel that ran on a card has been assembled, perhaps by the driver. One that was simulated has not."""
    if DEVICE != "cuda":
        assert kernel.asm["cubin"], f"{kernel.name} did not assemble"
    print(f"{kernel.name}: {kernel.metadata.shared} shared bytes, {kernel.n_regs} registers, {kernel.n_spills} spills")
