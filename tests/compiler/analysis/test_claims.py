"""Each analysis alone: what it claims of a random program is true of the values that the interpreter computes.

An analysis that claims nothing is never wrong, so each test also counts the claims that it could check.
"""

import numpy as np

from despina.compiler.analysis.addresses import Addresses
from despina.compiler.analysis.axis_info import AxisInfoAnalysis
from despina.compiler.analysis.linear_forms import LinearForms, evaluate
from despina.compiler.analysis.masks import bounds_of, throughout, unclamped_address
from despina.compiler.analysis.ranges import RangeAnalysis
from despina.compiler.lowered import NARROW_REACH
from despina.core import dtypes
from despina.ir.rewrite import Rewriter
from despina.layout.bits import apply

SHAPE = (4, 8)


def tiles_of(program):
    return [op.result for op in program.body.ops if op.result.shape == SHAPE]


def test_every_element_lies_in_its_range(programs):
    tight = failed_guards = 0
    for program in programs(150):
        program.expression(4)
        values, ranges = tiles_of(program), RangeAnalysis(program.function)
        claims = [(ranges[value], ranges.at_least(value, 0), ranges.exact(value)) for value in values]
        for launch, results in program.launches(values):
            for ((low, high), natural, exact), found in zip(claims, results):
                if launch.meets(low.conditions):
                    assert found.min() >= (low.least if low.loose else launch.evaluate(low.text)), (low, launch)
                if launch.meets(high.conditions):
                    assert found.max() <= (high.most if high.loose else launch.evaluate(high.text)), (high, launch)
                    tight += not high.loose
                failed_guards += not launch.meets(high.conditions)
                assert not launch.meets(natural) or found.min() >= 0
                if exact and launch.meets(exact.conditions):
                    assert (found == launch.evaluate(exact.text)).all()
    assert tight > 1000 and failed_guards > 30


def check_axis(info, found, axis, dtype):
    """`found` has the tile's axes last."""
    lines = np.moveaxis(found, axis - 2, -1)
    equal = lines.reshape(-1, info.constancy)
    assert (equal == equal[:, :1]).all()
    runs = lines.reshape(-1, info.contiguity)
    assert not (runs[:, 0] % info.divisibility).any()
    assert not ((runs - runs[:, :1] - np.arange(info.contiguity)) % 2 ** min(dtype.bits, 32)).any()
    assert (np.diff(lines.reshape(-1, info.aligned_run)) == 1).all()


def test_axis_info_holds_where_what_it_assumed_does(programs):
    runs = assumptions = 0
    for program in programs(150):
        program.builder.emit("cmp", program.expression(3), program.uniform(), relation="lt")
        divisor = program.builder.const(4, dtypes.int32, SHAPE)
        program.builder.emit(program.random.choice(["div", "rem"]), program.ramp(), divisor)
        values, analysis = tiles_of(program), AxisInfoAnalysis(program.function, may_assume=True)
        claims = [(analysis[value], analysis.assumed(value)) for value in values]
        claims += [(analysis.proved[value], frozenset()) for value in values]
        for launch, results in program.launches(values, count=4):
            for (axes, conditions), found, value in zip(claims, [*results, *results], values * 2):
                assumptions += bool(conditions)
                for axis, info in enumerate(axes if launch.meets(conditions) else ()):
                    check_axis(info, found, axis, value.dtype)
                    runs += info.contiguity > 1
    assert runs > 1000 and assumptions > 30


