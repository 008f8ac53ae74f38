"""What the first launch on a GPU needs and no kernel decides, done on a thread once a kernel has been defined.

Importing cuda-bindings takes many times as long as launching a kernel from the disk cache. A program spends longer
still between defining a kernel and launching it, in making its CUDA context. None of this initialises CUDA.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
import threading

from despina.runtime import cache
from despina.runtime.gpu import cuda

# Linux has the first once its driver is loaded, and WSL the second.
_DEVICE_FILES = ("/dev/nvidiactl", "/dev/dxg")


def may_use_gpu() -> bool:
    """A guess that loads no library. A wrong one costs only time."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    if sys.platform == "win32":
        return os.path.exists(os.path.join(os.environ.get("SYSTEMROOT", ""), "System32", "nvcuda.dll"))
    return any(map(os.path.exists, _DEVICE_FILES))


@functools.cache
def begin() -> threading.Thread | None:
    if not may_use_gpu():
        return None
    thread = threading.Thread(target=_prepare, name="despina-preload", daemon=False)
    try:
        thread.start()
    except RuntimeError:
        # The process is ending, or may have no more threads.
        return None
    if hasattr(os, "register_at_fork"):
        # A child would inherit the locks of a half-finished import, and no thread to release them.
        os.register_at_fork(before=functools.partial(_finish, thread))
    return thread


def _finish(thread: threading.Thread) -> None:
    if thread is not threading.current_thread():
        thread.join()


def _prepare() -> None:
    # Whatever fails here fails again in the launch, which reports it.
    with contextlib.suppress(Exception):
        # The first call of the driver also looks up all its entry points.
        cuda.driver_version()
        cache.compiler_fingerprint()
        # The disk cache is keyed on the IR, so even a launch from there runs the front end.
        importlib.import_module("despina.frontend.lowering")
        importlib.import_module("despina.ir.digest")
