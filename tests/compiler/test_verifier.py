"""The verifier refuses ill-formed IR, the table describes every operation, and each pass can be seen."""

import re

import numpy as np
import pytest

import despina
import despina.language as tl
from despina.compiler import pipeline
from despina.core.dtypes import PointerType, float16, float32, int1, int32
from despina.core.errors import InternalError
from despina.ir import SPECS, Builder, Function, Op, Param, Type, buffers_of, verify
from despina.ir.buffers import Boxes, Buffer, Pipeline, SharedOperand, TileBuffer
from despina.ir.mma import TCGEN05, WGMMA
from despina.ir.scheduled import in_flight
from despina.ir.schema import TupleOf

SHAPE = (64, 64)
TILES, OTHER_TILES = (TileBuffer("tiles", Type(float16, SHAPE), 1, stages=2) for _ in range(2))
PIPELINE = Pipeline("mbarriers", [TILES])
OPERAND = SharedOperand(TILES, TILES.layout, k_major=True)
TRANSFER = {"buffer": TILES, "pipeline": PIPELINE, "boxes": Boxes(0, (1, 0), SHAPE)}
DOT = {"mma": WGMMA, "a": OPERAND, "b": OPERAND}
RUNNING = Type(in_flight(float32), SHAPE)


def function_ending_with(name, operands, attrs, results):
    """The last operation is added behind the builder's back, as a pass that edits in place could add it."""
    builder = Builder(Function("kernel", [Param("data", PointerType(float16))]))
    values = {
        "slot": builder.const(0, int32),
        "pointers": builder.broadcast(builder.function.body.args[0], SHAPE),
        "mask": builder.const(True, int1, SHAPE),
        "tile": builder.const(1, float16, SHAPE),
        "sums": builder.const(1, float32, SHAPE),
    }
    values["running"] = builder.emit("acc_init", values["sums"], mma=WGMMA)
    builder.block.ops.append(Op(name, tuple(values[word] for word in operands.split()), attrs, (), results, None))
    return builder.function


@pytest.mark.parametrize(
    "operation",
    [
        ("tma_load", "slot slot slot", TRANSFER, []),
        ("consumer_release", "slot", {"pipeline": PIPELINE, "after_read": False}, []),
        ("async_dot", "running slot slot", DOT, [RUNNING]),
        ("async_dot", "running tile slot", {"mma": WGMMA, "b": OPERAND}, [RUNNING]),
        ("load", "pointers mask tile", {"volatile": True}, [Type(float16, SHAPE)]),
    ],
)
def test_well_formed_operations_pass(operation):
    assert verify(function_ending_with(*operation)) is None


@pytest.mark.parametrize(
    ("operation", "complaint"),
    [
        (("tma_load", "slot slot slot", {"colour": "red"}, []), "has no attribute `colour`"),
        (("tma_load", "slot slot slot", TRANSFER | {"boxes": 3}, []), "cannot have 3 as `boxes`"),
        (("tma_load", "slot slot slot", {"buffer": TILES}, []), "needs the attribute `pipeline`"),
        (("tma_load", "slot slot slot", TRANSFER | {"buffer": OTHER_TILES}, []), "a buffer of its pipeline"),
        (("tma_load", "slot slot", TRANSFER, []), "an int32 for each dimension"),
        (("consumer_release", "", {"pipeline": PIPELINE, "after_read": False}, []), "takes (slot)"),
        (("consumer_release", "tile", {"pipeline": PIPELINE, "after_read": False}, []), "takes [int32]"),
        (("async_dot", "running", DOT, [RUNNING]), "takes (acc a b *scales)"),
        (("async_dot", "running tile slot", {"mma": TCGEN05, "b": OPERAND}, [RUNNING]), "A from registers"),
        (("load", "pointers mask tile", {"volatle": True}, [Type(float16, SHAPE)]), "has no attribute `volatle`"),
        (("load", "pointers mask tile", {"cache": ".xy"}, [Type(float16, SHAPE)]), "cannot have '.xy'"),
        (("cast", "running", {"dtype": float16}, [Type(float16, SHAPE)]), "in flight"),
        (("permute", "running", {"order": (1, 0)}, [RUNNING]), "in flight"),
        (("mma_wait", "sums", {"mma": WGMMA, "pending": 0, "buffers": ()}, [Type(float32, SHAPE)]), "in flight"),
        (("shared_store", "sums", {"buffer": TILES}, []), "its buffer's type"),
        (("add", "tile tile", {}, [Type(float32, SHAPE)]), "should give"),
        (("persistent_loop", "", {}, []), "has 1 regions"),
        (("frobnicate", "", {}, []), "not in the operation table"),
    ],
)
def test_nonsense_is_refused(operation, complaint):
    with pytest.raises(InternalError, match=re.escape(complaint)):
        verify(function_ending_with(*operation))


@pytest.mark.parametrize("name", SPECS)
def test_an_operation_that_names_buffers_says_what_it_does_to_them(name):
    """Otherwise they would get no lifetime and no barrier. Only mbarriers, which last throughout, need neither."""
    attrs = {key: attribute.kind for key, attribute in SPECS[name].attrs.items() if key not in ("pipeline", "copied")}
    kinds = [kind.element if isinstance(kind, TupleOf) else kind for kind in attrs.values()]
    names_buffers = any(isinstance(kind, type) and issubclass(kind, (Buffer, SharedOperand)) for kind in kinds)
    assert names_buffers == (SPECS[name].buffers is not None)


def test_buffers_are_found_by_their_type():
    dot = function_ending_with("async_dot", "running slot slot", DOT, [RUNNING]).body.ops[-1]
    assert buffers_of(dot) == [TILES, TILES]


@despina.jit
def product(a, b, c, k):
    side, acc = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
    for start in range(0, k, 64):
        at = side[:, None] * k + start + side[None, :]
        acc = tl.dot(tl.load(a + at), tl.load(b + at).T, acc)
    tl.store(c + side[:, None] * 64 + side[None, :], acc)


def compile_product(**settings):
    operand = np.ones((64, 512), np.float16)
    with despina.configure(target="sm_90", **settings):
        return product.warmup(operand, operand, np.zeros((64, 64), np.float32), 512, grid=(1,))


def test_each_pass_can_be_read_and_the_last_has_the_layouts():
    listings = compile_product().asm
    passes = [name for name, _ in (*pipeline.TRANSFORMS, *pipeline.SCHEDULING, *pipeline.PLACEMENT)]
    assert re.findall(r"^# ---- ([\w-]+)", listings["passes"], re.MULTILINE) == ["front-end", *passes]
    assert "async_dot" not in listings["ttir"] and "tma_load" in listings["ttgir"]
    assert re.search(r"in_flight<fp32>\[64, 64\] \{0 9 3 4 5 \| 1 2 6 7 8 \| 10 11\} = async_dot", listings["ttgir"])


def test_a_pass_that_breaks_the_ir_is_named(monkeypatch):
    def drop_the_first_operation(function, context):
        del function.body.ops[0]

    monkeypatch.setattr(pipeline, "TRANSFORMS", (*pipeline.TRANSFORMS, ("careless", drop_the_first_operation)))
    with pytest.raises(InternalError, match=r"after the pass `careless`.*not in scope"):
        compile_product(always_compile=True, debug=True)
