"""Makes a failing program small, and prints it as a script."""

import pprint
import time
from pathlib import Path

from choices import Choices
from programs import generate

_MAIN = """
if __name__ == "__main__":
    despina.configure(traceback=True)
    expected = interpret_as_written(kernel, LAUNCH)
    compiled = check(kernel, LAUNCH, expected, target={target!r}, device={device!r}, disable={disable!r})
"""


def shrink(seed, kind, attempt, seconds):
    """Lowers one decision at a time, for as long as the cause stays the same. `attempt` gives a program's failure."""
    choices = Choices(seed)
    program = generate(choices, kind)
    failure = attempt(program)
    deadline, tried, improved = time.monotonic() + seconds, {repr(program)}, failure is not None
    while improved:
        improved = False
        # Whole statements go first, the latest of them first of all.
        removals = [name for name in reversed(choices.made) if "/present" in name]
        for name in sorted(removals, key=lambda name: name.count("/")) + list(choices.made):
            value = choices.made.get(name, 0)
            for lower in sorted({0, value // 2, value - 1} - {value, -1}):
                if time.monotonic() > deadline:
                    return program, failure
                simpler = Choices(seed, {**choices.overrides, name: lower})
                candidate = generate(simpler, kind)
                if repr(candidate) in tried or candidate.source.count("\n") > program.source.count("\n"):
                    continue
                tried.add(repr(candidate))
                outcome = attempt(candidate)
                if outcome and outcome.cause == failure.cause:
                    choices, program, failure, improved = simpler, candidate, outcome, True
                    break
    return program, failure


def script(program, setup, heading):
    harness = (Path(__file__).parent / "harness.py").read_text().partition("\n\n")[2]
    imports, separator, functions = harness.partition("\nTORCH_NAMES")
    launch = pprint.pformat(program.launch, width=120, sort_dicts=False)
    main = _MAIN.format(**setup._asdict()) + "    compiled.assemble()\n" * setup.assemble
    docstring = heading.replace("\\", "\\\\").replace('"""', "'''")
    return f'"""{docstring}\n"""\n\n{imports}\n\n{program.source}\n\nLAUNCH = {launch}\n{separator}{functions}\n{main}'
