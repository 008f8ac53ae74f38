"""Memory dependence analysis: whether two of a program's global accesses may reach one address from different threads.

Accesses through different parameters are independent if the launcher finds their storages apart. Through one pointer,
an address is read as a number in a mixed radix, with a *digit* for each axis of the tile and each scalar that changes:

    for row in range(rows):                            digit    stride   radix
        store(out + row * pitch + iota(128),           iota     1        min(128, width)
              mask=iota(128) < width)                  row      pitch    rows

If `pitch >= min(128, width)`, which the launcher can test, equal addresses have equal digits. Then the store never
meets itself in another iteration, as `row` differs. Had the row been loaded from memory it might, but only in the same
element of the tile, and so in the same thread.

Every answer is a set of separations under which it holds, or None. Whoever relies on one adds it to the guard.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from despina.compiler.analysis.affine import AffineAccess, AffineAccesses, Limit, Polynomial, plus, times
from despina.compiler.analysis.axis_info import AxisInfoAnalysis
from despina.compiler.analysis.host_expressions import ALWAYS, Conditions, HostExpression
from despina.compiler.analysis.linear_forms import Atom
from despina.core.overlap import UNBOUNDED, Overlap, Separation, is_mixed_radix
from despina.ir import Effect, Function, Op, Value, own_effects
from despina.ir.pointers import ACCESSES, PointerOrigins
from despina.layout.bits import Bits

Separations = frozenset[Separation]
# A number, or an expression that the launcher evaluates.
_Quantity = int | str
_Product = tuple[Value, ...]


def writes_among(ops: Iterable[Op]) -> list[Op]:
    return [op for op in ops if op.name in ACCESSES and own_effects(op) & Effect.WRITES]


class _Digit(NamedTuple):
    """It takes at most `radix` values, where `conditions` hold. The launcher knows every scalar in `stride`."""

    stride: Polynomial
    radix: _Quantity
    # The bits of the element's index that it determines.
    bits: Bits = ()
    # Whether it is sure to differ between the two accesses.
    differs: bool = False
    conditions: Conditions = ALWAYS


class Dependences:
    """`overlaps` are those that the launch is known to have."""

    def __init__(self, function: Function, axis_info: AxisInfoAnalysis, overlaps: Iterable[Overlap]) -> None:
        self._function, self._axis_info, self._ranges = function, axis_info, axis_info.ranges
        self._origins = PointerOrigins(function)
        self._parameters = {value: index for index, value in enumerate(function.body.args)}
        self._same_address = {(first, second): same for first, second, same in overlaps}
        self._unordered: dict[Op, set[Op]] = {}

    @cached_property
    def _affine(self) -> AffineAccesses:
        return AffineAccesses(self._function, self._axis_info)

    def separate_storage(self, accesses: Iterable[Op], others: Iterable[Op]) -> Separations | None:
        """Under which `accesses` go through other arguments than `others` do."""
        found = set()
        for access, other in itertools.product(accesses, others):
            ours, theirs = self._origins.of(access.operands[0]), self._origins.of(other.operands[0])
            if ours is None or theirs is None:
                return None
            for first, second in map(sorted, itertools.product(ours, theirs)):
                if first == second or (first, second) in self._same_address:
                    return None
                found.add(Separation(first, second))
        return frozenset(found)

    def independent(self, earlier: Op, later: Op, loop: Op | None, owner_bits: Bits | None) -> Separations | None:
        """Under which no address is accessed by one thread in `earlier` and by another in `later`.

        With a `loop`, `later` is in a later iteration of it. `owner_bits` are the bits of an element's index that
        choose its one thread, if they choose the same for both accesses.
        """
        if loop and later in self._unordered_in(loop):
            return frozenset()
        by_storage = self.separate_storage([earlier], [later])
        first, second = self._affine.of(earlier), self._affine.of(later)
        if first is None or second is None or not self._same_tile(first, second, loop):
            return by_storage
        if by_storage is not None and first.offset != second.offset:
            return by_storage
        digits = self._digits(first, second, loop, use_limits=False)
        if digits is None:
            return by_storage
        # A thread that is alone in its element is alone in its address too, if the digits are told apart.
        proved = _is_conclusive(digits, owner_bits) and _is_constant_radix(digits)
        pair = self._parameter_pair(first.base, second.base)
        if by_storage is not None:
            test = _distance_test(pair, digits, first.element_bytes, proved) if pair else ""
            return frozenset(separation._replace(test=test) for separation in by_storage)
        if first.base is not second.base and not (pair and self._same_address.get(pair)):
            return None
        if proved or self._has_distant_tiles(digits, owner_bits):
            return frozenset()
        return self._by_launch_test(first, second, loop, owner_bits, earlier)

    def _parameter_pair(self, *pointers: Value) -> tuple[int, int] | None:
        if any(pointer not in self._parameters for pointer in pointers):
            return None
        first, second = sorted(self._parameters[pointer] for pointer in pointers)
        return first, second

    def _unordered_in(self, loop: Op) -> set[Op]:
        """The operations of a loop whose iterations, like separate programs, promise each other no order."""
        if loop not in self._unordered:
            independent = loop.name == "persistent_loop" or loop.attrs.get("independent")
            self._unordered[loop] = set(loop.walk()) if independent else set()
        return self._unordered[loop]

    def _by_launch_test(
        self, first: AffineAccess, second: AffineAccess, loop: Op | None, owner_bits: Bits | None, access: Op
    ) -> Separations | None:
        digits = _with_one_unbounded(self._digits(first, second, loop, use_limits=True) or [])
        if not digits or not _is_conclusive(digits, owner_bits):
            return None
        if _is_constant_radix(digits) and not any(digit.conditions for digit in digits):
            return frozenset()
        # A test that fails costs a second compilation, so none is made that is likely to.
        if first.offset != second.offset or not _may_be_radix(digits):
            return None
        origins = self._origins.of(access.operands[0])
        if not origins or (origins[0], origins[0]) in self._same_address:
            return None
        conditions = set[str]().union(*(digit.conditions for digit in digits))
        numbers = sorted(f"{self._evaluated(digit.stride, conditions)}, {digit.radix}" for digit in digits)
        test = " and ".join([*sorted(conditions), f"is_mixed_radix({', '.join(numbers)})"])
        return frozenset({Separation(origins[0], origins[0], test)})

    def _same_tile(self, first: AffineAccess, second: AffineAccess, loop: Op | None) -> bool:
        """Whether both lay their elements out alike, from bases that stay where they are."""
        varying = self._affine.varying(loop) if loop else set()
        fixed = varying.isdisjoint((first.base, second.base))
        return fixed and first.element_bytes == second.element_bytes and first.strides == second.strides

    def _digits(
        self, first: AffineAccess, second: AffineAccess, loop: Op | None, use_limits: bool
    ) -> list[_Digit] | None:
        """Of the distance between an element of one access and an element of the other."""
        varying = self._affine.varying(loop) if loop else set()
        ours, theirs = self._by_unknown(first.offset), self._by_unknown(second.offset)
        moving: dict[_Product, _Digit] = {}
        digits = []
        for unknown in {**ours, **theirs}:
            difference = plus(theirs.get(unknown, {}), ours.get(unknown, {}), -1)
            if not varying.isdisjoint(unknown):
                if difference:
                    return None
                moving[unknown] = self._moving_digit(unknown, ours[unknown], loop)
            elif difference and unknown:
                digits.append(_Digit(times(difference, {(): self._divisor(unknown)}), UNBOUNDED))
            elif difference:
                digits.append(_Digit(difference, 2, differs=True))
        limits = [limit for limit in first.limits if limit in second.limits] if use_limits else []
        for key, stride in first.strides.items():
            parts = self._by_unknown(stride)
            if isinstance(key, Atom) or parts.keys() - {()}:
                digits += [_Digit(part, UNBOUNDED) for part in parts.values()]
            else:
                digit = _Digit(stride, 1 << len(key), key)
                narrowed = (self._limited(digit, limit, moving, varying) for limit in limits if limit.bits == key)
                digits.append(next(filter(None, narrowed), digit))
        return digits + list(moving.values())

    def _moving_digit(self, unknown: _Product, stride: Polynomial, loop: Op | None) -> _Digit:
        counted = self._affine.counted.get(unknown[0]) if len(unknown) == 1 else None
        if counted is None:
            return _Digit(times(stride, {(): self._divisor(unknown)}), UNBOUNDED)
        conditions: set[str] = set()
        count = self._counter_range(counted, conditions)
        return _Digit(stride, count, differs=counted is loop, conditions=frozenset(conditions))

    def _counter_range(self, loop: Op, conditions: set[str]) -> _Quantity:
        step = _constant(self._affine.step_of(loop)) if loop.name == "for" else None
        if not step or step < 0:
            return UNBOUNDED
        start, stop = map(self._affine.polynomial, loop.operands[:2])
        found = self._at_most(plus(stop, start, -1))
        if found is None:
            return UNBOUNDED
        conditions |= found[1]
        length = self._evaluated(found[0], conditions)
        return (length + step - 1) // step if isinstance(length, int) else f"({length} + {step - 1}) // {step}"

    def _limited(
        self, digit: _Digit, limit: Limit, moving: dict[_Product, _Digit], varying: set[Value]
    ) -> _Digit | None:
        """An axis's digit under a mask. Where the tile moves along it in whole tiles, the two become one digit."""
        found = self._at_most(limit.bound if limit.extent is None else limit.extent)
        if found is None:
            return None
        conditions = set(found[1] | limit.conditions)
        count = self._evaluated(found[0], conditions)
        steps = {}
        for unknown, factor in self._by_unknown(plus({}, limit.bound, -1)).items():
            if not varying.isdisjoint(unknown):
                steps[unknown] = (_constant(factor) or 0) * self._divisor(unknown)
        whole_tiles = all(
            step
            and step % (1 << len(digit.bits)) == 0
            and unknown in moving
            and moving[unknown].stride == times(digit.stride, {(): step})
            for unknown, step in steps.items()
        )
        if steps and whole_tiles:
            merged = [moving.pop(unknown) for unknown in steps]
            differs = len(merged) == 1 and merged[0].differs
            return digit._replace(radix=count, differs=differs, conditions=frozenset(conditions))
        if steps and limit.extent is not None:
            return None
        count = min(count, 1 << len(digit.bits)) if isinstance(count, int) else f"min({count}, {digit.radix})"
        return digit._replace(radix=count, conditions=frozenset(conditions))

    def _at_most(self, polynomial: Polynomial) -> tuple[Polynomial, Conditions] | None:
        """The part that the launcher knows, and conditions under which the rest only subtracts from it."""
        parts, conditions = self._by_unknown(polynomial), set[str]()
        for unknown, factor in parts.items():
            if not unknown:
                continue
            signs = [self._nonnegative(scalar) for scalar in unknown]
            if (_constant(factor) or 1) > 0 or None in signs:
                return None
            conditions.update(*filter(None, signs))
        return parts.get((), {}), frozenset(conditions)

    def _nonnegative(self, scalar: Value) -> Conditions | None:
        return ALWAYS if scalar in self._affine.counted else self._ranges.at_least(scalar, 0)

    def _exact(self, scalar: Value) -> HostExpression | None:
        found = self._ranges.exact(scalar)
        return None if found is None or found.loose else found

    def _has_distant_tiles(self, digits: list[_Digit], owner_bits: Bits | None) -> bool:
        """The GCD test: the tile moves only by multiples of a constant that is longer than it."""
        axes = [digit for digit in digits if digit.bits]
        factors = [factor for digit in digits if not digit.bits for factor in digit.stride.values()]
        coarse = [*axes, _Digit({(): math.gcd(*factors)}, UNBOUNDED)] if factors else axes
        return _is_conclusive(coarse, owner_bits) and _is_constant_radix(coarse)

    def _by_unknown(self, polynomial: Polynomial) -> dict[_Product, Polynomial]:
        """Each product of scalars that the launcher cannot know, with the factor of it that it can."""
        parts: dict[_Product, Polynomial] = {}
        for scalars, coefficient in polynomial.items():
            known = tuple(scalar for scalar in scalars if self._exact(scalar))
            unknown = tuple(scalar for scalar in scalars if scalar not in known)
            parts.setdefault(unknown, {})[known] = coefficient
        return parts

    def _divisor(self, product: _Product) -> int:
        return math.prod(map(self._axis_info.proved.divisibility, product))

    def _evaluated(self, polynomial: Polynomial, conditions: set[str]) -> _Quantity:
        if (number := _constant(polynomial)) is not None:
            return number
        terms = []
        for scalars, coefficient in polynomial.items():
            bounds = [bound for scalar in scalars if (bound := self._exact(scalar))]
            conditions.update(*(bound.conditions for bound in bounds))
            factors = sorted(bound.text for bound in bounds)
            terms.append(" * ".join(factors if coefficient == 1 and factors else [str(coefficient), *factors]))
        return f"({' + '.join(sorted(terms))})"


