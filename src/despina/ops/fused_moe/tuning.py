"""The tiles of the kernels around the experts' GEMMs, which have the planner's. These are rules of thumb."""

from __future__ import annotations

from despina.runtime.helpers import next_power_of_2

COMBINE_COLUMNS = 1024
# A program of one warp takes at least this many logits.
_LOGITS_AT_ONCE = 128
_MAX_CHUNK = 8192
_CHUNK_PER_WARP = 512


def route_tile(experts: int) -> dict[str, int]:
    padded = next_power_of_2(experts)
    return {"ROWS": max(1, _LOGITS_AT_ONCE // padded), "EXPERTS": padded, "num_warps": min(8, max(1, padded // 512))}


def sort_tile(assignments: int, experts: int) -> dict[str, int]:
    chunk = min(_MAX_CHUNK, max(128, next_power_of_2(assignments)))
    warps = max(min(chunk // 128, 4), chunk // _CHUNK_PER_WARP)
    return {"EXPERTS": max(32, next_power_of_2(experts)), "CHUNK": chunk, "num_warps": warps}
