"""One candidate of the autotuner."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

_OPTIONS = ("num_warps", "num_ctas", "num_stages", "maxnreg")


class Config:
    """Values for some of a kernel's parameters, and launch options. `pre_hook` receives each launch's arguments."""

    def __init__(
        self,
        kwargs: dict[str, Any],
        num_warps: int = 4,
        num_stages: int = 3,
        num_ctas: int = 1,
        maxnreg: int | None = None,
        pre_hook: Callable[[dict[str, Any]], object] | None = None,
        ir_override: str | None = None,
    ) -> None:
        self.kwargs = kwargs
        self.num_warps, self.num_ctas, self.num_stages, self.maxnreg = num_warps, num_ctas, num_stages, maxnreg
        self.pre_hook, self.ir_override = pre_hook, ir_override

    def all_kwargs(self) -> dict[str, Any]:
        """The keywords of a launch with this configuration."""
        keywords = dict(self.kwargs)
        for name in (*_OPTIONS, "ir_override"):
            if (value := getattr(self, name)) is not None:
                keywords[name] = value
        return keywords

    def __str__(self) -> str:
        settings = {**self.kwargs, **{name: getattr(self, name) for name in _OPTIONS}}
        return ", ".join(f"{name}: {value}" for name, value in settings.items())

    def __repr__(self) -> str:
        return f"Config({self})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and (self.all_kwargs(), self.pre_hook) == (other.all_kwargs(), other.pre_hook)

    def __hash__(self) -> int:
        return hash((frozenset(self.all_kwargs().items()), self.pre_hook))