def spelled_out(program, form):
    """The values that a form is made of, and a function from their results to its elements."""
    rewriter, builder = Rewriter(program.builder), program.builder
    atoms = [atom for atom in form if atom]
    values = [evaluate(rewriter, form.get(atom, {})) for atom in (None, *atoms)]
    for atom in atoms:
        # The atom's own elements in order, repeated to fill a tile.
        row = builder.reshape(atom.value, (1, atom.value.type.size))
        values.append(builder.reshape(builder.broadcast(row, (32 // row.shape[1], row.shape[1])), SHAPE))

    def elements(results):
        total = results[0].copy()
        for atom, stride, own in zip(atoms, results[1:], results[1 + len(atoms) :]):
            used = apply(atom.embedding, atom.value.type.size - 1)
            source = {apply(atom.embedding, index): index for index in range(atom.value.type.size)}
            indices = [source[index & used] for index in range(32)]
            total += stride * own.reshape(*own.shape[:2], 32)[..., indices].reshape(own.shape)
        return total

    return values, elements


def test_an_address_is_right_wherever_it_is_in_reach(programs):
    split = 0
    for program in programs(150):
        builder, dtype = program.builder, program.random.choice([dtypes.int32, dtypes.int32, dtypes.int64])
        index, columns = program.expression(program.random.randrange(3)), program.ramp()
        rows = builder.emit("mul", builder.cast(index, dtype, implicit=True), program.uniform(dtype))
        offsets = builder.emit("add", rows, builder.cast(columns, dtype, implicit=True))
        pointers = builder.emit("addptr", builder.broadcast(program.out, SHAPE), offsets)
        axis_info = AxisInfoAnalysis(program.function, may_assume=program.random.random() < 0.8)
        address, applies = Addresses(axis_info).address(pointers), builder.const(1, dtypes.int1)
        assert axis_info.may_assume or not address.conditions
        if program.random.random() < 0.5:
            address, predicate = unclamped_address(LinearForms(axis_info), pointers)
            applies = predicate.build(Rewriter(builder))
        parts, elements = spelled_out(program, address.offset)
        # Each int32 on its way into a wider offset must be in reach too.
        narrow = [index, columns] if dtype is dtypes.int64 else []
        for launch, (wanted, passes, *results) in program.launches([offsets, applies, *parts, *narrow]):
            in_reach = np.all([abs(found) < NARROW_REACH for found in (wanted, *results[len(parts) :])], axis=0)
            if launch.meets(address.conditions):
                assert (elements(results[: len(parts)]) == wanted)[in_reach & (passes == 1)].all(), launch
                split += any(atom and atom.is_iota for atom in address.offset) and in_reach.any()
    assert split > 100


def random_mask(program):
    mask = program.comparison()
    return program.builder.emit("and", mask, program.comparison()) if program.random.random() < 0.4 else mask


def test_a_tile_that_passes_its_predicate_is_true_throughout(programs):
    passed = missed = 0
    for program in programs(150):
        mask = random_mask(program)
        predicate = throughout(LinearForms(AxisInfoAnalysis(program.function, may_assume=False)), mask)
        if predicate is None:
            continue
        for launch, (found, passes) in program.launches([mask, predicate.build(Rewriter(program.builder))]):
            assert (found >= passes).all(), launch
            passed += passes[..., 0, 0].sum()
            missed += (found.all((2, 3)) > passes[..., 0, 0]).sum()
    assert passed > 300 and missed < passed / 10


def test_bounds_describe_their_mask(programs):
    cut = 0
    for program in programs(200):
        mask, rewriter = random_mask(program), Rewriter(program.builder)
        axis_info = AxisInfoAnalysis(program.function, may_assume=program.random.random() < 0.7)
        bounds = bounds_of(LinearForms(axis_info), mask)
        if bounds is None:
            continue
        assert axis_info.may_assume or not bounds.conditions
        tests = [bounds.applies.build(rewriter), bounds.any_kept.build(rewriter)]
        limits = [evaluate(rewriter, limit) for _, limit in bounds.limits]
        for launch, (found, applies, kept, *results) in program.launches([mask, *tests, *limits]):
            for (axis, _), limit in zip(bounds.limits, results):
                kept &= np.indices(SHAPE)[axis] < limit
            if launch.meets(bounds.conditions):
                assert (kept == found)[applies == 1].all(), launch
                cut += (kept.any((2, 3)) & ~kept.all((2, 3))).sum()
    assert cut > 30
