"""Settings, from environment variables or from `configure`.

They are read whenever a kernel is compiled or run on the CPU, and never by a repeated launch on a GPU.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

from despina.core.errors import TargetError
from despina.core.targets import TARGETS, Target, target_named

_TRUE = ("1", "true", "on", "yes", "y")
_CPU_MODES = ("auto", "native", "interpreter")


class Settings(NamedTuple):
    """`ptxas` is a path, "none" for the driver's JIT, or empty to search. `cpu` is one of `_CPU_MODES`."""

    target: Target | None
    disable: tuple[str, ...]
    strict: bool
    cache_dir: str
    dump_dir: str
    ptxas: str
    traceback: bool
    verify: bool
    interpret: bool
    cpu: str
    debug: bool
    always_compile: bool
    fp_fusion: bool
    fp32_default: str
    print_autotuning: bool
    cache_autotuning: bool


class _Layer(NamedTuple):
    """One call of `configure`."""

    owner: configure
    thread: int
    changes: dict[str, Any]


_lock = threading.Lock()
_layers: list[_Layer] = []
_overrides: dict[str, Any] = {}
# Launchers key their tables on this, so a change retires them all without a look at the environment.
generation = 0
# When this changes, kernels go through the front end again, and are compiled again if their IR differs.
epoch = 0


def flag(variable: str, default: bool = False) -> bool:
    text = os.environ.get(variable)
    return text.strip().lower() in _TRUE if text else default


def current() -> Settings:
    read = os.environ.get
    return Settings(
        target=_target(read("DESPINA_TARGET")),
        disable=_capabilities(read("DESPINA_DISABLE", "")),
        strict=flag("DESPINA_STRICT"),
        cache_dir=read("DESPINA_CACHE_DIR") or _default_cache_dir(),
        dump_dir=read("DESPINA_DUMP_DIR") or _default_dump_dir(),
        ptxas=read("DESPINA_PTXAS", ""),
        traceback=flag("DESPINA_TRACEBACK", flag("TRITON_FRONT_END_DEBUGGING")),
        verify=flag("DESPINA_VERIFY"),
        interpret=flag("TRITON_INTERPRET"),
        cpu=_cpu_mode(read("DESPINA_CPU") or "auto"),
        debug=flag("TRITON_DEBUG"),
        always_compile=flag("TRITON_ALWAYS_COMPILE"),
        fp_fusion=flag("TRITON_DEFAULT_FP_FUSION", True),
        fp32_default=read("TRITON_F32_DEFAULT", ""),
        print_autotuning=flag("TRITON_PRINT_AUTOTUNING"),
        cache_autotuning=flag("TRITON_CACHE_AUTOTUNING"),
    )._replace(**_overrides)


def cpu_mode() -> str:
    """`cpu`, unless `interpret` overrules it. A launch asks this, as it is far quicker than `current`."""
    if _overrides.get("interpret", flag("TRITON_INTERPRET")):
        return "interpreter"
    return _overrides.get("cpu") or _cpu_mode(os.environ.get("DESPINA_CPU") or "auto")


def refresh() -> None:
    """Have every kernel read the settings again at its next launch."""
    global generation
    generation += 1


class configure:
    """Override settings for every thread of this process: for good, or in a `with` statement until its end.

        with despina.configure(target="sm_90", disable=["tma"]):
            kernel[grid](...)

    Other threads must see them, because PyTorch runs backward passes on threads of its own. With no arguments, this has
    every kernel look again at the environment, and at whatever else its compilation read.
    """

    def __init__(self, **changes: Any) -> None:
        global epoch
        if unknown := changes.keys() - set(Settings._fields):
            raise TypeError(f"unknown setting {', '.join(sorted(unknown))}; choose from {', '.join(Settings._fields)}")
        conversions: dict[str, Any] = {
            "target": _target,
            "disable": _capabilities,
            "fp32_default": str,
            "cpu": _cpu_mode,
        }
        conversions |= dict.fromkeys(("cache_dir", "dump_dir", "ptxas"), os.fspath)
        converted = {name: conversions.get(name, bool)(value) for name, value in changes.items()}
        if not changes:
            epoch += 1
        with _lock:
            _layers.append(_Layer(self, threading.get_ident(), converted))
            _apply_layers()

    def __enter__(self) -> Settings:
        return current()

    def __exit__(self, *exception: object) -> None:
        """Undoes what this thread has set since. Another thread's `with` may have begun later and still be open."""
        with _lock:
            start = next((at for at, layer in enumerate(_layers) if layer.owner is self), None)
            if start is not None:
                thread = _layers[start].thread
                _layers[start:] = [layer for layer in _layers[start:] if layer.thread != thread]
                _apply_layers()


def _apply_layers() -> None:
    global _overrides
    _overrides = {name: value for layer in _layers for name, value in layer.changes.items()}
    refresh()


def _target(name: str | Target | None) -> Target | None:
    if isinstance(name, Target):
        return name
    return target_named(name) if name else None


def _cpu_mode(name: str) -> str:
    if name not in _CPU_MODES:
        raise TargetError(f"{name!r} is no way to run kernels on the CPU; choose from {', '.join(_CPU_MODES)}")
    return name


def _capabilities(names: str | Iterable[str]) -> tuple[str, ...]:
    listed = names.split(",") if isinstance(names, str) else names
    capabilities = tuple(sorted({name.strip() for name in listed if name.strip()}))
    try:
        TARGETS["sm_80"].without(capabilities)
    except TargetError as error:
        raise TargetError(f"cannot disable an {error}") from None
    return capabilities


def _default_cache_dir() -> str:
    for variable in ("TRITON_CACHE_DIR", "TRITON_HOME", "XDG_CACHE_HOME", "LOCALAPPDATA"):
        if parent := os.environ.get(variable):
            return os.path.join(parent, "despina")
    return os.path.join(os.path.expanduser("~"), ".cache", "despina")


def _default_dump_dir() -> str:
    if not flag("TRITON_KERNEL_DUMP"):
        return ""
    home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")
    return os.environ.get("TRITON_DUMP_DIR") or os.path.join(home, ".triton", "dump")
