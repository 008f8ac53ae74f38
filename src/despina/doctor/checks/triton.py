"""Triton: the causes of "A matching Triton is not available", apart from the pins."""

from __future__ import annotations

import dataclasses
import os

from despina.doctor import remedies
from despina.doctor.checks.pins import demands_on, is_satisfiable, together
from despina.doctor.checks.stack import Results, Stack
from despina.doctor.environment import FRAMEWORKS, TRITON
from despina.doctor.findings import Finding, Fix, Row, Severity, listed
from despina.doctor.hardware import release_of
from despina.doctor.probes.interpreter import SWITCH, is_alias
from despina.doctor.remedies import WITHOUT_TRITON

_WARNING = 'This is why xFormers says "A matching Triton is not available".'


def check(stack: Stack) -> Results:
    packages = stack.environment.installed(TRITON)
    details = [f"from {package.name}" for package in packages if package.name != "triton"]
    if any(map(is_alias, os.environ.get("PYTHONPATH", "").split(os.pathsep))):
        details.append("under `despina run`, as here, `import triton` gives Despina")
    if SWITCH in stack.environment.places:
        details.append("after `despina install`, `import triton` gives Despina in this environment")
    row = stack.row(TRITON)
    yield Row(row.name, row.status, row.version, [*row.details, *details])
    for finding in _faults(stack) if stack.is_present(TRITON) else _absence(stack):
        if "xformers" in stack.environment.packages and finding.code in (
            "triton-absent",
            "triton-platform",
            "triton-broken",
        ):
            finding = dataclasses.replace(finding, explanation=f"{finding.explanation} {_WARNING}".strip())
        yield finding


def _requirement(stack: Stack, name: str = "triton") -> str:
    """What the packages pin. Elsewhere than on Linux that is what they would pin there, to the minor version."""
    wanted = together(demands_on(TRITON, stack.environment))
    if wanted and is_satisfiable(wanted):
        return f"{name}{wanted}"
    demands = [demand for demand in stack.environment.demands if demand.name == "triton" and not demand.applies]
    pinned = next(filter(None, (release_of(part.version) for part in together(demands) if part.operator == "==")), None)
    return f"{name}=={pinned[0]}.{pinned[1]}.*" if pinned else name


def _absence(stack: Stack) -> list[Finding]:
    environment = stack.environment
    demands = demands_on(TRITON, environment)
    users = [
        component.layer
        for component in FRAMEWORKS
        if stack.is_present(component) and component.layer != "TransformerEngine"
    ]
    users += ["torch.compile"] if stack.torch_cuda else []
    if SWITCH in environment.places or not (demands or users) or not is_satisfiable(together(demands)):
        return []
    evidence = [*map(str, demands), f"{environment.python} finds no module `triton`"]
    why = f"On a GPU it is used by {listed(users)}." if users else ""
    severity: Severity = "broken" if demands else "warning" if stack.hardware.gpus else "note"
    if environment.system != "Linux":
        system = "macOS" if environment.system == "Darwin" else environment.system
        fixes = remedies.triton_for_platform(stack.pip, _requirement(stack, "triton-windows"))
        return [
            Finding(
                "triton-platform", severity, "Triton", f"Triton is not published for {system}", evidence, fixes, why
            )
        ]
    fix = Fix("Install it", [stack.pip.install(_requirement(stack))])
    return [
        Finding("triton-absent", severity, "Triton", "Triton is not installed", evidence, [fix, WITHOUT_TRITON], why)
    ]


def _faults(stack: Stack) -> list[Finding]:
    environment, said = stack.environment, stack.said(TRITON)
    packages = environment.installed(TRITON)
    findings = []
    if len(packages) > 1:
        names = [package.name for package in packages]
        keep = (
            "triton-windows"
            if environment.system == "Windows"
            else next((demand.name for demand in demands_on(TRITON, environment)), names[0])
        )
        fix = Fix(
            "Remove all of them, and install one",
            [stack.pip.uninstall(*names), stack.pip.install(_requirement(stack, keep))],
        )
        title = f"{listed(names)} overwrite each other's files"
        findings.append(
            Finding(
                "triton-duplicate",
                "warning",
                "Triton",
                title,
                [f"{package} in {package.folder}" for package in packages],
                [fix],
            )
        )
    if failure := stack.import_failure(TRITON):
        # Whatever Triton lacks of itself, it is damaged and not of the wrong version.
        if failure.code.startswith(("triton-", "import-fails")):
            advice = [fix for fix in failure.fixes if "conda" in fix.text]
            failure = dataclasses.replace(
                failure, code="triton-broken", explanation="", fixes=[*advice, stack.reinstall(TRITON)]
            )
        findings.append(dataclasses.replace(failure, fixes=[*failure.fixes, WITHOUT_TRITON]))
    elif said.get("has_jit") is False:
        evidence = [f"`import triton` gives {said.get('file') or environment.places['triton']}, which has no `jit`"]
        why = "An uninstallation can leave such a folder behind, and a file of that name hides the real package."
        findings.append(
            Finding(
                "triton-broken",
                "broken",
                "Triton",
                "The module `triton` is not Triton",
                evidence,
                [stack.reinstall(TRITON), WITHOUT_TRITON],
                why,
            )
        )
    return findings
