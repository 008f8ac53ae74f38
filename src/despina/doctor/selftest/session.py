"""Running the checks, each in its own process, and reporting what fails and what mends it."""

from __future__ import annotations

import fnmatch
import functools
import importlib.util
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from despina.core import settings
from despina.core.errors import DespinaError
from despina.core.targets import target_named
from despina.core.workers import cores
from despina.doctor import processes
from despina.doctor.findings import Finding, Fix, Report, Row, listed
from despina.doctor.logs.text import last_exception
from despina.doctor.processes import Job, Outcome
from despina.doctor.remedies import Pip
from despina.doctor.selftest import bisection, paths
from despina.doctor.selftest.bisection import Disabled
from despina.doctor.selftest.checks import Comparison

# The keys of `operators.CHECKS`, which cannot be imported without PyTorch.
OPERATORS = (
    "quantize",
    *(f"linear-{format}" for format in ("bf16", "fp8", "fp8_block", "mxfp8", "mxfp4", "nvfp4", "int4")),
    *("matmul-ragged", "moe", "attention", "attention-backward", "paged-decode", "norms", "rope-swiglu-sample"),
)
_WORKER = "despina.doctor.selftest.worker"
_MAX_WORKERS = 16
_PIP = Pip(system="Windows" if os.name == "nt" else "Linux")


def comparisons(outcome: Outcome) -> list[Comparison]:
    return [Comparison(*fields) for fields in outcome.answers.get("comparisons", [])]


def failures(outcome: Outcome) -> list[str]:
    wrong = [found for found in comparisons(outcome) if found.error > found.tolerance]
    lines = [f"{found.what}: the error is {found.error:.2g}, where {found.tolerance:.2g} is allowed" for found in wrong]
    if error := outcome.answers.get("error"):
        lines.append(error.splitlines()[0])
    elif not outcome.answers.keys() & {"finished", "skipped"}:
        lines.append(": ".join(filter(None, [f"its process {outcome.ending}", last_exception(outcome.output)])))
    return lines


@dataclass
class _Runner:
    """Remembers each outcome by the check and the capabilities that were off."""

    on_gpu: bool
    target: str
    timeout: float
    at_once: int
    progress: Callable[[str], None]
    outcomes: dict[tuple[str, Disabled], Outcome] = field(default_factory=dict)

    def run(self, trials: Sequence[tuple[str, Disabled]], doing: str) -> list[Outcome]:
        jobs = {trial: self._job(*trial) for trial in trials if trial not in self.outcomes}
        self.progress(doing)
        for done, (trial, outcome) in enumerate(processes.run_all(jobs, self.at_once), 1):
            self.outcomes[trial] = outcome
            self.progress(f"{doing}: {done} of {len(jobs)} done")
        return [self.outcomes[trial] for trial in trials]

    def passes(self, name: str, choices: Sequence[Disabled]) -> list[bool]:
        outcomes = self.run([(name, choice) for choice in choices], f"Trying {name} with capabilities off")
        return [not failures(outcome) for outcome in outcomes]

    def _job(self, name: str, disabled: Disabled) -> Job:
        command = processes.own_module(_WORKER, name, "gpu" if self.on_gpu else "simulator")
        return Job(command, self.timeout, _variables(self.target) | {"DESPINA_DISABLE": _spelled(disabled)})


def _variables(target: str) -> dict[str, str]:
    neutral = dict.fromkeys(("TRITON_INTERPRET", "DESPINA_STRICT", "DESPINA_DUMP_DIR", "TRITON_KERNEL_DUMP"), "")
    # Without its bytecode, every worker would compile PyTorch's sources anew.
    return neutral | {
        "DESPINA_TARGET": target,
        "PYTHONDONTWRITEBYTECODE": os.environ.get("PYTHONDONTWRITEBYTECODE", ""),
    }


def _spelled(disabled: Iterable[str]) -> str:
    return ",".join(sorted(disabled))


def selftest(target: str | None, only: Sequence[str], timeout: float, progress: Callable[[str], None]) -> Report:
    """On the first GPU if it can run `target`, and otherwise in the simulator. `only` has patterns of names."""
    current = settings.current()
    wanted = target_named(target).name if target else current.target.name if current.target else ""
    chosen, disabled = _chosen(only), frozenset(current.disable)
    progress("Looking for a GPU")
    located = processes.run(Job(processes.own_module(_WORKER, "locate"), max(timeout, 60), _variables(wanted)))
    if "target" not in (place := located.answers):
        finding = Finding(
            "driver-fault",
            "broken",
            "GPU",
            "The GPU cannot be used",
            failures(located),
            [Fix("Find out why", ["despina doctor"])],
        )
        return Report("selftest", "the first GPU", [], [finding])
    card, capabilities = place["card"], place["capabilities"]
    names = [name for name in chosen if _capability(name) in ("", *capabilities)]
    if not names:
        raise DespinaError(f"{place['target']} does not have {listed(chosen, 'or')}")
    at_once = min(cores(), place.get("room", _MAX_WORKERS), _MAX_WORKERS)
    runner = _Runner(bool(card), wanted if card else place["target"], timeout, at_once, progress)

    skipped = {name: reason for name in names if (reason := _reason_to_skip(name, disabled))}
    # The operators take longest, so they start first.
    trials = [(name, disabled) for name in sorted(names, key=paths.CHECKS.__contains__) if name not in skipped]
    outcomes = {name: outcome for (name, _), outcome in zip(trials, runner.run(trials, "Checking"))}
    skipped |= {name: outcome.answers["skipped"] for name, outcome in outcomes.items() if "skipped" in outcome.answers}
    rows = [
        Row(name, "skipped", "", [skipped[name]]) if name in skipped else _row(name, outcomes[name]) for name in names
    ]

    ran = {name: outcomes[name] for name in names if name not in skipped}
    findings = _diagnose(runner, ran, disabled, [name for name in capabilities if name not in disabled])
    if reason := next((skipped[name] for name in OPERATORS if name in skipped), ""):
        fix = Fix("See what PyTorch needs here", ["despina doctor"])
        findings.append(
            Finding("operators-unchecked", "warning", "", "The operators were not checked", [reason], [fix])
        )
    if not card and not wanted:
        fixes = [
            Fix("Find out why", ["despina doctor"]),
            Fix("Or simulate another GPU", ["despina doctor --selftest --target sm_120"]),
        ]
        findings.append(
            Finding(
                "simulated",
                "warning",
                "",
                "No GPU can be used, so this says nothing about hardware",
                [place["reason"]],
                fixes,
            )
        )
    return Report("selftest", f"{card or 'the simulator'}, as {place['target']}", rows, findings)


