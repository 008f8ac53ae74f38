"""`triton._filecheck`. Triton's tests compile a kernel through it, and then match Triton's IR, which is not ours."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from despina.core.errors import DespinaError


def run_parser(
    kernel: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None, target: Any = None
) -> Any:
    return kernel.warmup(*args, grid=(1,), **(kwargs or {})).ir


def run_filecheck(name: str, module: str, template: str) -> NoReturn:
    raise DespinaError(f"`{name}` compiles, but its CHECK lines describe Triton's IR, which Despina does not produce")


def run_filecheck_test(kernel: Any) -> None:
    run_parser(kernel)
    run_filecheck(kernel.__name__, "", kernel.src)


def filecheck_test(kernel: Any) -> Callable[[], None]:
    def test() -> None:
        run_filecheck_test(kernel)

    test.__name__ = kernel.__name__
    return test
