"""Shows a program written for CUDA a card of the target's kind, while its PyTorch tensors stay on the CPU."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from types import FrameType, SimpleNamespace
from typing import Any

from despina.core.targets import Target
from despina.explain.results import Results
from despina.runtime.errors import GENERATED

# A target is no single card, so these are those of a large one.
_MULTIPROCESSORS = 128
_MEMORY_BYTES = 80 << 30
_PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum", "linear", "_scaled_mm"}
_PRODUCTS |= {"scaled_dot_product_attention", "conv1d", "conv2d", "conv3d"}
_NOTHING_TO_DO = ("init", "synchronize", "set_device", "empty_cache", "reset_peak_memory_stats", "set_stream")
_ZERO = ("current_device", "memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")


def is_library(frame: FrameType) -> bool:
    """PyTorch and Despina must see the CPU that is there. Despina's compat layer only asks on the program's behalf."""
    module = str(frame.f_globals.get("__name__"))
    own = module.partition(".")[0] in ("torch", "despina") and not module.startswith("despina.compat")
    return own or frame.f_code.co_filename == GENERATED


def fake_cuda_device(torch: Any, target: Target, results: Results) -> None:
    """This lasts as long as the process. Tensors are redirected on the calling thread only."""
    _answer_queries(torch, target)
    _redirect_generators(torch)
    _redirect_autocast(torch)
    mode = _redirecting_mode(torch, results)
    mode.__enter__()
    # PyTorch suspends a mode during the call that it intercepts, and a whole backward pass is one such call.
    node = torch.autograd.function.BackwardCFunction
    for name in {"apply", "apply_boxed"} & vars(node).keys():
        setattr(node, name, _inside(mode, getattr(node, name)))
    for owner in (torch, torch.Tensor):
        results.stub(owner, "allclose", True)
        results.stub(owner, "equal", True)
    results.stub(torch.testing, "assert_close", None)
    results.stub(torch, "save", None)


def _inside(mode: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with mode:
            return function(*args, **kwargs)

    return call


class _Timeline:
    """A stream or an event, of which a CPU needs neither."""

    cuda_stream = 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.record = self.synchronize = self.wait = self.wait_stream = self.wait_event = lambda *args, **kwargs: None

    def elapsed_time(self, end: _Timeline) -> float:
        return 1.0


def _answer_queries(torch: Any, target: Target) -> None:
    major, minor = divmod(target.sm, 10)
    properties = SimpleNamespace(
        name=f"NVIDIA {target.name}",
        major=major,
        minor=minor,
        total_memory=_MEMORY_BYTES,
        multi_processor_count=_MULTIPROCESSORS,
        max_threads_per_multi_processor=32 * target.multiprocessor.warps,
        regs_per_multiprocessor=1 << 16,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=target.shared_limit,
        shared_memory_per_multiprocessor=target.shared_limit + 1024,
        warp_size=32,
    )
    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "get_device_name": properties.name,
        "get_device_capability": (major, minor),
        "get_device_properties": properties,
        "mem_get_info": (_MEMORY_BYTES, _MEMORY_BYTES),
        "stream": contextlib.nullcontext(),
        **dict.fromkeys(("current_stream", "default_stream"), _Timeline()),
        **dict.fromkeys(_NOTHING_TO_DO),
        **dict.fromkeys(_ZERO, 0),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, _answering(getattr(torch.cuda, name), answer))
    torch.cuda.Stream = torch.cuda.Event = _Timeline

    def select_nothing(selection: Any, device: Any) -> None:
        selection.idx = selection.prev_idx = -1

    torch.cuda.device.__init__ = select_nothing


def _answering(real: Callable[..., Any], answer: Any) -> Callable[..., Any]:
    @functools.wraps(real)
    def ask(*args: Any, **kwargs: Any) -> Any:
        return real(*args, **kwargs) if is_library(sys._getframe(1)) else answer

    return ask


def _redirect_generators(torch: Any) -> None:
    real = torch.Generator

    class StandIn(type(real)):  # type: ignore[misc]
        def __call__(cls, device: Any = None) -> Any:
            return real()

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real)

    torch.Generator = StandIn("Generator", (real,), {})


def _redirect_autocast(torch: Any) -> None:
    """It decides the types that kernels are compiled for, and without a card PyTorch would turn it off."""
    initialize = torch.autocast.__init__

    def on_cpu(context: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.float16
        initialize(context, device_type, dtype, *args, **kwargs)

    torch.autocast.__init__ = on_cpu


def _redirecting_mode(torch: Any, results: Results) -> Any:
    card, tensor = torch.device("cuda", 0), torch.Tensor
    claims = {tensor.device.__get__: card, tensor.is_cuda.__get__: True, tensor.get_device: 0}

    def on_cpu(place: Any) -> Any:
        names_card = isinstance(place, (str, torch.device)) and str(place).startswith("cuda")
        return "cpu" if names_card or type(place) is int else place

    def product(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A reference result at a GPU's sizes would take minutes, so it is left as zeros of the right shape."""
        operands = [value for value in args if isinstance(value, tensor)]
        if "out" in kwargs or results.admit(f"PyTorch's `{function.__name__}`", sum(each.nbytes for each in operands)):
            return function(*args, **kwargs)

        def shape_only(value: Any) -> Any:
            if not isinstance(value, tensor):
                return value
            # Autocast does not apply to tensors without data.
            is_cast = torch.is_autocast_enabled("cpu") and value.dtype in (torch.half, torch.bfloat16, torch.float)
            return value.to("meta", torch.get_autocast_dtype("cpu") if is_cast else value.dtype)

        like = function(*map(shape_only, args), **{name: shape_only(value) for name, value in kwargs.items()})
        zeros = torch.zeros_like(like, device="cpu")
        # Backward kernels are launched only if the graph stays connected.
        links = [0 * each.sum().to(zeros.dtype) for each in operands if each.requires_grad and like.requires_grad]
        return sum(links, zeros)

    class Redirect(torch.overrides.TorchFunctionMode):  # type: ignore[misc,name-defined]
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
            if function in claims and not is_library(sys._getframe(1)):
                return claims[function]
            if function in (tensor.cuda, tensor.pin_memory):
                return args[0]
            if function in (tensor.to, torch._C._nn._parse_to):
                args = tuple(map(on_cpu, args))
            if "device" in kwargs:
                kwargs["device"] = on_cpu(kwargs["device"])
            kwargs.pop("pin_memory", None)
            return product(function, args, kwargs) if name in _PRODUCTS else function(*args, **kwargs)

    set_default_device = torch.set_default_device
    torch.set_default_device = lambda device: set_default_device(None if on_cpu(device) == "cpu" else device)
    return Redirect()
