"""`triton.runtime.cache`. Other projects keep files of their own through it; Despina's kernels are never put here."""

from __future__ import annotations

import base64
import contextlib
import json
import os
from typing import Any

from despina.compat import knobs
from despina.runtime.cache import compiler_fingerprint


def triton_key() -> str:
    """PyTorch keys its own caches on this, so they never mix Triton's kernels with Despina's."""
    return f"despina-{compiler_fingerprint()}"


def base32(key: str) -> str:
    return base64.b32encode(bytes.fromhex(key)).decode().rstrip("=")


class FileCacheManager:
    """The files of one key, in a folder of their own."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        self.key = key
        root = knobs.cache.dump_dir if dump else knobs.cache.override_dir if override else knobs.cache.dir
        self.cache_dir = os.path.join(root, key)
        self.lock_path = os.path.join(self.cache_dir, "lock")
        os.makedirs(self.cache_dir, exist_ok=True)

    def _make_path(self, filename: str) -> str:
        return os.path.join(self.cache_dir, filename)

    def has_file(self, filename: str) -> bool:
        return os.path.exists(self._make_path(filename))

    def get_file(self, filename: str) -> str | None:
        return self._make_path(filename) if self.has_file(filename) else None

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        path = self._make_path(filename)
        partial = f"{path}.{os.urandom(8).hex()}"
        with open(partial, "wb") as file:
            file.write(data if isinstance(data, bytes) else str(data).encode())
        os.replace(partial, path)
        return path

    def put_group(self, filename: str, group: dict[str, str]) -> str:
        return self.put(json.dumps({"child_paths": group}), f"__grp__{filename}")

    def get_group(self, filename: str) -> dict[str, str] | None:
        with contextlib.suppress(OSError, ValueError, KeyError), open(self._make_path(f"__grp__{filename}")) as file:
            return {name: path for name, path in json.load(file)["child_paths"].items() if os.path.exists(path)}
        return None


def get_cache_manager(key: str) -> FileCacheManager:
    manager: FileCacheManager = (knobs.cache.manager_class or FileCacheManager)(base32(key))
    return manager
