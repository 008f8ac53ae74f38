"""The function that launches one compiled kernel on one card.

It is generated, so that a launch is one `pack_into` and one call of the driver. Each thread has a buffer that holds the
driver's launch configuration, then the parameters, then the table of their addresses that the driver reads.
"""

from __future__ import annotations

import ctypes
import functools
import math
import struct
import threading
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

from despina.compiler.hidden_parameters import in_order
from despina.compiler.lowered import MIN_PACKED_BLOCKS, LoweredKernel
from despina.core.dtypes import DType
from despina.core.floats import float_bits
from despina.core.overlap import Overlap
from despina.runtime.arguments.overlap import OverlapFinder, overlap_finder, overlap_test
from despina.runtime.arguments.parameters import (
    Conditions,
    Grid,
    checked_grid,
    is_packed_as_bits,
    packable,
    parameter_layout,
    with_inputs,
)
from despina.runtime.errors import GENERATED, ArgumentError
from despina.runtime.gpu import assertions, cuda, tensor_maps

# It takes the three sizes of the grid, the stream, the slots, and a sequence with the array behind each pointer slot.
Launch = Callable[..., None]

# CUlaunchConfig (grid, block, shared bytes, stream, attributes and their count), padded to 64 bytes.
_CONFIG = "<7I4xQQI12x"
STREAM_OFFSET = struct.calcsize("<7I4x")
# CUlaunchAttribute, with the value 1.
_ATTRIBUTE = struct.Struct("<I4xI60x")
_COOPERATIVE, _PROGRAMMATIC_STREAM_SERIALIZATION = 2, 6
_BUFFER_ALIGNMENT = 64
_REMEMBERED_MAPS = 4096


def generate(name: str, lines: Sequence[str], scope: dict[str, Any]) -> Any:
    """Run the definition of the function `name`, with `scope` as its globals."""
    exec(_compiled("\n".join(lines)), scope)
    function = scope[name]
    # Python tunes a code object to the globals that it runs with, so each function gets a copy.
    function.__code__ = function.__code__.replace()
    return function


@functools.lru_cache(maxsize=1024)
def _compiled(text: str) -> CodeType:
    return compile(text, GENERATED, "exec")


