"""The record of what the compiler declined, emulated or fitted, so that nothing happens silently."""

from despina.ir import Op


class Notes:
    def __init__(self) -> None:
        # (kind, text, file, line), in order and without repeats.
        self.entries: dict[tuple[str, str, str, int], None] = {}

    def add(self, kind: str, text: str, op: Op | None = None) -> None:
        where = op.location if op else None
        self.entries[kind, text, where.file if where else "", where.line if where else 0] = None
