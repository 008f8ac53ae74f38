"""What would fit, for a kernel that does not: a search over its tile sizes in which every answer has been lowered.

Nothing here changes what is launched. A block size decides the grid and can decide results, so only the caller may.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from despina.core.errors import DespinaError, OutOfResources
from despina.language.arguments import ConstantArgument, DescriptorArgument

if TYPE_CHECKING:
    from despina.runtime.variant import Variant

# New values by name: of a constexpr, of a launch option, or of "descriptor.block_shape".
Changes = dict[str, Any]

_BLOCK_SHAPE = ".block_shape"
_OPTIONS = ("num_warps", "num_stages")
# Halving BLOCK_N keeps a kernel's meaning and halving HEAD_DIM does not. Only their names tell them apart.
_TILE_NAME = re.compile(r"block|blk|tile|chunk|step|^b_?[a-z]{1,2}$", re.IGNORECASE)
_DEPTH_NAME = re.compile(r"stages", re.IGNORECASE)
_SMALLEST_DOT = 16
_MAX_WARPS = 32
_MAX_LOWERINGS = 40
_MAX_SHAPE_GUESSES = 64


def find_fit(variant: Variant, lower: Callable[[Variant], object]) -> Changes | None:
    """Changes with which `lower` accepts the variant, or None if a short search finds none."""
    compile_options = variant.options.compile
    # A strict launch is also refused for its depth, which would hide whether the tiles fit.
    lenient = variant._replace(options=variant.options._replace(compile=compile_options._replace(strict=False)))
    search = _Search(lenient, lower)
    changes = search.descend(named_like_tiles=True)
    if changes is None:
        changes = search.descend(named_like_tiles=False)
    if changes is None or not compile_options.strict:
        return changes or None
    strict = _Search(variant, lower)
    return next((deeper for depths in _depths(variant) if strict.demand(deeper := changes | depths) == 0), None)


def changed(variant: Variant, changes: Changes) -> Variant:
    """A constexpr with the name of a launch option is that option too, so one change may apply to both."""
    arguments = []
    for name, argument in zip(variant.kernel.arg_names, variant.arguments):
        if isinstance(argument, ConstantArgument) and name in changes:
            argument = ConstantArgument(changes[name])
        elif isinstance(argument, DescriptorArgument) and name + _BLOCK_SHAPE in changes:
            argument = argument._replace(block_shape=changes[name + _BLOCK_SHAPE])
        arguments.append(argument)
    options = variant.options.compile._replace(**{name: changes[name] for name in _OPTIONS if name in changes})
    return variant._replace(arguments=tuple(arguments), options=variant.options._replace(compile=options))


def _integers(variant: Variant) -> dict[str, int]:
    return {
        name: argument.value
        for name, argument in zip(variant.kernel.arg_names, variant.arguments)
        if isinstance(argument, ConstantArgument) and argument.constexpr and type(argument.value) is int
    }


def _block_shapes(variant: Variant) -> dict[str, tuple[int, ...]]:
    named = zip(variant.kernel.arg_names, variant.arguments)
    return {name + _BLOCK_SHAPE: each.block_shape for name, each in named if isinstance(each, DescriptorArgument)}


def _depths(variant: Variant) -> Iterator[Changes]:
    """No change of depth, and then ever shallower pipelines. A loop may take its own depth from a constexpr."""
    depths = {name: value for name, value in _integers(variant).items() if _DEPTH_NAME.search(name)}
    if variant.options.compile.num_stages:
        depths["num_stages"] = variant.options.compile.num_stages
    for ceiling in range(max(depths.values(), default=1), 0, -1):
        yield {name: ceiling for name, depth in depths.items() if depth > ceiling}


class _Search:
    def __init__(self, variant: Variant, lower: Callable[[Variant], object]) -> None:
        self._variant, self._lower = variant, lower
        self._demands: dict[frozenset[tuple[str, Any]], float] = {}

    def demand(self, changes: Changes) -> float:
        """0 if the kernel fits, else its need as a multiple of the limit. Infinite if it is invalid, or untried."""
        key = frozenset(changes.items())
        if key not in self._demands and len(self._demands) < _MAX_LOWERINGS:
            try:
                self._lower(changed(self._variant, changes))
                self._demands[key] = 0
            except OutOfResources as error:
                self._demands[key] = error.required / error.limit
            except DespinaError:
                self._demands[key] = math.inf
        return self._demands.get(key, math.inf)

    def descend(self, named_like_tiles: bool) -> Changes | None:
        """Takes the first step that fits or halves the need, or else the one that saves most, while any saves."""
        changes: Changes = {}
        while self.demand(changes):
            best = changes
            for step in self._steps(changes, named_like_tiles):
                if self.demand(step) == 0:
                    return step
                best = min(best, step, key=self.demand)
                if self.demand(best) <= self.demand(changes) / 2:
                    break
            if best is changes:
                return None
            changes = best
        return changes

    def _steps(self, changes: Changes, named_like_tiles: bool) -> Iterator[Changes]:
        variant = changed(self._variant, changes)
        sizes = {
            name: size
            for name, size in _integers(variant).items()
            if size & (size - 1) == 0 and name not in _OPTIONS and not _DEPTH_NAME.search(name)
            if (size > 1 if _TILE_NAME.search(name) else size > _SMALLEST_DOT and not named_like_tiles)
        }
        for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
            yield from self._with_descriptors(changes | {name: sizes[name] // 2}, sizes[name])
        # A kernel may read its tile sizes from its descriptors alone.
        extents = {extent for shape in _block_shapes(variant).values() for extent in shape}
        for extent in sorted(extents - set(sizes.values()), reverse=True):
            if extent > _SMALLEST_DOT:
                yield from self._with_descriptors(changes, extent)
        # Buffers that share bytes shrink the total only together.
        if large := {name: size // 2 for name, size in sizes.items() if size == max(sizes.values())}:
            yield from self._with_descriptors(changes | large, max(sizes.values()))
        if not changes:
            warps = variant.options.compile.num_warps
            for count in (2 * warps, warps // 2):
                if 1 <= count <= _MAX_WARPS and self.demand({"num_warps": count}) == 0:
                    yield {"num_warps": count}

    def _with_descriptors(self, changes: Changes, extent: int) -> Iterator[Changes]:
        """Also halves the fewest descriptor axes of this extent with which the kernel's shapes agree, if any do.

        Halving none comes last: a constexpr that is only a loop's step compiles alone, and yet must match its blocks.
        """
        shapes = _block_shapes(changed(self._variant, changes))
        axes = [(name, axis) for name, shape in shapes.items() for axis, size in enumerate(shape) if size == extent]
        subsets = (subset for count in range(1, len(axes) + 1) for subset in itertools.combinations(axes, count))
        for subset in (*itertools.islice(subsets, _MAX_SHAPE_GUESSES), ()):
            step = changes | {
                name: tuple(size // 2 if (name, axis) in subset else size for axis, size in enumerate(shapes[name]))
                for name, _ in subset
            }
            try:
                changed(self._variant, step).build_ir()
            except DespinaError:
                continue
            yield step
            return
