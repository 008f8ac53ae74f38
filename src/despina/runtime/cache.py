"""The disk cache: one file for each entry, which appears whole or not at all.

A file holds a line with the format's version and a checksum, a line of JSON, and then any binary payload. Writers never
wait for each other: those that race write equal entries, and the last rename wins. Whatever goes wrong with the disk,
the caller only sees a miss.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import time
from typing import Any

_FORMAT = b"despina-cache-1"
_SCRATCH = "incomplete"
_ABANDONED_AFTER_SECONDS = 3600
# The packages that stand on the compiler or beside it. Any other file may shape a kernel, so a new one is hashed too.
_NOT_THE_COMPILER = ("bench", "cli", "compat", "doctor", "estimate", "explain", "models", "nn", "ops", "sim", "testing")


@functools.cache
def compiler_fingerprint() -> str:
    """A hash of the compiler's source, so that no other build's entries are ever used."""
    root, digest = os.path.dirname(os.path.dirname(__file__)), hashlib.sha256()
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__", *(_NOT_THE_COMPILER if folder == root else ())})
        for name in sorted(names):
            if name.endswith(".py"):
                with open(os.path.join(folder, name), "rb", buffering=0) as file:
                    digest.update(name.encode() + file.read())
    return digest.hexdigest()


def key_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _header(body: bytes) -> bytes:
    return _FORMAT + b" " + hashlib.sha256(body).hexdigest().encode()


def load(directory: str, name: str) -> tuple[Any, bytes] | None:
    """The fields and the payload of an entry, or None if it is missing or damaged."""
    try:
        with open(os.path.join(directory, name), "rb") as file:
            header, _, body = file.read().partition(b"\n")
    except OSError:
        return None
    if header != _header(body):
        return None
    fields, _, payload = body.partition(b"\n")
    return json.loads(fields), payload


def store(directory: str, name: str, fields: Any, payload: bytes = b"") -> None:
    body = json.dumps(fields).encode() + b"\n" + payload
    scratch = os.path.join(directory, _SCRATCH)
    partial = os.path.join(scratch, os.urandom(12).hex())
    try:
        # Entries hold code that is run, so a new cache is private to its owner.
        os.makedirs(directory, mode=0o700, exist_ok=True)
        os.makedirs(scratch, exist_ok=True)
        with open(partial, "wb") as file:
            file.write(_header(body) + b"\n" + body)
        os.replace(partial, os.path.join(directory, name))
    except OSError:
        with contextlib.suppress(OSError):
            os.remove(partial)
    _sweep(scratch)


@functools.cache
def _sweep(scratch: str) -> None:
    """Remove what killed writers left behind."""
    with contextlib.suppress(OSError), os.scandir(scratch) as entries:
        for entry in entries:
            if time.time() - entry.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                os.remove(entry.path)
