"""Whatever a compilation read may change, and the next launch runs a kernel with the new value."""

import sys
import textwrap
import threading

import numpy as np
import pytest

import despina
import despina.language as tl
from despina.core import settings
from despina.runtime import variant

PRELUDE = """
import argparse, dataclasses, enum, functools, os, types
import numpy as np
import despina
import despina.language as tl
from despina import constexpr_function, jit
import other
"""


def through_python(setup, expression):
    return f"{setup}\n@constexpr_function\ndef read(): return {expression}", "read()"


# The definitions and the kernel's expression, which gives 2; then a statement after which it gives 3.
CHANGES = {
    "nested class": ("class A:\n class B: x = 2", "A.B.x", "A.B.x = 3"),
    "inherited": ("class A: x = 2\nclass B(A): pass", "B.x", "A.x = 3"),
    "overridden": ("class A: x = 2\nclass B(A): pass", "B.x", "B.x = 3"),
    "rebound class": ("class A: x = 2\nclass B: x = 3", "A.x", "A = B"),
    "getattr": ("class A: x = 2", "getattr(A, 'x')", "A.x = 3"),
    "new attribute": ("class A: pass", "getattr(A, 'x', 2)", "A.x = 3"),
    "module": ("", "other.x", "other.x = 3"),
    "whole module": ("", "getattr(other, 'x')", "other.x = 3"),
    "lazy module": ("S = [2]\nother.__getattr__ = lambda name: [S[0]]", "other.y[0]", "S[0] = 3"),
    "inside constexpr": ("X = tl.constexpr(2)", "X", "X.value = 3"),
    "list": ("X = tl.constexpr([1, [2]])", "X[1][0]", "X.value[1][0] = 3"),
    "dictionary": ("X = tl.constexpr({'k': 2})", "X.get('k')", "X.value['k'] = 3"),
    "equal item": ("X = tl.constexpr([1])", "2 + isinstance(X[0], float)", "X.value[0] = 1.0"),
    "namespace": ("X = tl.constexpr(types.SimpleNamespace(x=2))", "X.x", "X.value.x = 3"),
    "property": ("S = 1.0\nclass A: x = property(lambda _: S + 1)\nX = tl.constexpr(A())", "X.x", "S = 2.0"),
    "method": ("class A:\n x = 2\n @classmethod\n def f(cls): return cls.x", "A.f()", "A.x = 3"),
    "enumeration": ("M = enum.IntEnum('M', 'A B C')\nclass A: m = M.B", "A.m.value", "A.m = M.C"),
    "alias": ("pick = tl.minimum", "pick(2, 3)", "pick = tl.maximum"),
    "callee": ("@jit\ndef f(): return 2\n@jit\ndef g(): return 3", "f()", "f = g"),
    "callee's source": ("@jit\ndef f(): return 2", "f()", "f._unsafe_update_src('def f(): return 3')"),
    "callee in a table": (
        "@jit\ndef f(): return 2\n@jit\ndef g(): return 3\nT = tl.constexpr([f])",
        "T[0]()",
        "T.value[0] = g",
    ),
    "shadowed": ("X = tl.constexpr(2)\n@jit\ndef f():\n if False: X = 0\n return X", "f()", "X = tl.constexpr(3)"),
    "helper": (*through_python("S = 2\ndef helper(): return S", "helper()"), "S = 3"),
    "redefined helper": (*through_python("def helper(): return 2", "helper()"), "helper = lambda: 3"),
    "reloaded helper": (*through_python("f = lambda: 2", "f()"), "f.__code__ = (lambda: 3).__code__"),
    "comprehension": (*through_python("S = 2", "[S for _ in 'a'][0]"), "S = 3"),
    "cell": (*through_python("f = (lambda s: lambda: s)(2)", "f()"), "f.__closure__[0].cell_contents = 3"),
    "partial": (*through_python("S = [2]\nf = functools.partial(sum, S)", "f()"), "S[0] = 3"),
    "set": (*through_python("S = {2}", "max(S)"), "S.add(3)"),
    "array": (*through_python("S = np.full(2000, 2)", "int(S[1000])"), "S[1000] = 3"),
    "slots": (*through_python("class A: __slots__ = ('x',)\nS = [A()]\nS[0].x = 2", "S[0].x"), "S[0].x = 3"),
    "arguments": (*through_python("S = argparse.Namespace(x=2)", "vars(S)['x']"), "S.x = 3"),
    "local import": (*through_python("def f():\n from other import x\n return x", "f()"), "other.x = 3"),
    "globals": (*through_python("S = 2", "globals()['S']"), "S = 3"),
    "getenv": (*through_python("", "int(os.getenv('STALE_TEST'))"), "os.environ['STALE_TEST'] = '3'"),
    "environ": (*through_python("", "int(os.environ['STALE_TEST'])"), "os.environ['STALE_TEST'] = '3'"),
    "file": (
        *through_python("import pathlib\nP = pathlib.Path(__file__ + '.txt')\nP.write_text('2')", "int(P.read_text())"),
        "P.write_text('3')",
    ),
    "opened file": (
        *through_python(
            "def put(x):\n with open(__file__ + '.n', 'w') as f: f.write(x)\nput('2')",
            "int(np.loadtxt(__file__ + '.n'))",
        ),
        "put('3')",
    ),
    "library's setting": (
        *through_python("np.set_printoptions(edgeitems=2)", "np.get_printoptions()['edgeitems']"),
        "np.set_printoptions(edgeitems=3)",
    ),
    "large array": (*through_python("S = np.full(70_000, 2)", "int(S[69_000])"), "S[69_000] = 3"),
    "many objects": (*through_python("S = [[2] for _ in range(11_000)]", "S[-1][0]"), "S[-1][0] = 3"),
    "many objects, read by the kernel": (
        "S = tl.constexpr([[2] for _ in range(11_000)])",
        "S[-1][0]",
        "S.value[-1][0] = 3",
    ),
}