def _chosen(only: Sequence[str]) -> list[str]:
    names = [*paths.CHECKS, *OPERATORS]
    patterns = [pattern.strip() for text in only for pattern in text.split(",")] or ["*"]
    if unknown := [pattern for pattern in patterns if not fnmatch.filter(names, pattern)]:
        raise DespinaError(f"there is no check {unknown[0]!r}; choose from {', '.join(names)}")
    return [name for name in names if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)]


def _capability(name: str) -> str:
    return paths.CHECKS[name].capability if name in paths.CHECKS else ""


def _reason_to_skip(name: str, disabled: Disabled) -> str:
    if _capability(name) in disabled:
        return "DESPINA_DISABLE turns it off"
    return "PyTorch is not installed" if name in OPERATORS and not importlib.util.find_spec("torch") else ""


def _row(name: str, outcome: Outcome) -> Row:
    seconds = f"{outcome.seconds:4.1f} s"
    if faults := failures(outcome):
        return Row(name, "broken", "", [f"{seconds}  {faults[0]}"])
    if not outcome.answers["exercised"]:
        return Row(name, "skipped", "", ["the results are right, but with these settings the compiler did not use it"])
    worst = max(comparisons(outcome), key=lambda found: found.error / found.tolerance if found.tolerance else 0)
    accuracy = f"error {worst.error:.1e}, where {worst.tolerance:.1e} is allowed" if worst.error else "exact"
    return Row(name, "ok", "", [f"{seconds}  {accuracy}"])


def _diagnose(runner: _Runner, outcomes: dict[str, Outcome], disabled: Disabled, suspects: list[str]) -> list[Finding]:
    failed = {name: faults for name, outcome in outcomes.items() if (faults := failures(outcome))}
    # A failure that does not repeat must not be taken for one that a setting fixed.
    for name in failed:
        del runner.outcomes[name, disabled]
    again = runner.run([(name, disabled) for name in failed], "Repeating what failed")
    flaky = [name for name, outcome in zip(failed, again) if not failures(outcome)]
    setting, fixed, unfixed = disabled, [], []
    for name in (name for name in failed if name not in flaky):
        own = _capability(name)
        ordered = sorted(suspects, key=lambda suspect: suspect != own)
        if found := bisection.find_workaround(functools.partial(runner.passes, name), setting, ordered, bool(own)):
            setting = found
            fixed.append(name)
        else:
            unfixed.append(name)

    def evidence(names: list[str]) -> list[str]:
        return [f"{name}, {failed[name][0]}" for name in names]

    findings = []
    report = Fix(
        "Report it to Despina's maintainers, with the output of",
        ["despina doctor --json", "despina doctor --selftest --json"],
    )
    if fixed:
        others = [name for name in outcomes if name not in unfixed]
        confirmed = runner.run([(name, setting) for name in others], "Confirming the setting")
        still = [name for name, outcome in zip(others, confirmed) if failures(outcome)]
        result = (
            f"{listed(still)} then {'fails' if len(still) == 1 else 'fail'}"
            if still
            else f"all {len(others)} of these checks pass"
            if len(others) > 1
            else "it passes"
        )
        lines = [*evidence(fixed), f"with DESPINA_DISABLE={_spelled(setting)}, {result}"]
        fix = Fix("Do without it, at some cost in speed", [_PIP.export("DESPINA_DISABLE", _spelled(setting))])
        title = f"Kernels that use {listed(sorted(setting - disabled), 'or')} fail"
        findings.append(Finding("capability-fails", "broken", fixed[0], title, lines, [fix, report]))
    if unfixed:
        fixes = [Fix("Look for a fault in the stack", ["despina doctor"]), report]
        if any(outcomes[name].status is None for name in unfixed):
            fixes.insert(
                0,
                Fix(
                    "If the machine is merely slow, wait longer",
                    [f"despina doctor --selftest --timeout {5 * runner.timeout:.0f}"],
                ),
            )
        findings.append(
            Finding(
                "check-fails",
                "broken",
                unfixed[0],
                "No setting of DESPINA_DISABLE mends this",
                evidence(unfixed),
                fixes,
            )
        )
    if flaky:
        why = "That may be a race, or another program that took the GPU's memory."
        fix = Fix("Repeat it on an idle GPU", [f"despina doctor --selftest --only {','.join(flaky)}"])
        findings.append(
            Finding(
                "check-fickle",
                "broken",
                flaky[0],
                "A check failed, and then passed",
                evidence(flaky),
                [fix, report],
                why,
            )
        )
    return findings
