"""A config's values, checked as they are read, and the refusal of those that nothing read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from despina.estimate.configs.families import DEFAULTS, SPELLINGS, may_change_the_answer
from despina.estimate.records import EstimateError

T = TypeVar("T")
_LARGEST = 2**31


@dataclass(frozen=True)
class Config:
    """Values by their usual names, whichever spelling the file has. A null is no value."""

    name: str
    values: Mapping[str, Any]
    read: set[str] = field(default_factory=set)

    @property
    def family(self) -> str:
        return str(self.values.get("model_type") or "")

    def error(self, message: str) -> EstimateError:
        return EstimateError(f"{self.name}: {message}")

    def refusal(self, what: str) -> EstimateError:
        return self.error(f"it has {what}, which the estimator does not model, so an answer could be far out.")

    def overlaid(self, values: Mapping[str, Any]) -> Config:
        """As one layer sees it."""
        return replace(self, values={**self.values, **values}) if values else self

    def _entry(self, key: str) -> tuple[str, Any]:
        spellings = [spelling for spelling in (key, *SPELLINGS.get(key, ())) if spelling in self.values]
        self.read.update(spellings)
        for spelling in spellings:
            if self.values[spelling] is not None:
                return spelling, self.values[spelling]
        return key, None if spellings else DEFAULTS.get(self.family, {}).get(key)

    def value(self, key: str) -> Any:
        return self._entry(key)[1]

    def number(self, key: str, default: int | None = None) -> int:
        """With a default, 0 is no value too."""
        spelling, value = self._entry(key)
        if value is None and default is None:
            raise self.error(f"there is no {key!r}. Is this the config.json of a decoder-only language model?")
        if value is None or (value == 0 and default is not None):
            return default or 0
        if isinstance(value, bool) or not isinstance(value, int | float) or not 1 <= value < _LARGEST or value % 1:
            raise self.error(f"{spelling!r} is {value!r:.60}, and must be a positive whole number, without quotes.")
        return int(value)

    def flag(self, key: str, default: bool = False) -> bool:
        spelling, value = self._entry(key)
        if value not in (None, True, False):
            raise self.error(f"{spelling!r} is {value!r:.60}, and must be true or false, without quotes.")
        return default if value is None else bool(value)

    def items(self, key: str) -> list[Any]:
        spelling, value = self._entry(key)
        if value is not None and not isinstance(value, list | tuple):
            raise self.error(f"{spelling!r} is {value!r:.60}, and must be a list.")
        return list(value or ())

    def table(self, key: str) -> Mapping[str, Any]:
        spelling, value = self._entry(key)
        if value is not None and not isinstance(value, Mapping):
            raise self.error(f"{spelling!r} is {value!r:.60}, and must be a JSON object.")
        return value or {}

    def pattern(self, key: str, layers: int, meanings: Mapping[Any, T]) -> list[T]:
        """What a list, or a string of letters, says of each layer. Entries past the last one are for draft layers."""
        spelling, value = self._entry(key)
        entries = list(value) if isinstance(value, str) else self.items(key)
        if entries and len(entries) < layers:
            raise self.error(f"{spelling!r} describes {len(entries)} layers, and there are {layers}.")
        for entry in entries[:layers]:
            if not isinstance(entry, str | int) or entry not in meanings:
                raise self.refusal(f"{entry!r:.60}")
        return [meanings[entry] for entry in entries[:layers]]

    def refuse_unread(self) -> None:
        for key, value in self.values.items():
            if key not in self.read and may_change_the_answer(str(key), value):
                raise self.error(
                    f"it sets {key!r:.60} to {value!r:.60}, which the estimator does not model, so an answer could be "
                    "far out. If that changes neither the weights nor the cache, remove it from a copy of the config."
                )