def _constant(polynomial: Polynomial) -> int | None:
    return polynomial.get((), 0) if polynomial.keys() <= {()} else None


def _is_conclusive(digits: list[_Digit], owner_bits: Bits | None) -> bool:
    """Whether equal digits are impossible, or mean one thread."""
    determined = {bit for digit in digits for bit in digit.bits}
    return any(digit.differs for digit in digits) or (owner_bits is not None and determined.issuperset(owner_bits))


def _is_constant_radix(digits: list[_Digit]) -> bool:
    """A count that only the launcher can confirm is taken to be unbounded."""
    numbers = []
    for digit in digits:
        if (stride := _constant(digit.stride)) is None:
            return False
        numbers += [stride, digit.radix if isinstance(digit.radix, int) and not digit.conditions else UNBOUNDED]
    return is_mixed_radix(*numbers)


def _with_one_unbounded(digits: list[_Digit]) -> list[_Digit]:
    """Only the highest digit can be unbounded. Several whose strides differ by constant factors are taken as one."""
    unbounded = [digit.stride for digit in digits if digit.radix == UNBOUNDED]
    products = {scalars for stride in unbounded for scalars in stride}
    if len(unbounded) < 2 or len(products) != 1:
        return digits
    common = dict.fromkeys(products, math.gcd(*(factor for stride in unbounded for factor in stride.values())))
    return [*(digit for digit in digits if digit.radix != UNBOUNDED), _Digit(common, UNBOUNDED)]