class Launcher:
    """`launch` is the generated function. `fallback` gives that of the variant for some overlaps, or a failed guard.

    `widened` takes the arrays, and gives that of the variant with 64-bit offsets if one of them is large.
    """

    def __init__(
        self,
        gpu: cuda.Device,
        function: Any,
        lowered: LoweredKernel,
        slot_types: Sequence[DType | None],
        *,
        dependent: bool,
        cooperative: bool,
        fallback: Callable[[tuple[Overlap, ...]], Launch],
        widened: Callable[[Sequence[Any]], Launch | None],
    ) -> None:
        self._gpu, self._function, self.lowered, self._fallback = gpu, function, lowered, fallback
        self._slot_types, self._widened = slot_types, widened
        self._types = [dtype for dtype in slot_types if dtype is not None]
        layout = parameter_layout(self._types, lowered)
        self._struct = struct.Struct(_CONFIG + layout.codes)
        # Where each parameter lies in a thread's buffer, the hidden ones last, and where they end.
        self.offsets = [struct.calcsize(_CONFIG) + offset for offset in layout.offsets]
        self.packed_bytes = self._struct.size
        self.conditions = Conditions(lowered) if lowered.guard or lowered.tensor_maps else None
        self._maps: dict[tuple[int, ...], tuple[bytes, ...] | None] = {}
        self._local = threading.local()
        wanted = [_COOPERATIVE] if cooperative else []
        if dependent:
            wanted.append(_PROGRAMMATIC_STREAM_SERIALIZATION)
        self._attributes = ctypes.create_string_buffer(b"".join(_ATTRIBUTE.pack(number, 1) for number in wanted))
        self._attribute_fields = (ctypes.addressof(self._attributes) if wanted else 0, len(wanted))
        self._status = assertions.watch(gpu, lowered.name, lowered.assertions) if lowered.assertions else None
        self._max_blocks = lowered.resident and lowered.resident * gpu.attribute("MULTIPROCESSOR_COUNT")
        self.launch: Launch = self._generate()

    def _generate(self) -> Launch:
        slots = [f"s{index}" for index in range(len(self._slot_types))]
        parameters = [slot for slot, dtype in zip(slots, self._slot_types) if dtype is not None]
        maps = [f"m{index}" for index in range(len(self.lowered.tensor_maps))]
        fields = [
            f"float_bits({slot}, types[{index}])" if is_packed_as_bits(dtype) else slot
            for index, (slot, dtype) in enumerate(zip(parameters, self._types))
        ]
        grid = ["x", "y", "z"]
        blocks = [f"min(x * y * z, {self._max_blocks})", "1", "1"] if self._max_blocks else [*grid]
        hidden = in_order(self.lowered.hidden_parameters, maps, self._status, grid)
        blocks.append(str(self.lowered.threads))
        if self.lowered.packing > 1:
            unpacked = ", ".join(blocks)
            blocks = [f"*(({unpacked}) if x * y * z < {2 * MIN_PACKED_BLOCKS} else blocks_for(x, y, z))"]
        config = [*blocks, 1, 1, self.lowered.shared_bytes, "stream"]
        packed = ", ".join(map(str, [*config, *self._attribute_fields, *fields, *hidden]))
        signature = ", ".join([*grid, "stream", *slots, "sources"])
        lines = [f"def launch({signature}):", "  if not (x and y and z): return"]
        lines += self._size_check(slots, parameters, signature)
        sources = [f"sources[{slots.index(parameter)}]" for parameter in parameters]
        overlap_lines, overlap_scope = overlap_test(self.lowered.separations, parameters, grid, sources)
        if self.lowered.separations:
            lines += [f"  {line}" for line in overlap_lines]
            lines.append(f"  if overlaps: return fallback(overlaps)({signature})")
        if self.conditions:
            lines += [
                f"  key = ({''.join(f'{name}, ' for name in self.conditions.select(parameters, grid))})",
                "  try: maps = remembered[key]",
                "  except KeyError: maps = encode_maps(key)",
                f"  if maps is None: return fallback(())({signature})",
                f"  [{', '.join(maps)}] = maps",
            ]
        lines += [
            "  try: buffer, config, table = local.state",
            "  except AttributeError: buffer, config, table = prepare_thread()",
            f"  try: pack_into(buffer, 0, {packed})",
            "  except (struct_error, OverflowError, TypeError):",
            f"    convert_and_pack(buffer, (x, y, z), stream, [{', '.join(parameters)}], [{', '.join(maps)}])",
            "  status, = launch_kernel(config, function, table, 0)",
            "  if status: recover(status, (x, y, z))",
        ]
        scope = {
            **self.scope(),
            "types": self._types,
            "float_bits": float_bits,
            "struct_error": struct.error,
            "pack_into": self._struct.pack_into,
            "fallback": functools.cache(self._fallback),
            "widened": self._widened,
            "blocks_for": self.lowered.blocks_for,
            **overlap_scope,
            "convert_and_pack": self.convert_and_pack,
        }
        return generate("launch", lines, scope)  # type: ignore[no-any-return]

    def scope(self) -> dict[str, Any]:
        """The globals of any generated function that launches this kernel."""
        return {
            "local": self._local,
            "remembered": self._maps,
            "function": self._function,
            "launch_kernel": cuda.bindings().cuLaunchKernelEx,
            "encode_maps": self._encode_maps,
            "prepare_thread": self._prepare_thread,
            "recover": self._recover,
        }

    @functools.cached_property
    def find_overlaps(self) -> OverlapFinder:
        return overlap_finder(self.lowered.separations, len(self._types))

    def tensor_maps(self, parameters: Sequence[Any], grid: Grid) -> tuple[bytes, ...] | None:
        """None if the guard fails."""
        return self._encode_maps(tuple(self.conditions.select(parameters, grid))) if self.conditions else ()

    def _size_check(self, slots: list[str], parameters: list[str], signature: str) -> list[str]:
        limits, shortcut = self.lowered.size_check
        if not limits:
            return []
        arrays = [(slots.index(parameters[index]), limit) for index, limit in limits]
        sizes = [f"sources[{slot}].untyped_storage().nbytes() >= {limit}" for slot, limit in arrays]
        return [
            f"  if not ({with_inputs(shortcut, parameters, 'xyz') or False}):",
            f"    try: may_be_large = {' or '.join(sizes)}",
            "    except AttributeError: may_be_large = True",
            f"    if may_be_large and (other := widened(sources)): return other({signature})",
        ]

    def _prepare_thread(self) -> tuple[memoryview, Any, int]:
        self._gpu.adopt_thread()
        table_at = self._struct.size + -self._struct.size % 8
        room = ctypes.create_string_buffer(_BUFFER_ALIGNMENT + table_at + 8 * len(self.offsets))
        skip = -ctypes.addressof(room) % _BUFFER_ALIGNMENT
        start, buffer = ctypes.addressof(room) + skip, memoryview(room).cast("B")[skip:]
        addresses = [start + offset for offset in self.offsets]
        struct.pack_into(f"<{len(addresses)}Q", buffer, table_at, *addresses)
        state = buffer, cuda.bindings().CUlaunchConfig(_ptr=start), start + table_at if addresses else 0
        self._local.state = state
        return state

    def _encode_maps(self, key: tuple[int, ...]) -> tuple[bytes, ...] | None:
        assert self.conditions is not None
        self._gpu.adopt_thread()
        if len(self._maps) >= _REMEMBERED_MAPS:
            self._maps.clear()
        maps = self._maps[key] = self.conditions.encode(key, tensor_maps.encode)
        return maps

    def convert_and_pack(
        self, buffer: memoryview, grid: Any, stream: Any, parameters: Sequence[Any], maps: Sequence[bytes]
    ) -> None:
        """For values that `struct` refuses: they are wrapped, rounded to infinity, or reported."""
        try:
            handle = int(getattr(stream, "cuda_stream", stream) or 0)
            grid = checked_grid(grid)
            blocks = (min(math.prod(grid), self._max_blocks), 1, 1) if self._max_blocks else grid
            config = (*self.lowered.blocks_for(*blocks), 1, 1, self.lowered.shared_bytes, handle)
            values = packable(parameters, self._types)
        except ArgumentError as error:
            raise ArgumentError(f"cannot launch `{self.lowered.name}`: {error}") from None
        hidden = in_order(self.lowered.hidden_parameters, maps, self._status, grid)
        self._struct.pack_into(buffer, 0, *config, *self._attribute_fields, *values, *hidden)

    def _recover(self, status: Any, grid: Any) -> None:
        driver = cuda.bindings()
        if status in (driver.CUresult.CUDA_ERROR_INVALID_CONTEXT, driver.CUresult.CUDA_ERROR_INVALID_HANDLE):
            # A framework may select a device without making its context current.
            _, config, table = self._local.state
            with self._gpu.active():
                (status,) = driver.cuLaunchKernelEx(config, self._function, table, 0)
        if status:
            assertions.raise_failures()
            raise cuda.driver_error(f"launching `{self.lowered.name}` on the grid {checked_grid(grid)}", status)
