"""Version constraints, as the installed packages' own metadata states them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from despina.doctor.checks.libraries import layer_of
from despina.doctor.checks.stack import Results, Stack
from despina.doctor.environment import COMPONENTS, TRITON, Component, Demand, Environment, Package
from despina.doctor.findings import Finding, Fix, counted, listed
from despina.doctor.remedies import WITHOUT_TRITON

_MAX_LINES = 8


def check(stack: Stack) -> Results:
    for component in COMPONENTS:
        if finding := _judge(component, stack):
            yield finding
    yield from _other_requirements(stack)


def demands_on(component: Component, environment: Environment) -> list[Demand]:
    return [demand for demand in environment.demands if demand.applies and demand.name in component.distributions]


def together(demands: Sequence[Demand]) -> SpecifierSet:
    return SpecifierSet(",".join(str(demand.requirement.specifier) for demand in demands))


def allows(specifiers: SpecifierSet, version: str) -> bool:
    try:
        return specifiers.contains(Version(version), prereleases=True)
    except InvalidVersion:
        return True


def is_satisfiable(specifiers: SpecifierSet) -> bool:
    """If any version meets them all, then one does that lies on a bound, just above one, or below them all."""
    candidates = ["0", "0.0.0.1"]
    for specifier in specifiers:
        bound = specifier.version.removesuffix(".*")
        candidates.append(bound)
        try:
            version = Version(bound)
        except InvalidVersion:
            continue
        *start, last = version.release
        candidates += [version.base_version, f"{version.base_version}.0.0.1", ".".join(map(str, [*start, last + 1]))]
    return any(allows(specifiers, candidate) for candidate in candidates)


def _judge(component: Component, stack: Stack) -> Finding | None:
    demands = [demand for demand in demands_on(component, stack.environment) if demand.requirement.specifier]
    package = next(iter(stack.environment.installed(component)), None)
    name, layer, wanted = component.module.replace("_", "-"), component.layer, together(demands)
    unmet = [demand for demand in demands if package and not allows(demand.requirement.specifier, package.version)]
    if package and not unmet:
        return None
    installed = f"{package} is installed" if package else "none is installed"
    stand_in = [WITHOUT_TRITON] if component is TRITON else []
    if not is_satisfiable(wanted):
        rivals = _rivals(demands)
        owners = list(dict.fromkeys(demand.owner.name for demand in rivals))
        # PyTorch stays, and what was built on it moves.
        torch = stack.environment.packages.get("torch")
        kept = [torch.pin] if torch and "torch" in owners else []
        moved = [owner for owner in owners if owner != "torch"]
        # Of those, the last is one that the installed version does not suit.
        moved.sort(key=lambda owner: any(demand.owner.name == owner for demand in unmet))
        fixes = [
            Fix("Have pip look for releases that agree", [stack.pip.install("--upgrade", *moved, *kept)]),
            Fix(f"If there are none, move {moved[-1]} to an environment of its own", [stack.pip.uninstall(moved[-1])])
            if moved
            else stack.reinstall(component),
        ]
        title = f"{listed(owners)} pin {layer} to versions that exclude each other"
        return Finding(f"{name}-conflict", "broken", layer, title, [*map(str, rivals), installed], [*fixes, *stand_in])
    if not package:
        return None
    title = (
        f"{layer} {package.version} is not the version that {listed([demand.owner.name for demand in unmet])} asked for"
    )
    fixes = [Fix("Install one that every package accepts", [stack.pip.install(f"{package.name}{wanted}")])]
    if "torch" not in (owners := list(dict.fromkeys(demand.owner.name for demand in unmet))):
        command = stack.pip.install("--upgrade", *owners, package.pin)
        fixes.append(Fix(f"Or keep it, and look for a {listed(owners)} that accepts it", [command]))
    return Finding(f"{name}-version", "broken", layer, title, [*map(str, demands), installed], [*fixes, *stand_in])


def _rivals(demands: list[Demand]) -> list[Demand]:
    """Those that exclude another one, which leaves out the bystanders."""
    return [one for one in demands if any(not is_satisfiable(together([one, other])) for other in demands)] or demands


def _other_requirements(stack: Stack) -> Results:
    """What the stack's packages require besides each other. Many such gaps are harmless, so they are warnings."""
    environment = stack.environment
    own = {name: component for component in COMPONENTS for name in component.distributions}
    unmet: dict[str, list[tuple[Demand, Package | None]]] = defaultdict(list)
    for demand in environment.demands:
        owner = next((own[name] for name in own if environment.packages.get(name) is demand.owner), None)
        if not owner or not demand.applies:
            continue
        package = environment.packages.get(demand.name)
        if demand.name in own:
            if own[demand.name] is not TRITON and not stack.is_present(own[demand.name]):
                unmet[owner.layer].append((demand, None))
        elif not package or not allows(demand.requirement.specifier, package.version):
            unmet[layer_of(demand.name) or owner.layer].append((demand, package))
    for layer, gaps in unmet.items():
        evidence = [
            f"{demand}, and {f'{package.version} is' if package else 'it is not'} installed" for demand, package in gaps
        ]
        if len(evidence) > _MAX_LINES:
            evidence[_MAX_LINES - 1 :] = [f"and {len(evidence) - _MAX_LINES + 1} more"]
        wanted = dict.fromkeys(f"{demand.name}{demand.requirement.specifier}" for demand, _ in gaps)
        title = f"{gaps[0][0].owner.name} has {counted(len(gaps), 'unmet requirement')}"
        yield Finding(
            "requirement-unmet",
            "warning",
            layer,
            title,
            evidence,
            [Fix("Install what it asks for", [stack.pip.install(*wanted)])],
        )
