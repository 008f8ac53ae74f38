"""Triton's tutorials 01 to 09, run unchanged with their own checks and without their benchmark sweeps."""

import contextlib
import functools
import io
import itertools
import os
import re
import sys
from types import ModuleType

import torch
from checking import sized, stand_in

# The tutorials that only print their largest difference compare FP32 values of about 1.
PRINTED_TOLERANCE = 1e-6


@contextlib.contextmanager
def printed_checks():
    """A printed mismatch is a failure."""
    output = io.StringIO()
    try:
        with contextlib.redirect_stdout(output):
            yield
    finally:
        print(output.getvalue())
    assert "\N{CROSS MARK}" not in output.getvalue(), "the tutorial printed a mismatch"
    for difference in re.findall(r"maximum difference between torch and triton is (\S+)", output.getvalue()):
        assert float(difference) <= PRINTED_TOLERANCE, f"the tutorial printed a difference of {difference}"


def execute(number, folder):
    import triton

    triton.testing.Mark.run = lambda *args, **kwargs: None
    triton.profiler = stand_in("triton.profiler", scope=lambda *labels: contextlib.nullcontext())
    stand_in("tabulate", tabulate=lambda rows, **style: "\n".join(map(str, rows)))
    (path,) = folder.glob(f"{number:02}-*.py")
    tutorial = sys.modules["tutorial"] = ModuleType("tutorial")
    tutorial.__file__ = str(path)
    with printed_checks():
        exec(compile(path.read_bytes(), str(path), "exec"), vars(tutorial))
    return tutorial


def dropout(folder):
    """This tutorial only prints, so what it says of its output is checked here."""
    tutorial = execute(4, folder)
    assert torch.equal(tutorial.output, tutorial.output2) and not torch.equal(tutorial.output, tutorial.output3)
    assert ((tutorial.output == 0) | (tutorial.output == 2 * tutorial.x)).all()
    assert torch.equal(tutorial.dropout(tutorial.x, tutorial.x_keep, 0.5), 2 * tutorial.x * tutorial.x_keep)


def attention(mode, provider, folder):
    # As under pytest, which is how the tutorial's test is meant to run.
    os.environ["PYTEST_VERSION"] = "any"
    tutorial = execute(6, folder)
    # The test's largest size is left out: its reference needs more memory than cases that share a card can have.
    sizes = sized([(1, 2, 128), (1, 48, 1024), (4, 2, 4096), (4, 48, 1024)], [(1, 2, 128)])
    for size, width in itertools.product(sizes, (64, 128)):
        tutorial.test_op(*size, width, causal=True, warp_specialize=False, mode=mode, provider=provider)


def persistent_matmul(dtype, folder):
    tutorial = execute(9, folder)
    torch.manual_seed(0)
    with printed_checks():
        tutorial.validate(32, 32, 32, dtype)
        tutorial.validate(*sized((8192, 8192, 512), (256, 256, 128)), dtype)


# The slowest come first.
CASES = {
    "tutorial-09-persistent-fp16": functools.partial(persistent_matmul, torch.float16),
    "tutorial-09-persistent-fp8": functools.partial(persistent_matmul, torch.float8_e4m3fn),
    "tutorial-06-attention-fp16": functools.partial(attention, "bwd", "triton-fp16"),
    "tutorial-06-attention-fp8": functools.partial(attention, "fwd", "triton-fp8"),
    "tutorial-01-vector-add": functools.partial(execute, 1),
    "tutorial-02-softmax": functools.partial(execute, 2),
    "tutorial-03-matmul": functools.partial(execute, 3),
    "tutorial-04-dropout": dropout,
    "tutorial-05-layer-norm": functools.partial(execute, 5),
    "tutorial-07-extern-functions": functools.partial(execute, 7),
    "tutorial-08-grouped-gemm": functools.partial(execute, 8),
}
