"""Everything that the front end may read for a function, and a quick test that none of it has changed.

One walk goes from the function through its callees, globals, closures, attributes and containers, and through the
Python functions that it may call while it is compiled. It gives a text that describes all of this, and a condition
that holds for as long as every reference on the way still leads to the same object:

    @jit                                    scope["Config"] is Config
    def kernel(out):                        and Config.Model is Model
        tl.store(out, Config.Model.scale)   and Model.scale is scale

The walk ends at Python's, PyTorch's and NumPy's functions, so it cannot see what those read, such as a file. Where it
meets one, or more than it is willing to watch, the condition calls the kernel's constexpr functions again.

No key of the disk cache rests on it: that is keyed on the IR.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import enum
import functools
import hashlib
import importlib.util
import math
import operator
import os
import struct
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

from despina.core.dtypes import DType
from despina.core.errors import CompilationError
from despina.language.call_log import CallLog
from despina.language.constants import constexpr
from despina.language.free_names import KernelNames, Path, names_in, nested_code
from despina.language.source import MISSING, ConstexprFunction, KernelFunction, SourceFunction, UsedGlobals

_ATOMS = (type(None), bool, int, float, complex, str, bytes, range)
# pytest rewrites each `assert` into calls of its own functions, from which every test of the session can be reached.
_LIBRARIES = frozenset({*sys.stdlib_module_names, "torch", "numpy", "ml_dtypes", "_pytest"})
_LANGUAGE = ("despina.language", "despina.core", "despina.runtime")
# What these give follows from their arguments.
_PURE_LIBRARIES = frozenset(
    {"abc", "builtins", "collections", "copy", "dataclasses", "enum", "functools", "itertools", "logging", "math"}
    | {"inspect", "_operator", "operator", "re", "_struct", "struct", "types", "typing", "warnings", "triton"}
)
# A function that spells one of these may read anything, even through an argument.
_READING_WORDS = frozenset({"open", "read", "read_text", "read_bytes", "eval", "exec", "__import__"})
# A constexpr function that names a whole model must not have every launch compare its weights.
_MAX_OBJECTS = 10_000
_MAX_DEPTH = 100
_MAX_ELEMENTS = 1 << 16
_MAX_SUMMARIES = 1024


class Dependencies:
    """`condition` is a Python expression over `objects`. `used` has the globals that jit functions name."""

    def __init__(self, root: object, watching: bool = True) -> None:
        self.objects: dict[str, Any] = {}
        self.used: UsedGlobals = {}
        self._tests: dict[str, None] = {}
        self._is_argument, self._watching = not watching, watching
        self._seen: dict[int, tuple[int, object]] = {}
        self._words: set[str] = set()
        self._reads_environment = False
        self._constexpr_functions: list[ConstexprFunction] = []
        self._in_constexpr_function = self._is_incomplete = False
        self._depth = 0
        self.text = self._describe(root) + self._environment() + self._logged_calls()

    @property
    def condition(self) -> str:
        return " and ".join(self._tests) or "True"

    @functools.cached_property
    def _evaluate(self) -> Callable[[], object]:
        return eval(f"lambda: {self.condition}", dict(self.objects))  # type: ignore[no-any-return]

    def unchanged(self) -> bool:
        try:
            return bool(self._evaluate())
        except Exception:
            # A name is gone, or a property now fails.
            return False

    def _watch(self, template: str, *objects: object) -> None:
        if self._watching:
            names = [f"_{id(item):x}" for item in objects]
            self.objects.update(zip(names, objects))
            self._tests[template.format(*names)] = None

    def _describe(self, value: Any) -> str:
        if type(value) is float and math.isnan(value):
            return f"nan({struct.pack('<d', value).hex()})"
        if type(value) in _ATOMS:
            return repr(value)
        if isinstance(value, DType):
            return value.name
        if isinstance(value, constexpr):
            self._watch("{}.value is {}", value, value.value)
            return f"constexpr({self._describe(value.value)})"
        if isinstance(value, tuple):
            kind = self._describe(type(value)) if type(value) is not tuple else ""
            return f"{kind}({self._describe_all(value)})"
        if id(value) in self._seen:
            return f"#{self._seen[id(value)][0]}"
        is_too_much = len(self._seen) >= _MAX_OBJECTS or (_is_array(value) and math.prod(value.shape) > _MAX_ELEMENTS)
        if (is_too_much and self._in_constexpr_function) or self._depth >= _MAX_DEPTH:
            self._is_incomplete = True
            return object.__repr__(value)
        # The entry keeps the object alive, so that no other gets its id.
        self._seen[id(value)] = len(self._seen), value
        self._depth += 1
        text = self._describe_once(value)
        self._depth -= 1
        return text

    def _describe_all(self, values: Iterable[Any]) -> str:
        return ", ".join(map(self._describe, values))

    def _describe_once(self, value: Any) -> str:
        if value is os.environ or value is os.getenv:
            self._reads_environment = True
            return "the environment"
        self._is_incomplete |= _may_read_outside(value)
        if isinstance(value, SourceFunction):
            return self._source_function(value)
        if self._is_argument and isinstance(value, (FunctionType, type)):
            return _summary(value)
        if isinstance(value, FunctionType):
            return self._python_function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, ModuleType):
            return value.__name__ + ("" if _is_library(value.__name__) else self._members(vars(value)))
        if isinstance(value, enum.Enum):
            return f"{self._describe(type(value))}.{value.name}={self._describe(value.value)}"
        if parts := _parts_of_wrapper(value):
            return f"{type(value).__name__}({self._describe_all(parts)})"
        return self._contents(value) + self._instance(value)

    def _contents(self, value: Any) -> str:
        if isinstance(value, (dict, MappingProxyType)):
            keys, items = tuple(value), tuple(value.values())
            self._watch("{0}({1}, {2}) and {0}({1}.values(), {3})", _same_items, value, keys, items)
            return f"{{{self._describe_all(keys)}: {self._describe_all(items)}}}"
        if isinstance(value, (list, deque, set, frozenset)):
            items = tuple(value)
            self._watch("{}({}, {})", _same_items, value, items)
            texts = list(map(self._describe, items))
            return str(texts if isinstance(value, (list, deque)) else sorted(texts))
        if _is_array(value):
            elements = repr(value.tolist())
            self._watch("repr({}.tolist()) == {}", value, elements)
            return elements
        return ""

    def _instance(self, value: Any) -> str:
        kind = type(value)
        if kind in (dict, list, set, frozenset):
            return ""
        holds_data = isinstance(value, (SimpleNamespace, Mapping, Sequence)) or kind.__module__ == "argparse"
        if _is_library_class(kind) and not holds_data and not kind.__module__.startswith("despina"):
            # Printing a tensor would wait for its GPU.
            return object.__repr__(value) if hasattr(value, "is_cuda") else repr(value)
        slots = [
            name
            for base in kind.__mro__
            for name, member in vars(base).items()
            if isinstance(member, MemberDescriptorType) and not name.startswith("__")
        ]
        parts = [self._describe(kind), *(self._attribute_path(value, (name,)) for name in slots)]
        parts.append(self._contents(getattr(value, "__dict__", None)))
        if isinstance(value, _ATOMS):
            parts.append(repr(value))
        return f"<{' '.join(parts)}>"

    def _class(self, owner: type) -> str:
        name = f"{owner.__module__}.{owner.__qualname__}"
        if _is_library_class(owner) or (_is_own(owner.__module__) and "<locals>" not in name):
            return name
        return name + self._members(vars(owner)) + self._describe_all(owner.__bases__)

    def _members(self, namespace: Mapping[str, Any]) -> str:
        """All that a class or a module holds, but Python's own records of it."""
        self._watch("{}({}.values(), {})", _same_items, namespace, tuple(namespace.values()))
        members = [item for item in list(namespace.items()) if not _is_bookkeeping(*item)]
        return f"[{self._describe_all(members)}]"

    def _source_function(self, function: SourceFunction) -> str:
        name = f"{function.__module__}.{function.__qualname__}"
        if _is_language(function.__module__):
            return name
        if self._is_argument:
            return function.cache_key
        # Despina's own kernels are never changed, so their launches test nothing.
        watching, self._watching = self._watching, self._watching and not _is_own(function.__module__)
        text = self._kernel(function) if isinstance(function, KernelFunction) else self._constexpr_function(function)
        self._watching = watching
        return name + text

    def _constexpr_function(self, function: SourceFunction) -> str:
        """Python runs its code and not its text, but Triton's callers expect a new key for a new text."""
        if self._watching and isinstance(function, ConstexprFunction):
            self._constexpr_functions.append(function)
        inside, self._in_constexpr_function = self._in_constexpr_function, True
        text = self._describe(function.fn)
        self._in_constexpr_function = inside
        with contextlib.suppress(CompilationError):
            text += function.src
        return text

    def _kernel(self, function: KernelFunction) -> str:
        definition = function.parse().body[0]
        assert isinstance(definition, ast.FunctionDef)
        if self._depth > 1:
            self._watch("{}._source is {}", function, function._source)
        names = KernelNames(definition)
        self._words |= names.strings
        defaults = [parameter.default for parameter in function.signature.parameters.values()]
        parts = [repr(function.source), self._describe_all(defaults)]
        for path in sorted(names.free | names.shadowed):
            name, scope = path[0], function.scope_of(path[0])
            value = scope.get(name, MISSING)
            if path in names.free:
                if self._watching and value is not MISSING and _is_recorded(value):
                    self.used[name, id(scope)] = value, scope
            elif not isinstance(value, (constexpr, DType, KernelFunction)):
                # A script's own variables often have the names of its kernels', and no kernel can read those.
                continue
            cell = getattr(scope, "cells", {}).get(name)
            parts.append(self._global(scope, path) if cell is None else self._cell(cell, path))
        return "\n".join(parts)

    def _python_function(self, function: FunctionType) -> str:
        name, scope, code = f"{function.__module__}.{function.__qualname__}", function.__globals__, function.__code__
        if _is_library(scope.get("__name__")):
            wrapped = getattr(function, "__wrapped__", None)
            return name if wrapped is None else self._describe(wrapped)
        self._watch("{0}.__code__ is {1} and {0}.__defaults__ is {2}", function, code, function.__defaults__)
        names = names_in(code)
        self._words |= names.words
        self._is_incomplete |= not _READING_WORDS.isdisjoint(names.words)
        cells = dict(zip(code.co_freevars, function.__closure__ or ()))
        parts = [name, self._describe((function.__defaults__, function.__kwdefaults__))]
        for inner in nested_code(code):
            constants = [item for item in inner.co_consts if not isinstance(item, CodeType)]
            parts.append(f"{inner.co_code.hex()}{inner.co_names}{self._describe_all(constants)}")
        parts += [self._cell(cells[path[0]], path) for path in names.cells]
        parts += [self._global(scope, path) for path in names.globals]
        if "globals" in names.words:
            parts.append(self._members(scope))
        for module in names.imports:
            parts += self._imported(module, scope.get("__package__"), names.words)
        return "\n".join(parts)

    def _imported(self, name: str, package: str | None, words: Collection[str]) -> list[str]:
        """A function that imports a module may read any attribute of it that it spells."""
        with contextlib.suppress(ImportError):
            name = importlib.util.resolve_name(name, package)
        module = sys.modules.get(name)
        self._is_incomplete |= module is None
        self._watch("{}({}) is {}", sys.modules.get, name, module)
        spelled = sorted(word for word in words if word in getattr(module, "__dict__", ()))
        return [self._attribute_path(module, (word,)) for word in spelled]

    def _global(self, scope: dict[str, Any], path: Path) -> str:
        name, value = path[0], scope.get(path[0], MISSING)
        if value is MISSING:
            if not hasattr(builtins, name):
                self._watch(f"{name!r} not in {{}}", scope)
            return ""
        # Every kernel names `tl`, and nobody binds that name again.
        if not (isinstance(value, ModuleType) and value.__name__ in ("despina.language", "despina", "triton")):
            self._watch(f"{{}}[{name!r}] is {{}}", scope, value)
        return f"{name}={self._attribute_path(value, path[1:])}"

    def _cell(self, cell: Any, path: Path) -> str:
        return f"{path[0]}={self._attribute_path(cell, ('cell_contents', *path[1:]))}"

    def _attribute_path(self, owner: Any, attributes: Path) -> str:
        """What `owner.a.b` gives. Where a step leads to no lasting object, as to a method, its whole owner counts."""
        for name in attributes:
            if isinstance(owner, constexpr):
                self._watch("{}.value is {}", owner, owner.value)
                owner = owner.value
                if name == "value" and not hasattr(owner, name):
                    continue
            if isinstance(owner, ModuleType) and (_is_language(owner.__name__) or owner.__name__ == "triton"):
                return owner.__name__
            if isinstance(owner, (*_ATOMS, tuple, DType)):
                break
            value, again = _attribute(owner, name), _attribute(owner, name)
            if value is MISSING:
                self._watch(f"{{}}({{}}, {name!r}) is {{}}", _attribute, owner, MISSING)
                return "missing"
            if value is again:
                self._watch(f"{{}}.{name} is {{}}", owner, value)
            elif isinstance(value, (*_ATOMS, tuple)):
                self._watch(f"repr({{}}.{name}) == {{}}", owner, repr(value))
                return repr(value)
            elif isinstance(owner, ModuleType):
                # A module's `__getattr__` made it, and may make another.
                text = describe_constant(value)
                self._watch(f"{{}}({{}}.{name}) == {{}}", describe_constant, owner, text)
                return text
            else:
                break
            owner = value
        return self._describe(owner)

    def _environment(self) -> str:
        """Of the environment, the variables that some function spells. Comparing all would slow every launch."""
        if not self._reads_environment:
            return ""
        variables = {word: os.environ.get(word) for word in sorted(self._words) if _may_name_variable(word)}
        for variable, value in variables.items():
            self._watch("{}({}) == {}", os.environ.get, variable, value)
        return repr(variables)

    def _logged_calls(self) -> str:
        counts = []
        for function in self._constexpr_functions if self._is_incomplete else ():
            function.log = function.log or CallLog(function.fn, describe_constant)
            counts.append(function.log.changes())
            self._watch(f"{{}}() == {counts[-1]}", function.log.changes)
        return repr(counts) if any(counts) else ""


