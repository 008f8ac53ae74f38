"""`tl.extra`: the math library and NVIDIA's own functions. Each is imported when it is first named."""

import importlib
from types import ModuleType

__all__ = ["cuda", "libdevice"]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(f"`tl.extra` has no {name!r}; it has {' and '.join(__all__)}")
    return importlib.import_module(f"{__name__}.{name}")
