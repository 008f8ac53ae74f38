"""Run Triton's own language tests against Despina, and classify the results.

    python tools/conformance.py TRITON                        # the interpreter
    python tools/conformance.py TRITON --native               # the same cases, compiled for the CPU
    python tools/conformance.py TRITON --device cuda -n 8     # the GPU
    python tools/conformance.py TRITON --target sm_90 --sample 3   # CPU tensors in the PTX simulator

TRITON is a checkout of Triton 3.8. Nothing in it is changed. The exit status is 1 if any case fails for a cause other
than Triton's text or a documented extension.
"""

from __future__ import annotations

import argparse
import collections
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

SUITE = Path("python/test/unit/language")
# Starting a worker imports PyTorch and collects tens of thousands of cases.
STARTUP_SECONDS = 300

# Tests that demand an error or a warning where Despina accepts the kernel, as docs/language.md describes.
EXTENSIONS = {
    "test_min_dot_size": "dots of any size",
    "test_fp8_support": "every FP8 format on every GPU",
    "test_typeconvert_upcast": "every FP8 format on every GPU",
    "test_typeconvert_downcast": "every FP8 format on every GPU",
    "test_return_in_while": "`return` inside a loop",
    "test_err_in_unary_op": "constant expressions follow Python",
    "test_constexpr_min_error": "constant expressions follow Python",
    "test_constexpr_max_error": "constant expressions follow Python",
    "test_where_warning": "any dtype as a condition",
    "test_call": "tiles as arguments of `noinline` functions",
    "test_err_constexpr_and_do_not_specialize": "`do_not_specialize` may name a constexpr",
    "test_tensor_descriptor_reduce": "descriptor atomics on more dtypes",
    "test_num_ctas_pre_sm90": "`num_ctas` above 1 on any GPU",
    "test_pointer_arguments": "CPU tensors run on the interpreter",
}
_NO_ERROR = re.compile("DID NOT (RAISE|WARN)|assert '' != ''")
# These tests stop at Triton's IR, and have no values to check. Every test that ends in FileCheck is of this kind too.
WITHOUT_VALUES = {"test_line_info_ir_source": "cannot read files", "test_triton_reproducer_path": "assert False"}
_FILECHECK = "compiles, but its CHECK lines describe Triton's IR"
_NEEDS_CARD = re.compile(r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|requires a CUDA", re.IGNORECASE)
_NUMBER = re.compile(r"\b(0x[\da-f]+|\d+(\.\d+)?)")
CLASSES = {
    "passed": "passed",
    "text": "fail only on Triton's IR, PTX text or wording",
    "extension": "demand an error where there is a documented extension",
    "failed": "other failures",
    "skipped": "skipped",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("triton", type=Path, help="the root of a Triton checkout")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--target", help="compile for this GPU; with CPU tensors, run in the simulator")
    parser.add_argument("--native", action="store_true", help="compile every kernel for the CPU")
    parser.add_argument("--unmarked", action="store_true", help="on the interpreter, run the cases meant for GPUs too")
    parser.add_argument("--sample", type=int, metavar="N", help="run at most N cases of each test function")
    parser.add_argument("--seed", type=int, default=0, help="of the sample")
    parser.add_argument("--files", nargs="+", metavar="FILE", help="only these files of the suite")
    parser.add_argument("-k", metavar="EXPRESSION", help="only the cases that pytest's -k selects")
    parser.add_argument("--failed-in", type=Path, metavar="JSON", help="only the other failures of an earlier run")
    parser.add_argument("-n", "--workers", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=120, help="seconds for one case")
    parser.add_argument("--budget", type=float, help="seconds after which to stop and report what has run")
    parser.add_argument("--json", type=Path, default=Path("conformance.json"), help="where to write every result")
    arguments = parser.parse_args()
    if not (arguments.triton / SUITE).is_dir():
        parser.error(f"{arguments.triton} has no {SUITE}; pass the root of a Triton checkout")
    return arguments


class Worker:
    """One pytest process, and the log that it appends to."""

    def __init__(self, arguments: argparse.Namespace, folder: Path, cases: list[str] | None) -> None:
        self.cases = cases or []
        self.running: str | None = None
        self.finished = 0
        self.last_event = time.monotonic()
        own = Path(tempfile.mkdtemp(dir=folder))
        self.log, self.output = own / "log", own / "output"
        self.log.touch()
        self._read = 0
        environment = _environment(arguments) | {"CONFORMANCE_LOG": str(self.log)}
        files = arguments.files or ["."]
        if cases is not None:
            (own / "cases").write_text(json.dumps(cases))
            environment["CONFORMANCE_CASES"] = str(own / "cases")
            files = sorted({case.partition("::")[0] for case in cases})
        root = arguments.triton.resolve()
        command = [sys.executable, "-m", "despina", "run", "-m", "pytest", "-q", "--tb=short", "-c", os.devnull]
        command += ["-p", "conformance_plugin", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
        command += [f"--rootdir={root}", f"--confcutdir={root}", f"--basetemp={own / 'temporary'}"]
        command += [f"--device={arguments.device}", *(str(root / SUITE / file) for file in files)]
        if cases is None:
            command += ["--collect-only", *(["-k", arguments.k] if arguments.k else [])]
            command += ["-m", "interpreter"] if "TRITON_INTERPRET" in environment else []
        with self.output.open("w") as output:
            self.process = subprocess.Popen(command, cwd=own, env=environment, stdout=output, stderr=output)

    def events(self) -> Iterator[dict[str, Any]]:
        with self.log.open("rb") as log:
            log.seek(self._read)
            lines = [line for line in log if line.endswith(b"\n")]
        for line in lines:
            self._read += len(line)
            self.last_event = time.monotonic()
            yield json.loads(line)

    def last_output(self) -> str:
        return self.output.read_text(errors="replace")[-3000:]

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()


def _environment(arguments: argparse.Namespace) -> dict[str, str]:
    chosen_here = ("TRITON_INTERPRET", "DESPINA_TARGET")
    environment = {name: text for name, text in os.environ.items() if name not in chosen_here}
    paths = [str(Path(__file__).resolve().parent), *environment.get("PYTHONPATH", "").split(os.pathsep)]
    environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(path) for path in paths if path)
    # Some tests draw their parameters from sets, and every worker must number the cases alike.
    environment["PYTHONHASHSEED"] = "0"
    environment.setdefault("OMP_NUM_THREADS", "1")
    environment["DESPINA_CPU"] = "native" if arguments.native else "interpreter"
    if arguments.target:
        environment["DESPINA_TARGET"] = arguments.target
    elif arguments.device == "cpu" and not arguments.unmarked:
        environment["TRITON_INTERPRET"] = "1"
    return environment


def collect(arguments: argparse.Namespace, folder: Path) -> tuple[dict[str, str], dict[str, str]]:
    """The name of each case, and the cause for each file that could not be imported."""
    collector = Worker(arguments, folder, None)
    collector.process.wait()
    events = list(collector.events())
    names = next((event["cases"] for event in events if event["event"] == "collected"), None)
    if names is None:
        sys.exit(f"the suite could not be collected:\n{collector.last_output()}")
    return names, {event["file"]: event["cause"] for event in events if event["event"] == "uncollected"}


def function_of(case: str) -> str:
    return case.partition("#")[0]


def choose(cases: list[str], arguments: argparse.Namespace) -> list[str]:
    if arguments.failed_in:
        earlier = json.loads(arguments.failed_in.read_text())["cases"]
        cases = [case for case in cases if earlier.get(case, {}).get("class") == "failed"]
    if arguments.sample is None:
        return cases
    by_function = collections.defaultdict(list)
    for case in cases:
        by_function[function_of(case)].append(case)
    chosen = set()
    for function, members in by_function.items():
        generator = random.Random(f"{arguments.seed} {function}")
        chosen.update(generator.sample(members, min(arguments.sample, len(members))))
    return [case for case in cases if case in chosen]


def run(cases: list[str], arguments: argparse.Namespace, folder: Path) -> dict[str, dict[str, Any]]:
    """A worker that dies or hangs fails the case that it was running, and another takes over the rest."""
    results: dict[str, dict[str, Any]] = {}
    shares = (cases[start :: arguments.workers] for start in range(arguments.workers))
    workers = [Worker(arguments, folder, share) for share in shares if share]
    deadline = time.monotonic() + (arguments.budget or float("inf"))
    try:
        while workers and time.monotonic() < deadline:
            time.sleep(0.2)
            for worker in list(workers):
                exited = worker.process.poll() is not None
                for event in worker.events():
                    worker.running = event["case"] if event["event"] == "start" else None
                    if event.pop("event") == "end":
                        results[event.pop("case")] = event
                        worker.finished += 1
                allowed = arguments.timeout if worker.running else STARTUP_SECONDS
                if not exited and time.monotonic() - worker.last_event < allowed:
                    continue
                worker.stop()
                workers.remove(worker)
                rest = [case for case in worker.cases if case not in results]
                cause = f"the worker ended with status {worker.process.returncode}" if exited else "timed out"
                # A worker that ran nothing would do no better if it were started again.
                for case in [worker.running] if worker.running else [] if worker.finished else rest:
                    results[case] = {"outcome": "failed", "cause": cause, "detail": worker.last_output()}
                if rest := [case for case in rest if case not in results]:
                    workers.append(Worker(arguments, folder, rest))
    finally:
        for worker in workers:
            worker.stop()
    return results


def classify(case: str, result: dict[str, Any], arguments: argparse.Namespace) -> str:
    if result["outcome"] != "failed":
        return result["outcome"]
    cause, function = result["cause"], function_of(case).partition("::")[2]
    if function in EXTENSIONS and _NO_ERROR.search(cause):
        result["cause"] = EXTENSIONS[function]
        return "extension"
    if arguments.device == "cpu" and _NEEDS_CARD.search(cause):
        return "skipped"
    # A test that would run a kernel written in Triton's IR is a failure, because its values are never checked.
    return "text" if WITHOUT_VALUES.get(function, _FILECHECK) in cause else "failed"


def report(results: dict[str, dict[str, Any]], uncollected: dict[str, str], planned: int) -> None:
    counts = collections.Counter(result["class"] for result in results.values())
    for kind in ("text", "extension", "failed"):
        groups: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        for case, result in results.items():
            if result["class"] == kind:
                cause = "" if kind == "text" else _NUMBER.sub("N", result["cause"])[:160]
                groups[cause][function_of(case).partition("::")[2]] += 1
        if groups:
            print(f"\nCases that {CLASSES[kind]}:" if kind != "failed" else "\nOther failures, by cause:")
        for cause, functions in sorted(groups.items(), key=lambda group: -group[1].total()):
            listed = ", ".join(f"{function} ({count})" for function, count in functions.most_common())
            print(f"{functions.total():7}  " + (f"{cause}\n         " if cause else "") + listed)
    for file, cause in uncollected.items():
        print(f"\n{file} could not be imported: {cause}")
    print()
    for kind, label in CLASSES.items():
        print(f"{counts[kind]:7}  {label}")
    if planned > len(results):
        print(f"{planned - len(results):7}  not run within the budget")
    if judged := len(results) - counts["skipped"]:
        comparable = counts["passed"] + counts["failed"]
        print(f"\n{counts['passed'] / judged:.2%} of the {judged} cases that were not skipped pass", end="")
        print(f", and {counts['passed'] / comparable:.2%} without text and extensions" if comparable else "")


def main() -> int:
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory(prefix="conformance-") as folder:
        names, uncollected = collect(arguments, Path(folder))
        cases = choose(list(names), arguments)
        print(f"running {len(cases)} of {len(names)} cases", flush=True)
        results = run(cases, arguments, Path(folder))
    results = {case: results[case] for case in cases if case in results}
    for case, result in results.items():
        result.update({"name": names[case], "class": classify(case, result, arguments)})
    summary = {"command": sys.argv[1:], "uncollected": uncollected, "cases": results}
    arguments.json.write_text(json.dumps(summary, indent=1))
    report(results, uncollected, len(cases))
    return int(bool(uncollected) or any(result["class"] == "failed" for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