def describe_constant(value: object) -> str:
    """Text that identifies a constexpr argument, be it a number, a tuple, an object or a jit function."""
    return Dependencies(value, watching=False).text


_summaries: dict[int, tuple[object, Dependencies, str]] = {}


def _summary(code: FunctionType | type) -> str:
    """Arguments are described at every launch, so their classes and functions are walked only when they change."""
    entry = _summaries.get(id(code))
    if entry is None or not entry[1].unchanged():
        if len(_summaries) >= _MAX_SUMMARIES:
            _summaries.clear()
        dependencies = Dependencies(code)
        # The entry keeps `code` alive, so its id names no other.
        entry = _summaries[id(code)] = code, dependencies, hashlib.sha256(dependencies.text.encode()).hexdigest()
    return entry[2]


def _same_items(now: Collection[Any], before: tuple[Any, ...]) -> bool:
    """Equality would not tell 1 from 1.0 or True."""
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _attribute(owner: Any, name: str) -> Any:
    """An attribute in a branch that is never compiled may fail in any way."""
    try:
        return getattr(owner, name)
    except Exception:
        return MISSING


def _parts_of_wrapper(value: Any) -> tuple[Any, ...]:
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, (staticmethod, classmethod)):
        return (value.__func__,)
    if isinstance(value, property):
        return (value.fget,)
    if isinstance(value, functools.cached_property):
        return (value.func,)
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, BuiltinMethodType) and not isinstance(value.__self__, (ModuleType, type(None))):
        return value.__name__, value.__self__
    return (value.__wrapped__,) if hasattr(type(value), "cache_info") else ()


