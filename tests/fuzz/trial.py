"""One trial of one program, in a process that can be replaced if the trial crashes it or hangs."""

import linecache
import os
import re
import traceback
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from despina.core import workers

# The compiler may refuse a kernel that does not fit. That is reported, and is a failure only if it is common.
REFUSED = "refused: out of resources"
_STARTUP_SECONDS = 120


class Setup(NamedTuple):
    """Where a program runs. `target` is None for the interpreter or the card's own target, and may be "native"."""

    target: str | None
    device: str = "cpu"
    disable: tuple = ()
    assemble: bool = False

    def __str__(self):
        return self.target or ("the interpreter" if self.device == "cpu" else self.device)


class Failure(NamedTuple):
    """`cause` leaves out what varies between programs, so failures with one cause are probably one fault."""

    cause: str
    detail: str


def _describe(stage, error):
    text = str(error)
    summary = re.sub(r"\b0x\w+|[\d.]*\d", "N", re.split(r"\n|, and was given", text)[0])[:110]
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "despina" in Path(frame.filename).parts]
    place = f" [{Path(frames[-1].filename).name}: {frames[-1].name}]" if frames else ""
    trace = "".join(traceback.format_list(frames[-3:]))
    return Failure(f"{stage}{type(error).__name__}: {summary}{place}", f"{trace}{type(error).__name__}: {text}")


def _judge_assembly(assembly):
    if assembly is None:
        return Failure("there is no ptxas for this target", "")
    # Some programs hold more than a thread's registers can, whatever the compiler does.
    if messages := "\n".join(line for line in assembly.performance_messages if "insufficient register" not in line):
        return Failure(f"right, but slow: the assembler says {re.findall('C75..', messages)[0]}", messages)
    return None


def run_trial(program, setup):
    """None if the program is right."""
    import harness

    import despina

    filename, scope = "<fuzz>", {**vars(harness), "__name__": "fuzzed"}
    linecache.cache[filename] = (len(program.source), None, program.source.splitlines(keepends=True), filename)
    try:
        exec(compile(program.source, filename, "exec"), scope)
        expected = harness.interpret_as_written(scope["kernel"], program.launch)
    except Exception as error:
        return _describe("in the reference run, ", error)
    try:
        compiled = harness.check(scope["kernel"], program.launch, expected, setup.target, setup.device, setup.disable)
        if setup.target == "native":
            return next((Failure(REFUSED, note.text) for note in compiled.notes if note.kind == "declined"), None)
        if setup.assemble:
            return _judge_assembly(compiled.assemble())
    except despina.OutOfResources as error:
        return Failure(REFUSED, str(error))
    except Exception as error:
        return _describe("", error)
    return None


def _set_up(cache_dir):
    import torch

    import despina

    torch.set_num_threads(1)
    warnings.simplefilter("ignore", despina.DespinaWarning)
    despina.configure(cache_dir=cache_dir, traceback=True, verify=True)


def _watch_trial(program, setup):
    import reach

    with reach.watching() as reached:
        failure = run_trial(program, setup)
    return failure, reached


class Worker:
    """`reached` counts the programs that went through each transformation, and gave the right result."""

    def __init__(self, cache_dir, timeout):
        self.cache_dir, self.timeout = cache_dir, timeout
        path = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
        self.process = workers.Worker({"PYTHONPATH": os.pathsep.join(path)})
        self.stop = self.process.stop
        self.reached = Counter()

    def run(self, program, setup):
        if not self.process.is_running:
            self.process.call("trial:_set_up", self.cache_dir, timeout=_STARTUP_SECONDS)
        try:
            failure, reached = self.process.call("trial:_watch_trial", program, setup, timeout=self.timeout)
        except workers.WorkerTimeout as error:
            return Failure("no result in time", str(error))
        except workers.WorkerError as error:
            self.stop()
            return Failure("the process died", f"{error}\n{error.log[-2000:]}")
        self.reached.update(() if failure else reached)
        # A fault on a card spoils the context for the rest of the process.
        if failure and setup.device != "cpu" and re.search("CUDA|cuda", failure.detail):
            self.stop()
        return failure
