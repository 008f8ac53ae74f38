"""Finding the causes in a log. The modules beside this one hold the rules, by subject."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator

from despina.doctor.findings import Finding, Report, counted
from despina.doctor.logs import (
    building,
    calls,
    checkpoints,
    errors,
    installation,
    kernels,
    kinds,
    language,
    nccl,
    packages,
    serving,
    system,
    versions,
)
from despina.doctor.logs.rules import Case, Cause, Rule
from despina.doctor.logs.text import Log, decode
from despina.doctor.remedies import EXAMINE, Pip

# Lower layers come first, because their faults cause those above.
_SUBJECTS = (system, building, installation, versions, kernels, nccl, packages, language, calls, checkpoints, serving)
RULES = tuple(rule for subject in _SUBJECTS for rule in subject.RULES)
_MATCHES_TRIED = 20
# The second half of a folded message can look like an exception, so a match may start this many characters earlier.
_FOLDED_BEFORE = 400
_BY_WORDS = "The doctor has no rule for this message, and goes by its words."


def causes(log: Log, pip: Pip | None = None) -> list[Finding]:
    """Each cause once, however many ranks repeat it."""
    found: dict[str, Finding] = {}
    for rule in RULES:
        if rule.code in found or any(code.startswith(rule.unless) for code in found):
            continue
        for match, cause in itertools.islice(_explanations(rule, log, pip or Pip(system=log.system)), 1):
            evidence = list(dict.fromkeys([log.quote(match), *cause.evidence]))
            code, layer = cause.code or rule.code, cause.layer or rule.layer
            found.setdefault(
                code, Finding(code, "broken", layer, cause.title, evidence, cause.fixes, cause.explanation)
            )
    return list(found.values())


def _explanations(rule: Rule, log: Log, pip: Pip) -> Iterator[tuple[re.Match[str], Cause]]:
    for pattern in rule.patterns:
        for match in itertools.islice(re.finditer(pattern, log.text), _MATCHES_TRIED):
            if cause := rule.explain(Case(log, match, pip)):
                yield match, cause


def _unexplained(log: Log, has_causes: bool) -> list[errors.Error]:
    """The errors to quote. The last is the one that the program died of."""
    found = errors.errors_in(log)
    own = [error for error in found if not error.is_consequence]
    exceptions = [error for error in own if error.is_exception]
    if not has_causes:
        candidates = exceptions or own or found
        first = candidates[:1] if candidates and candidates[0].match[0] != candidates[-1].match[0] else []
        return first + candidates[-1:]
    if not exceptions:
        return []
    # A known warning near the top must not hide an unrelated exception at the bottom.
    start = errors.chain_start(log, exceptions[-1].match.start())
    patterns = (re.compile(pattern) for rule in RULES for pattern in rule.patterns)
    matches = (match for pattern in patterns for match in pattern.finditer(log.text, max(0, start - _FOLDED_BEFORE)))
    return [] if any(match.end() > start for match in matches) else exceptions[-1:]


def _is_in_chain(log: Log, error: errors.Error, last: errors.Error) -> bool:
    return error.match.start() >= errors.chain_start(log, last.match.start())


def _by_its_words(log: Log, error: errors.Error) -> Finding | None:
    """The kind of cause that an error's own message states. Its first line counts before those that may continue it."""
    layer = errors.layer_of(log, error)
    is_own_code = error.is_exception and not layer and errors.frames_above(log, error.match.start())
    if error.is_consequence or is_own_code:
        return None
    for end, rule in itertools.product(errors.ends_of(log, error), kinds.RULES):
        for pattern in rule.patterns:
            match = re.compile(pattern).search(log.text, error.match.start(), end)
            if match and (cause := rule.explain(Case(log, match, Pip(system=log.system), layer))):
                evidence = [log.quote(error.match)]
                return Finding(rule.code, "broken", layer or rule.layer, cause.title, evidence, cause.fixes, _BY_WORDS)
    return None


def _unknown(log: Log, unexplained: list[errors.Error]) -> Finding:
    last = unexplained[-1]
    layer = errors.layer_of(log, last)
    frames = errors.frames_above(log, last.match.start()) if last.is_exception else []
    evidence = [log.quote(match) for match in (last.match, *frames[-1:], *(error.match for error in unexplained[:-1]))]
    title = f"{layer} raised an error that the doctor does not know" if layer else "The doctor does not know this error"
    why = "It only reports another failure, which is not in this log." if last.is_consequence else ""
    return Finding("unknown", "warning", layer, title, evidence, [EXAMINE], why)


def explain(data: bytes, name: str) -> Report:
    log = Log(decode(data))
    findings = causes(log)
    if unexplained := _unexplained(log, bool(findings)):
        # An error that is raised while another is handled often only wraps it, so the first is asked first.
        kinds_found = (_by_its_words(log, error) for error in unexplained if _is_in_chain(log, error, unexplained[-1]))
        findings.append(next(filter(None, kinds_found), None) or _unknown(log, unexplained))
    return Report("log", f"{name}, {counted(log.numbers[-1] if log.numbers else 0, 'line')}", [], findings)
