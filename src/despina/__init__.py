"""Despina: a compiler for the Triton language in pure Python.

Importing it loads no framework, driver or back end, and changes nothing for a real Triton.
"""

import importlib
from types import ModuleType

from despina import language, testing
from despina.compat import install
from despina.core.errors import CompilationError, DespinaError, DespinaWarning, OutOfResources
from despina.core.settings import configure
from despina.language.source import constexpr_function
from despina.runtime.ahead import AsyncCompileMode, compile
from despina.runtime.arguments.arrays import MockTensor, TensorWrapper, reinterpret
from despina.runtime.arguments.descriptor import TensorDescriptor
from despina.runtime.arguments.signature import ASTSource
from despina.runtime.autotune.autotuner import Autotuner, Heuristics, autotune, heuristics
from despina.runtime.autotune.config import Config
from despina.runtime.compiled import CompiledKernel
from despina.runtime.gpu.device_memory import DeviceArray, synchronize
from despina.runtime.helpers import cdiv, next_power_of_2, set_allocator
from despina.runtime.jit import JITFunction, KernelInterface, jit

__version__ = "0.1.0"

__all__ = [
    "ASTSource",
    "AsyncCompileMode",
    "Autotuner",
    "CompilationError",
    "CompiledKernel",
    "Config",
    "DespinaError",
    "DespinaWarning",
    "DeviceArray",
    "Heuristics",
    "JITFunction",
    "KernelInterface",
    "MockTensor",
    "OutOfResources",
    "TensorDescriptor",
    "TensorWrapper",
    "autotune",
    "cdiv",
    "compile",
    "configure",
    "constexpr_function",
    "heuristics",
    "install",
    "jit",
    "language",
    "next_power_of_2",
    "reinterpret",
    "set_allocator",
    "synchronize",
    "testing",
]


def __getattr__(name: str) -> ModuleType:
    """The packages that need PyTorch are imported when they are first named."""
    if name not in ("ops", "nn", "models"):
        raise AttributeError(f"module 'despina' has no attribute {name!r}")
    return importlib.import_module(f"despina.{name}")
