"""Functions whose source is compiled: their text, their syntax tree, and a key that changes when their meaning may."""

from __future__ import annotations

import ast
import contextlib
import enum
import functools
import hashlib
import inspect
import os
import textwrap
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

from despina.core.dtypes import DType
from despina.core.errors import CompilationError
from despina.language.constants import constexpr, unwrap
from despina.language.context import current, is_compiling
from despina.language.parameters import KernelParam
from despina.language.source_text import SourceText, fetch

MISSING: Any = object()
# (name, id of the scope): (the object that was read, the scope).
UsedGlobals = dict[tuple[str, int], tuple[Any, Any]]
_CLASS_CONSTANTS = (int, float, str, tuple, list, enum.Enum, constexpr, DType)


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
        """Replace the source. The keys of functions that call this one are not refreshed."""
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
        """A hash of the source, its position, and everything outside it that it names, through all its callees.

        Computing it fills `used_global_vals`. The key is stale once `scope.get(name)` is no longer the object recorded
        there.
        """
        if self.hash is None:
            dependencies = _Dependencies()
            text = dependencies.describe(self) + os.environ.get("TRITON_F32_DEFAULT", "")
            self.used_global_vals = dependencies.used
            self.hash = hashlib.sha256(text.encode()).hexdigest()
        return self.hash


class KernelFunction(SourceFunction):
    """A function written in the language. Its source is read at once, before the file can be edited."""

    def __init__(self, fn: Callable[..., Any], **ignored: Any) -> None:
        super().__init__(fn)
        if not _is_library(fn):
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

    def __call__(self, *args: Any, _semantic: object = None, **kwargs: Any) -> Any:
        if is_compiling() or any(isinstance(item, constexpr) for item in (*args, *kwargs.values())):
            return self.fn(*map(unwrap, args), **{name: unwrap(item) for name, item in kwargs.items()})
        return self.fn(*args, **kwargs)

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


def _is_library(value: object) -> bool:
    """True of the language's own functions and modules, which change only with the compiler."""
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return isinstance(name, str) and (name == "despina" or name.startswith("despina.language"))


def _is_data(value: object) -> bool:
    return isinstance(value, constexpr) or not callable(value)


def _dotted_names(tree: ast.AST) -> Iterator[tuple[str, ...]]:
    """Each name that is read, with the attributes that follow it."""
    pending = [tree]
    while pending:
        node, path = pending.pop(), []
        while isinstance(node, ast.Attribute):
            path.append(node.attr)
            node = node.value
        if isinstance(node, ast.Name):
            yield (node.id, *reversed(path))
        else:
            pending.extend(ast.iter_child_nodes(node))


class _Dependencies:
    """Describes values in text that is the same in every process. Each function is described once."""

    def __init__(self) -> None:
        self.used: UsedGlobals = {}
        self.seen: dict[int, int] = {}

    def describe(self, value: Any) -> str:
        if isinstance(value, constexpr):
            return f"constexpr({self.describe(value.value)})"
        if isinstance(value, (tuple, list)):
            return f"{getattr(value, '_fields', '')}({', '.join(map(self.describe, value))})"
        if isinstance(value, dict):
            return self.describe(list(value.items()))
        if isinstance(value, (set, frozenset)):
            return str(sorted(map(self.describe, value)))
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, DType):
            return value.name
        if isinstance(value, (staticmethod, classmethod, MethodType)):
            return self.describe(value.__func__)
        if isinstance(value, property):
            return self.describe(value.fget)
        is_code = isinstance(value, (SourceFunction, FunctionType, type))
        if not is_code and type(value).__repr__ is not object.__repr__:
            return repr(value)
        if id(value) in self.seen:
            return f"#{self.seen[id(value)]}"
        self.seen[id(value)] = len(self.seen)
        if not is_code:
            # The default `repr` is only an address.
            return self.describe((type(value), getattr(value, "__dict__", None)))
        name = f"{value.__module__}.{value.__qualname__}"
        if _is_library(value):
            return name
        return name + (self._class(value) if isinstance(value, type) else self._function(value))

    def _class(self, owner: type) -> str:
        """Everything in an aggregate; of any other class, the constants and the jit functions that it holds."""
        whole = hasattr(owner, "__triton_aggregate__")
        members = [item for base in owner.__mro__ if not _is_library(base) for item in vars(base).items()]
        return self.describe(
            [
                (name, member)
                for name, member in members
                if (isinstance(member, (*_CLASS_CONSTANTS, SourceFunction)) and not name.startswith("__"))
                or (whole and isinstance(member, (SourceFunction, FunctionType, staticmethod, property)))
                or (isinstance(member, staticmethod) and isinstance(member.__func__, SourceFunction))
                or name in ("_field_defaults", "field_annotations")
            ]
        )

    def _function(self, value: Any) -> str:
        function = value if isinstance(value, SourceFunction) else SourceFunction(value)
        with contextlib.suppress(CompilationError):
            if isinstance(value, (KernelFunction, ConstexprFunction)) or hasattr(value, "__triton_builtin__"):
                return repr(function.source) + self._reads(function)
            return function.src
        code = inspect.unwrap(function.fn).__code__
        return f"{code.co_code.hex()}{code.co_names}{[item for item in code.co_consts if not inspect.iscode(item)]}"

    def _reads(self, function: SourceFunction) -> str:
        fn = inspect.unwrap(function.fn)
        parts = [self.describe((fn.__defaults__, fn.__kwdefaults__))]
        own = {*fn.__code__.co_varnames, *fn.__code__.co_cellvars}
        for name, *attributes in sorted(set(_dotted_names(function.parse()))):
            scope = function.scope_of(name)
            value = MISSING if name in own else scope.get(name, MISSING)
            while isinstance(value, ModuleType) and attributes and not _is_library(value):
                module, name = value, attributes.pop(0)
                scope, value = vars(module), vars(module).get(name, MISSING)
            if value is not MISSING and not isinstance(value, ModuleType):
                if (isinstance(value, SourceFunction) and not _is_library(value)) or _is_data(value):
                    self.used[name, id(scope)] = (value, scope)
                parts.append(f"{name}={self.describe(value)}")
        return "\n".join(parts)


def describe_constant(value: object) -> str:
    """Text that identifies a constexpr argument in any process, be it a number, a tuple or a jit function."""
    return _Dependencies().describe(value)
