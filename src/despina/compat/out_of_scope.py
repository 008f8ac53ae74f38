"""Modules for Gluon and other vendors. Programs import them unconditionally, so they fail only when used."""

from __future__ import annotations

import inspect
from types import ModuleType
from typing import Any, NoReturn

from despina import language
from despina.compat.names import OUT_OF_SCOPE
from despina.core.dtypes import DType
from despina.core.errors import CompilationError

_DECORATORS = ("jit", "constexpr_function", "aggregate", "_aggregate", "builtin", "must_use_result")


class Unsupported:
    """Stands for any name. It may annotate, decorate and be built into constants, but no kernel may use it."""

    def __init__(self, name: str, feature: str, fn: Any = None) -> None:
        self._name, self._feature = name, feature
        if inspect.isfunction(fn):
            # `autotune` and `heuristics` read these from what they wrap.
            self.fn, self.arg_names, self.__name__ = fn, list(inspect.signature(fn).parameters), fn.__name__

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise CompilationError(
            f"`{self._name}` needs {self._feature}, which Despina does not implement",
            "select the program's kernel in the ordinary language for NVIDIA GPUs, or run it with Triton itself",
        )

    __getitem__ = run = warmup = _refuse

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if language.context.is_compiling():
            self._refuse()
        decorated = args[0] if args and self._name.rpartition(".")[2] in _DECORATORS else None
        if inspect.isclass(decorated):
            return decorated
        return Unsupported(getattr(decorated, "__name__", self._name), self._feature, decorated)

    def __getattr__(self, attribute: str) -> Unsupported:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        return Unsupported(f"{self._name}.{attribute}", self._feature)

    def __or__(self, other: object) -> Unsupported:
        return self

    __ror__ = __or__

    def __instancecheck__(self, instance: object) -> bool:
        return False

    def __mro_entries__(self, bases: object) -> tuple[type, ...]:
        return ()

    def __repr__(self) -> str:
        return f"<{self._name}, which needs {self._feature}>"


def populate_refusing(module: ModuleType) -> None:
    feature = next(feature for root, feature in OUT_OF_SCOPE.items() if module.__name__.startswith(root))
    stand_in = Unsupported(module.__name__, feature)

    def attribute(name: str) -> Any:
        shared = getattr(language, name, None)
        return shared if isinstance(shared, DType) or name == "constexpr" else stand_in.__getattr__(name)

    vars(module)["__getattr__"] = attribute