@pytest.fixture
def define(tmp_path, monkeypatch):
    """Runs a program as a new process would, and gives its globals."""
    monkeypatch.setenv("STALE_TEST", "2")

    def run(text):
        monkeypatch.setitem(sys.modules, "other", other := type(sys)("other"))
        other.x = 2
        (path := tmp_path / "program.py").write_text(PRELUDE + textwrap.dedent(text))
        scope = {"__name__": "program", "__file__": str(path)}
        exec(compile(path.read_text(), path, "exec"), scope)
        return scope

    return run


def stored(kernel, *arguments):
    kernel[(1,)](out := np.zeros(1), *arguments)
    return out[0]


@pytest.mark.parametrize(("setup", "expression", "change"), CHANGES.values(), ids=CHANGES)
def test_a_change_is_noticed_in_this_process_and_in_the_next(define, setup, expression, change):
    text = f"{setup}\n@jit\ndef kernel(out): tl.store(out, {expression})\n"
    with despina.configure(target="sm_90"):
        program = define(text)
        kernel = program["kernel"]
        assert stored(kernel) == 2
        key, dependencies = kernel.cache_key, kernel.dependencies
        assert dependencies.unchanged()
        exec(change, program)
        assert stored(kernel) == 3
        # A repeated launch on a GPU tests this alone.
        assert not dependencies.unchanged() and kernel.cache_key != key
        program = define(text)
        exec(change, program)
        assert stored(program["kernel"]) == 3


def test_a_constant_argument_counts_by_its_state_and_not_by_its_text(define):
    program = define(
        """
        class Options:
            def __repr__(self): return "Options"
        class A: x = 2
        @jit
        def epilogue(): return A.x
        @jit
        def kernel(out, OPTIONS: tl.constexpr, F: tl.constexpr): tl.store(out, OPTIONS.x * F[0]())
        """
    )
    options, results = program["Options"](), []
    for options.x, program["A"].x in [(1, 2), (5, 2), (5, 3)]:
        results.append(stored(program["kernel"], options, (program["epilogue"],)))
    assert results == [2, 10, 15]


