"""`triton.knobs`: attributes that stand for environment variables and for hooks.

Setting a knob sets its variable, which is where Despina reads those that it follows. The rest are only kept.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from despina.compat.backend import Tool, get_ptxas
from despina.core import settings
from despina.runtime.hooks import HookChain, hooks

__all__ = ["HookChain"]

# Assigning this to a knob returns it to its default.
env = object()
propagate_env = True


class _Variable:
    """A knob that is an environment variable. A default that is a function is called at each read."""

    def __init__(self, key: str, default: Any = None) -> None:
        self.key, self.default = key, default

    def __get__(self, group: object, owner: type | None = None) -> Any:
        if group is None:
            return self
        if isinstance(self.default, bool):
            return settings.flag(self.key, self.default)
        return os.environ.get(self.key) or (self.default() if callable(self.default) else self.default)

    def __set__(self, group: object, value: Any) -> None:
        if value is None or value is env:
            os.environ.pop(self.key, None)
        else:
            os.environ[self.key] = str(int(value) if isinstance(value, bool) else value)
        settings.refresh()

    def __delete__(self, group: object) -> None:
        self.__set__(group, None)


class _Program(_Variable):
    """A knob that is set to a path, and reads as a `Tool`."""

    def __get__(self, group: object, owner: type | None = None) -> Any:
        return self if group is None else self.default()


def _hook(name: str) -> Any:
    return property(lambda group: getattr(hooks, name), lambda group, hook: setattr(hooks, name, hook))


def _on_path(name: str) -> Callable[[], Tool]:
    def find() -> Tool:
        path = shutil.which(os.environ.get(f"TRITON_{name.upper()}_PATH") or name)
        if path is None:
            raise RuntimeError(f"Cannot find {name}, and Despina brings none; put the CUDA toolkit's on the PATH")
        return Tool(path, "")

    return find


def _in_home(folder: str) -> Callable[[], str]:
    return lambda: cache.get_triton_dir(folder)


class base_knobs:
    @property
    def knob_descriptors(self) -> dict[str, _Variable]:
        return {name: knob for name, knob in vars(type(self)).items() if isinstance(knob, _Variable)}

    @property
    def knobs(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.knob_descriptors}

    def reset(self) -> base_knobs:
        for name in self.knob_descriptors:
            delattr(self, name)
        return self

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Undo at its end every change to this group."""
        variables = {knob: os.environ.get(knob.key) for knob in self.knob_descriptors.values()}
        attributes, callbacks = dict(vars(self)), dict(vars(hooks))
        try:
            yield
        finally:
            for knob, value in variables.items():
                knob.__set__(self, value)
            self.__dict__ = attributes
            for name in callbacks.keys() & vars(type(self)).keys():
                setattr(hooks, name, callbacks[name])


class build_knobs(base_knobs):
    cc = _Variable("CC")
    impl = None


class cache_knobs(base_knobs):
    home_dir = _Variable("TRITON_HOME", os.path.expanduser("~"))
    dir = _Variable("TRITON_CACHE_DIR", _in_home("cache"))
    dump_dir = _Variable("TRITON_DUMP_DIR", _in_home("dump"))
    override_dir = _Variable("TRITON_OVERRIDE_DIR", _in_home("override"))
    manager_class = None
    remote_manager_class = None

    def get_triton_dir(self, dirname: str) -> str:
        return os.path.join(self.home_dir, ".triton", dirname)


class compilation_knobs(base_knobs):
    always_compile = _Variable("TRITON_ALWAYS_COMPILE", False)
    front_end_debugging = _Variable("DESPINA_TRACEBACK", False)
    allow_non_constexpr_globals = _Variable("TRITON_ALLOW_NON_CONSTEXPR_GLOBALS", False)
    disable_line_info = _Variable("TRITON_DISABLE_LINE_INFO", False)
    dump_ir = _Variable("TRITON_KERNEL_DUMP", False)
    enable_asan = _Variable("TRITON_ENABLE_ASAN", False)
    instrumentation_mode = _Variable("TRITON_INSTRUMENTATION_MODE", "")
    override = _Variable("TRITON_KERNEL_OVERRIDE", False)
    store_binary_only = _Variable("TRITON_STORE_BINARY_ONLY", False)
    use_ir_loc = _Variable("USE_IR_LOC")
    listener = None


class autotuning_knobs(base_knobs):
    cache = _Variable("TRITON_CACHE_AUTOTUNING", False)
    print = _Variable("TRITON_PRINT_AUTOTUNING", False)


class runtime_knobs(base_knobs):
    interpret = _Variable("TRITON_INTERPRET", False)
    debug = _Variable("TRITON_DEBUG", False)
    override_arch = _Variable("TRITON_OVERRIDE_ARCH")
    launch_enter_hook = _hook("launch_enter_hook")
    launch_exit_hook = _hook("launch_exit_hook")
    kernel_load_start_hook = _hook("kernel_load_start_hook")
    kernel_load_end_hook = _hook("kernel_load_end_hook")
    jit_cache_hook = _hook("jit_cache_hook")
    jit_post_compile_hook = _hook("jit_post_compile_hook")
    add_stages_inspection_hook = None


class language_knobs(base_knobs):
    fp32_default = _Variable("TRITON_F32_DEFAULT")
    default_fp_fusion = _Variable("TRITON_DEFAULT_FP_FUSION", True)


class nvidia_knobs(base_knobs):
    ptxas = _Program("TRITON_PTXAS_PATH", get_ptxas)
    ptxas_blackwell = _Program("TRITON_PTXAS_BLACKWELL_PATH", get_ptxas)
    cuobjdump = _Program("TRITON_CUOBJDUMP_PATH", _on_path("cuobjdump"))
    nvdisasm = _Program("TRITON_NVDISASM_PATH", _on_path("nvdisasm"))
    disable_ptxas_opt = _Variable("DISABLE_PTXAS_OPT", False)
    dump_ptxas_log = _Variable("TRITON_DUMP_PTXAS_LOG", False)
    libcuda_path = _Variable("TRITON_LIBCUDA_PATH")
    libdevice_path = _Variable("TRITON_LIBDEVICE_PATH")
    ptxas_options = _Variable("PTXAS_OPTIONS")


class amd_knobs(base_knobs):
    use_buffer_ops = _Variable("AMDGCN_USE_BUFFER_OPS", True)
    use_async_copy = _Variable("TRITON_HIP_USE_ASYNC_COPY", False)


build = build_knobs()
cache = cache_knobs()
compilation = compilation_knobs()
autotuning = autotuning_knobs()
runtime = runtime_knobs()
language = language_knobs()
nvidia = nvidia_knobs()
amd = amd_knobs()

refresh_knobs = settings.refresh
