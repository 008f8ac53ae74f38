"""Callbacks around launches and compilations, for profilers and monitors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from despina.core import settings


class HookChain:
    """Several hooks, called as one. It is false while it is empty."""

    def __init__(self, reversed: bool = False) -> None:
        self.calls: list[Callable[..., Any]] = []
        self.reversed = reversed

    def add(self, hook: Callable[..., Any]) -> None:
        if hook not in self.calls:
            self.calls.append(hook)
            settings.refresh()

    def remove(self, hook: Callable[..., Any]) -> None:
        if hook in self.calls:
            self.calls.remove(hook)

    def __bool__(self) -> bool:
        return bool(self.calls)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        for hook in self.calls[:: -1 if self.reversed else 1]:
            hook(*args, **kwargs)


class LazyDict:
    """What a launch hook receives. The kernel's own `launch_metadata` is computed only if the hook asks for it."""

    def __init__(self, data: dict[str, Any]) -> None:
        self.data = data
        self.extras: list[tuple[Callable[..., dict[str, Any]], tuple[Any, ...]]] = []

    def add(self, function: Callable[..., dict[str, Any]], arguments: tuple[Any, ...]) -> None:
        self.extras.append((function, arguments))

    def get(self) -> dict[str, Any]:
        while self.extras:
            function, arguments = self.extras.pop(0)
            self.data = {**self.data, **function(*arguments)}
        return self.data


class Hooks:
    """Each is a callable or None. While a launch hook is set, launches do not take their fast path."""

    def __init__(self) -> None:
        self.launch_enter_hook: Any = HookChain()
        self.launch_exit_hook: Any = HookChain(reversed=True)
        self.kernel_load_start_hook: Any = HookChain()
        self.kernel_load_end_hook: Any = HookChain(reversed=True)
        # A true result cancels the compilation and its launch.
        self.jit_cache_hook: Any = None
        self.jit_post_compile_hook: Any = None
        # The rest are not Triton's. This receives a variant that does not compile, and the error. A true result
        # passes over the launch, where the error would be raised.
        self.refusal_hook: Any = None
        # It receives an autotuner and the arguments of a launch, and takes the place of the autotuner's `run`.
        self.autotune_hook: Any = None
        # It receives the function that `do_bench` or `do_bench_cudagraph` is to time, and gives its milliseconds.
        self.timing_hook: Any = None

    def __setattr__(self, name: str, hook: Any) -> None:
        super().__setattr__(name, hook)
        settings.refresh()

    @property
    def watch_launches(self) -> bool:
        return bool(self.launch_enter_hook or self.launch_exit_hook)


hooks = Hooks()
