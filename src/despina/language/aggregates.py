"""Aggregates: classes whose annotated fields hold tensors and constants, and whose methods are jit functions."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any, ClassVar

from despina.core.errors import CompilationError
from despina.language.constants import constexpr, unwrap, wrap
from despina.language.context import builder, current, is_compiling, require
from despina.language.conversions import as_tensor, is_number
from despina.language.values import Record, known, tensor


def _region() -> object:
    """The block that is being filled. A field must not be given a value that exists only in a block inside it."""
    return builder().block if is_compiling() else None


def _require(holds: object, on_host: type[Exception], message: str, remedy: str = "") -> None:
    """Host code gets the exception that a frozen dataclass would raise."""
    if not holds and not is_compiling():
        raise on_host(f"{message}; {remedy}" if remedy else message)
    require(holds, message, remedy)


class Aggregate(Record):
    """The base of every aggregate. Its fields can be assigned only while it is being constructed, or is a `draft`."""

    __triton_aggregate__ = True
    is_primitive = True
    field_annotations: ClassVar[dict[str, Any]] = {}
    # The constructor that the class was written with, if any.
    initialise: ClassVar[Any] = None

    def __init__(self, *args: Any, _semantic: object = None, _generator: object = None, **kwargs: Any) -> None:
        owner = type(self)
        vars(self)["_under_construction"] = _region()
        if owner.initialise is None:
            self._assign_in_order(args, kwargs)
        elif is_compiling():
            current().call_with_wrapped_constants(owner.initialise, (self, *args), kwargs)
        else:
            owner.initialise(self, *args, **kwargs)
        for name in self.field_annotations:
            if name not in vars(self):
                require(hasattr(owner, name), f"the constructor of `{owner.__name__}` gives no value to `{name}`")
                setattr(self, name, getattr(owner, name))
        del vars(self)["_under_construction"]

    def _assign_in_order(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        names = list(self.field_annotations)
        require(
            len(args) <= len(names) and kwargs.keys().isdisjoint(names[: len(args)]),
            f"`{type(self).__name__}` takes one value for each of {names}",
        )
        for name, value in (*zip(names, args), *kwargs.items()):
            setattr(self, name, value)

    def __getattribute__(self, name: str) -> Any:
        """Host code sees a constant field inside a `constexpr`, as in Triton."""
        value = super().__getattribute__(name)
        return wrap(unwrap(value)) if name in type(self).field_annotations and not is_compiling() else value

    def __setattr__(self, name: str, value: Any) -> None:
        owner = type(self).__name__
        _require(
            name in self.field_annotations,
            AttributeError,
            f"`{owner}` has no field `{name}`",
            "annotate it in the class",
        )
        _require(
            "_under_construction" in vars(self),
            AttributeError,
            f"the field `{name}` cannot be assigned here, where an aggregate is immutable",
            "make a changed copy with `tl.aggregate_replace`, or call a plain Python method that assigns it, "
            "as a statement of the form `variable.method(...)`",
        )
        require(
            vars(self)["_under_construction"] is _region(),
            f"the field `{name}` cannot be assigned inside a loop or a run-time branch of a constructor or method",
            "compute its value in a variable, and assign the field afterwards",
        )
        vars(self)[name] = self.checked(name, value)

    @classmethod
    def checked(cls, name: str, value: Any) -> Any:
        annotation, value = cls.field_annotations[name], unwrap(value)
        if name not in cls.runtime_fields:
            value = known(value)
            fits = not isinstance(value, tensor)
        else:
            value = as_tensor(value) if annotation is tensor and is_number(value) else value
            fits = not isinstance(annotation, type) or isinstance(value, annotation)
        if not fits:
            expected = getattr(annotation, "__name__", annotation)
            raise CompilationError(f"the field `{cls.__name__}.{name}` holds a {expected}, and was given {value!r}")
        return value

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={part!r}' for name, part in vars(self).items())})"


def may_change(owner: Any, method: str) -> bool:
    """Whether this is an aggregate's plain Python method, which unlike a jit function may assign fields."""
    return isinstance(owner, Aggregate) and inspect.isfunction(inspect.getattr_static(owner, method, None))


@contextlib.contextmanager
def draft(original: Aggregate) -> Iterator[Aggregate]:
    """A copy whose fields can be assigned. The original stays as it is, for the other side of a branch."""
    copy = original.replaced(_under_construction=_region())
    yield copy
    del vars(copy)["_under_construction"]


def aggregate(cls: type) -> type:
    """Make a class usable in kernels. Without an `__init__`, it is constructed from its fields in order."""
    bases = tuple(base for base in cls.__bases__ if base is not object)
    if not all(issubclass(base, Aggregate) for base in bases):
        raise TypeError(f"an aggregate can inherit only from aggregates, and {cls.__name__} has the bases {bases}")
    annotations: dict[str, Any] = {}
    for base in reversed(bases):
        annotations.update(base.field_annotations)  # type: ignore[attr-defined]
    annotations.update(inspect.get_annotations(cls))
    members = {name: member for name, member in vars(cls).items() if name not in ("__dict__", "__weakref__")}
    members["initialise"] = members.pop("__init__", None)
    members["field_annotations"] = annotations
    members["runtime_fields"] = tuple(
        name
        for name, annotation in annotations.items()
        if annotation is not constexpr and not (isinstance(annotation, str) and annotation.endswith("constexpr"))
    )
    return type(cls.__name__, bases or (Aggregate,), {**members, "__qualname__": cls.__qualname__})


def aggregate_replace(instance: Any, _semantic: object = None, **changes: Any) -> Any:
    """A copy of an aggregate with some fields changed."""
    _require(
        isinstance(instance, Aggregate),
        TypeError,
        f"`aggregate_replace` takes an aggregate, and was given {instance!r}",
    )
    for name in changes:
        _require(name in instance.field_annotations, TypeError, f"`{type(instance).__name__}` has no field `{name}`")
    return instance.replaced(**{name: instance.checked(name, value) for name, value in changes.items()})


# Unlike the other functions of `tl`, it works on the host too.
vars(aggregate_replace).update(__triton_builtin__=True, is_primitive=True)
