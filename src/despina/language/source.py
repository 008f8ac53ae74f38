"""Functions whose source is compiled: their text, their syntax tree, and a key that changes when their meaning may."""

from __future__ import annotations

import ast
import functools
import hashlib
import inspect
import textwrap
from collections.abc import Callable
from types import MethodType
from typing import TYPE_CHECKING, Any

from despina.language.call_log import CallLog
from despina.language.constants import constexpr, unwrap
from despina.language.context import current, is_compiling
from despina.language.parameters import KernelParam
from despina.language.source_text import SourceText, fetch

if TYPE_CHECKING:
    from despina.language.dependencies import Dependencies

MISSING: Any = object()
# (name, id of the scope): (the object that was read, the scope).
UsedGlobals = dict[tuple[str, int], tuple[Any, Any]]


class _Closure:
    """The cells of a function, read as a scope."""

    def __init__(self, fn: Any) -> None:
        self.cells = dict(zip(fn.__code__.co_freevars, fn.__closure__ or ()))

    def get(self, name: str, default: Any = None) -> Any:
        try:
            return self.cells[name].cell_contents
        except (KeyError, ValueError):
            return default

    def __getitem__(self, name: str) -> Any:
        return self.cells[name].cell_contents


class SourceFunction:
    """What jit functions and constexpr functions share."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn
        self.__name__, self.__qualname__ = fn.__name__, fn.__qualname__
        self.__doc__, self.__module__ = fn.__doc__, fn.__module__
        self.__globals__: dict[str, Any] = inspect.unwrap(fn).__globals__
        self.dependencies: Dependencies | None = None
        self.used_global_vals: UsedGlobals = {}
        # Setting this to None has the key computed again.
        self.hash: str | None = None
        self._tree: ast.Module | None = None
        self._source: SourceText | None = None
        self._assigned_line: int | None = None

    @property
    def source(self) -> SourceText:
        self._source = self._source or fetch(self.fn)
        if self._assigned_line is None:
            return self._source
        # A generator of kernels points one at its template by this line, and by the file in its code object.
        return self._source._replace(file=self.fn.__code__.co_filename, line=self._assigned_line)

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.fn)

    @property
    def src(self) -> str:
        return self.source.text

    @functools.cached_property
    def raw_src(self) -> list[str]:
        """The lines of the source. Assigning others changes nothing that is compiled."""
        return self.src.splitlines(keepends=True)

    @property
    def starting_line_number(self) -> int:
        return self.source.line

    @starting_line_number.setter
    def starting_line_number(self, line: int) -> None:
        self._assigned_line, self.hash = line, None

    def _unsafe_update_src(self, text: str) -> None:
        """Replace the source. Kernels that call this function are compiled again too."""
        self._source = self.source._replace(text=text)
        self.hash = self._tree = None

    def parse(self) -> ast.Module:
        """A module that holds the one definition. It is shared, so copy it before changing it."""
        if self._tree is None:
            self._tree = ast.parse(textwrap.dedent(self.src) if self.src[:1].isspace() else self.src)
        return self._tree

    def scope_of(self, name: str) -> Any:
        """The closure or the globals, whichever a free `name` is read from."""
        fn = inspect.unwrap(self.fn)
        return _Closure(fn) if name in fn.__code__.co_freevars else self.__globals__

    def get_capture_scope(self) -> dict[str, Any]:
        return {**self.__globals__, **inspect.getclosurevars(self.fn).nonlocals}

    @property
    def cache_key(self) -> str:
        """A hash of the source, its position, and everything outside it that it may read, as all that is now."""
        # Inductor takes the function away before it pickles a kernel, and still asks for its key.
        if self.hash is None or (self.fn is not None and not self._is_current()):
            self.hash = hashlib.sha256(self._read_dependencies().text.encode()).hexdigest()
        return self.hash

    def _is_current(self) -> bool:
        return self.dependencies is not None and self.dependencies.unchanged()

    def _read_dependencies(self) -> Dependencies:
        from despina.language.dependencies import Dependencies

        dependencies = Dependencies(self)
        self.dependencies, self.used_global_vals = dependencies, dependencies.used
        return dependencies

    def __getstate__(self) -> dict[str, Any]:
        """What `dependencies` watches belongs to this process."""
        return vars(self) | {"dependencies": None, "_tree": None}


class KernelFunction(SourceFunction):
    """A function written in the language. Its source is read at once, before the file can be edited."""

    def __init__(self, fn: Callable[..., Any], **ignored: Any) -> None:
        super().__init__(fn)
        if not str(fn.__module__).startswith("despina.language"):
            self._source = fetch(fn)

    @functools.cached_property
    def params(self) -> list[KernelParam]:
        return [KernelParam(num, param) for num, param in enumerate(self.signature.parameters.values())]

    @functools.cached_property
    def arg_names(self) -> list[str]:
        return list(self.signature.parameters)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return current(self.__name__).call(self, unwrap(args), {name: unwrap(item) for name, item in kwargs.items()})

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.__module__}:{self.__qualname__})"


class ConstexprFunction(SourceFunction):
    """Ordinary Python that kernels may call while they are compiled. Host code may call it too."""

    # `Dependencies` gives it one if it may read what that cannot watch.
    log: CallLog | None = None

    def __call__(self, *args: Any, _semantic: object = None, **kwargs: Any) -> Any:
        if is_compiling() or any(isinstance(item, constexpr) for item in (*args, *kwargs.values())):
            args, kwargs = tuple(map(unwrap, args)), {name: unwrap(item) for name, item in kwargs.items()}
        return self.call_for_kernel(args, kwargs) if is_compiling() else self.fn(*args, **kwargs)

    def call_for_kernel(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = self.fn(*args, **kwargs)
        if self.log is not None:
            self.log.record(args, kwargs, result)
        return result

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"log": None}

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"ConstexprFunction({self.__module__}:{self.__qualname__})"


def jit(fn: Callable[..., Any]) -> KernelFunction:
    """Marks a library function that is written in the language. It is parsed when a kernel first calls it."""
    return KernelFunction(fn)


def constexpr_function(fn: Callable[..., Any]) -> ConstexprFunction:
    """Marks a Python function that kernels may call with constants. Its result is a constant."""
    return ConstexprFunction(fn)