def _may_be_radix(digits: list[_Digit]) -> bool:
    unbounded = [digit for digit in digits if digit.radix == UNBOUNDED]
    fixed = [digit for digit in digits if _constant(digit.stride) is not None and isinstance(digit.radix, int)]
    if len(unbounded) > 1 or not _is_constant_radix([digit._replace(conditions=frozenset()) for digit in fixed]):
        return False
    # A stride that is an argument is usually a row's, which columns without end would run into.
    has_pitch = any(_constant(digit.stride) is None for digit in digits)
    return not (has_pitch and unbounded and _constant(unbounded[0].stride) is not None)


def _distance_test(pair: tuple[int, int], digits: list[_Digit], element_bytes: int, in_place: bool) -> str:
    """For two parameters that are accessed at the same offsets, a test that is much quicker than that of storages."""
    reach = 1
    for digit in digits:
        stride = _constant(digit.stride)
        if stride is None or not isinstance(digit.radix, int) or digit.radix == UNBOUNDED or digit.conditions:
            return ""
        reach += abs(stride) * (digit.radix - 1)
    first, second, nbytes = f"p{pair[0]}", f"p{pair[1]}", reach * element_bytes
    return f"not -{nbytes} < {first} - {second} < {nbytes}" + (f" or {first} == {second}" if in_place else "")
