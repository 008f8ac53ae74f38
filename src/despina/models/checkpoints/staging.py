"""A folder that appears whole or not at all."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

# A run holds this file's lock for as long as it lives, however it ends.
_LOCK = ".despina-lock"
_PARTIAL = re.compile(r"\.(.+)\.[0-9a-f]{8}\.partial")


@contextlib.contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """Gives a hidden folder to fill, which then becomes `destination`. After any failure nothing is left."""
    new_parents = [parent for parent in destination.parents if not parent.exists()]
    partial = _partial_beside(destination)
    try:
        partial.mkdir(parents=True)
        with FileLock(partial / _LOCK):
            yield partial
            # Or a power cut after the renaming could leave a whole-looking checkpoint with empty files.
            for path in (path for path in partial.iterdir() if path.name != _LOCK):
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
        (partial / _LOCK).unlink(missing_ok=True)
        if destination.exists():
            destination.rmdir()
        partial.rename(destination)
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)
        for parent in new_parents:
            with contextlib.suppress(OSError):
                parent.rmdir()
        raise


def remove_abandoned(destination: Path) -> None:
    """Removes what runs that were killed outright have left beside `destination`."""
    for folder in list(destination.parent.glob(".*.partial")):
        if not (found := _PARTIAL.fullmatch(folder.name)) or folder.is_symlink():
            continue
        # A lock that is held raises an `OSError` too.
        with contextlib.suppress(OSError):
            if folder.is_dir() and (found[1] == destination.name or (folder / _LOCK).exists()):
                with FileLock(folder / _LOCK, timeout=0):
                    pass
                # A run that has just let go of its lock must find its folder whole, or not at all.
                shutil.rmtree(folder.rename(_partial_beside(destination)))


def _partial_beside(destination: Path) -> Path:
    return destination.with_name(f".{destination.name}.{uuid.uuid4().hex[:8]}.partial")
