"""What `despina explain` finds. These classes are also its JSON, field for field."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

# It changes when a field is removed or changes its meaning, and not when one is added.
JSON_VERSION = 1


@dataclass
class Owner:
    name: str
    offset: int
    size: int


@dataclass
class Memory:
    """In bytes of shared memory, or in columns of tensor memory."""

    used: int
    limit: int
    owners: list[Owner]


@dataclass
class Registers:
    """For each thread, as ptxas reports them."""

    count: int
    spill_store_bytes: int
    spill_load_bytes: int


@dataclass
class Occupancy:
    """What is resident on one SM. With no register count, `blocks` is an upper bound."""

    blocks: int
    warps: int
    most_warps: int
    limited_by: list[str]


@dataclass
class Instructions:
    """`count` is of statements in the PTX, not of executions. `group` is matrix, loads, stores, atomics or shared."""

    group: str
    name: str
    count: int


@dataclass
class Remark:
    kind: str
    text: str
    file: str = ""
    line: int = 0


@dataclass
class Failure:
    """`handled` says that the program catches it, or that an autotuner had another candidate."""

    error: str
    summary: str
    message: str
    suggestion: dict[str, Any] | None = None
    handled: bool = False


@dataclass
class Kernel:
    """One compilation. `candidate` has the settings that an autotuner chose, and `constants` the launch's own.

    `unaligned` names the pointers and integers that the compiler may not take for multiples of 16.
    """

    name: str
    file: str
    line: int
    types: dict[str, str]
    constants: dict[str, str]
    unaligned: list[str]
    candidate: dict[str, str] | None = None
    failure: Failure | None = None
    threads: int = 0
    shared_memory: Memory | None = None
    tensor_memory: Memory | None = None
    registers: Registers | None = None
    occupancy: Occupancy | None = None
    instructions: list[Instructions] = field(default_factory=list)
    notes: list[Remark] = field(default_factory=list)
    ir: str | None = None
    ptx: str | None = None

    @property
    def is_fatal(self) -> bool:
        return self.failure is not None and not self.failure.handled


@dataclass
class TargetFindings:
    """`stopped` says why the program did not reach its end, and `not_computed` why its results were left undefined."""

    target: str
    kernels: list[Kernel] = field(default_factory=list)
    stopped: str | None = None
    not_computed: str | None = None


def to_json(findings: list[TargetFindings]) -> dict[str, Any]:
    return {"version": JSON_VERSION, "targets": list(map(dataclasses.asdict, findings))}


def exit_status(findings: list[TargetFindings]) -> int:
    """1 if a kernel cannot run. Otherwise 3 if some may have gone unseen, so that CI does not pass on no evidence."""
    if any(kernel.is_fatal for target in findings for kernel in target.kernels):
        return 1
    return 3 if any(target.stopped or not target.kernels for target in findings) else 0