def test_a_class_that_is_an_argument_may_change(define):
    program = define("class A: x = 2\n@jit\ndef kernel(out, OWNER: tl.constexpr): tl.store(out, OWNER.x)")
    assert [stored(program["kernel"], program["A"]) for program["A"].x in (2, 3, 2)] == [2, 3, 2]


def test_what_does_not_reach_the_ir_compiles_nothing(define):
    program = define(
        """
        calls = []
        class A: x, unused = 2, 0
        @constexpr_function
        def read(owner):
            calls.append(1)
            return owner.x
        @jit
        def kernel(out, N: tl.constexpr):
            index = read(A) * N
            tl.store(out, index)
        """
    )
    kernel, out = program["kernel"], np.zeros(1)
    compiled = set()
    for program["index"] in range(6):
        compiled.add(kernel[(1,)](out, 1 + program["index"] % 2))
    assert len(compiled) == len(program["calls"]) == 2
    program["A"].unused = 1
    despina.configure()
    assert kernel[(1,)](out, 1) in compiled and len(kernel.device_caches[-1][0]) == 2


def test_a_kernel_that_reads_only_the_language_costs_a_launch_nothing(define):
    kernel = define("@jit\ndef kernel(out):\n for i in range(2): tl.store(out, tl.math.exp(1.0))")["kernel"]
    stored(kernel)
    assert kernel.dependencies.condition == "True"


def test_the_general_variant_is_of_the_same_program(define, monkeypatch):
    program = define("class A: x = 2\n@jit\ndef kernel(out): tl.store(out, A.x)")
    with despina.configure(target="sm_90"):
        compiled = program["kernel"][(1,)](out := np.zeros(1))
        monkeypatch.setattr(variant.Variant, "build_ir", None)
        program["A"].x = 3
        compiled.fallback()[(1,)](out)
    assert out[0] == 2


def test_the_default_precision_of_a_dot_is_in_the_key(monkeypatch):
    @despina.jit
    def square(a, c):
        at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
        tl.store(c + at, tl.dot(tl.load(a + at), tl.load(a + at)))

    a, exact = np.random.default_rng(0).standard_normal((16, 16), np.float32), []
    for precision in ("ieee", "", "ieee"):
        monkeypatch.setenv("TRITON_F32_DEFAULT", precision)
        with despina.configure(target="sm_90"):
            square[(1,)](a, c := np.empty_like(a))
        exact.append(abs(c - a.astype(float) @ a).max() < 1e-4)
    assert exact == [True, False, True]


def test_the_autotuner_chooses_again_for_a_changed_kernel(define):
    text = """
        class A: limit = int(os.environ["STALE_TEST"])
        @despina.autotune([despina.Config({"N": n}) for n in (3, 2, 1)], [], cache_results=True,
                          do_bench=lambda call, quantiles: [1.0])
        @jit
        def kernel(out, N: tl.constexpr):
            tl.static_assert(N <= A.limit)
            tl.store(out, N)
        """
    program = define(text)
    assert stored(program["kernel"]) == 2
    program["A"].limit = 1
    assert stored(program["kernel"]) == 1
    program = define(text)
    program["A"].limit = 3
    assert stored(program["kernel"]) == 3


def test_threads_may_leave_their_settings_in_any_order():
    entered, may_leave = threading.Event(), threading.Event()

    def other():
        with despina.configure(strict=True):
            entered.set()
            may_leave.wait()

    before, thread = settings.current(), threading.Thread(target=other)
    with despina.configure(debug=True):
        thread.start()
        entered.wait()
    between = settings.current()
    may_leave.set()
    thread.join()
    assert between == before._replace(strict=True) and settings.current() == before


def test_an_assertion_that_pytest_rewrote_does_not_lead_the_walk_into_pytest():
    @despina.constexpr_function
    def checked(size):
        assert size == 4
        return size

    @despina.jit
    def kernel(out):
        tl.store(out, checked(4))

    assert kernel.cache_key and len(kernel.dependencies.objects) < 100
