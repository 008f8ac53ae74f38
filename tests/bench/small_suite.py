"""A program that checks the benchmark suite at its small sizes, under whichever compiler answers to `import triton`."""

from despina.bench.suite.cases import DEVICE
from despina.bench.suite.runner import Suite

suite = Suite(small=True)
described = suite.describe()
problems = {name: suite.measure(name)["measurement"]["problem"] for name in described["names"]}
right = sum(not problem for problem in problems.values())
print(
    problems, f"compiler: {next(iter(described['versions']))} on {DEVICE}; {right} of {len(problems)} right", sep="\n"
)
