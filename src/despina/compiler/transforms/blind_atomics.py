"""Marks the relaxed atomics whose result nothing reads, such as those that sum a gradient or the parts of a split K.

Such an atomic tells its program nothing, and promises no other program an order. So it counts as a plain write: loads
of other memory may run ahead of it, and TMA may perform it.
"""

from __future__ import annotations

from despina.ir import Function
from despina.ir.rewrite import users_of


def mark_blind_atomics(function: Function) -> None:
    relaxed = [op for op in function.body.walk() if op.name == "atomic" and op.attrs["order"] == "relaxed"]
    used = set(users_of(function.body)) if relaxed else set()
    for op in relaxed:
        # An exchange may publish a flag, which another program waits for.
        if op.result not in used and op.attrs["kind"] != "exch":
            op.attrs = op.attrs | {"blind": True}