def _is_bookkeeping(name: str, member: object) -> bool:
    return name.startswith(("__", "_abc_")) and not isinstance(member, (FunctionType, SourceFunction, staticmethod))


def _is_array(value: Any) -> bool:
    """Of NumPy, or of PyTorch on the CPU."""
    kind = type(value)
    is_dense = hasattr(kind, "tolist") and hasattr(kind, "shape")
    return is_dense and _is_library_class(kind) and getattr(value, "is_cpu", True)


def _may_read_outside(value: Any) -> bool:
    """Whether it is a library's, and of a part that may read files, devices or settings."""
    if isinstance(value, ModuleType):
        module: object = value.__name__
    else:
        module = getattr(value, "__module__", None) if callable(value) else type(value).__module__
    is_library = _is_library(module) and not _is_language(module)
    return str(module).partition(".")[0] not in _PURE_LIBRARIES and is_library


def _may_name_variable(word: str) -> bool:
    return word.isascii() and word.isidentifier() and word not in ("os", "getenv", "environ", "get")


def _is_recorded(value: object) -> bool:
    """Triton's `used_global_vals` has constants and callees, but no modules, classes or functions of the language."""
    if isinstance(value, SourceFunction):
        return not _is_language(value.__module__)
    return isinstance(value, constexpr) or not (callable(value) or isinstance(value, ModuleType))


def _is_own(module: object) -> bool:
    return str(module).partition(".")[0] == "despina"


def _is_language(module: object) -> bool:
    """Its functions change only with the compiler."""
    return module == "despina" or str(module).startswith(_LANGUAGE)


def _is_library(module: object) -> bool:
    return _is_language(module) or module == "triton" or str(module).partition(".")[0] in _LIBRARIES


def _is_library_class(kind: type) -> bool:
    """A class that a program makes with `exec` or `dataclasses.make_dataclass` claims to be Python's own."""
    is_made_at_run_time = kind.__module__ in ("builtins", "types", "abc") and "__dict__" in vars(kind)
    if is_made_at_run_time and not hasattr(sys.modules[kind.__module__], kind.__name__):
        return False
    return _is_library(kind.__module__)
