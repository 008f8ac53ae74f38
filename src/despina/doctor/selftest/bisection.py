"""Finding the capabilities to turn off so that failing checks pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence

Disabled = frozenset[str]
# Runs one check with each of these sets of capabilities off, at the same time, and says which runs passed.
Trials = Callable[[Sequence[Disabled]], list[bool]]


def find_workaround(trials: Trials, known: Disabled, suspects: Sequence[str], is_own: bool) -> Disabled | None:
    """`known` and as little more as lets the check pass, or None if nothing does.

    `suspects` are in order of preference. With `is_own` the first is the one that the check is about.
    """
    everything = known | set(suspects)
    singles = [known | {name} for name in suspects if name not in known]
    first = [known, *singles[:is_own], everything]
    passed = dict(zip(first, trials(first)))
    for trial in first[:-1]:
        if passed[trial]:
            return trial
    if not passed[everything]:
        return None
    if found := next((trial for trial, good in zip(singles, trials(singles)) if good), None):
        return found
    # Several are at fault. Give back, one at a time, whatever the check does not mind.
    for name in reversed(suspects):
        if name not in known and trials([everything - {name}])[0]:
            everything -= {name}
    return everything
