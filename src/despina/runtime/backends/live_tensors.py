"""Every CPU tensor of the process. A kernel that follows a table of addresses may reach any of them."""

from __future__ import annotations

import contextlib
import gc
import sys
import threading
import weakref
from typing import Any


class _Frozen:
    """The tensors that `gc.freeze()` has hidden from `gc.get_objects()`.

    This object is made after them, so the collector lists it until the program freezes again.
    """

    def __init__(self, tensors: list[Any]) -> None:
        self.references = [weakref.ref(tensor) for tensor in tensors]


_frozen: _Frozen | None = None
_lock = threading.Lock()


def live_tensor_regions() -> list[tuple[str, int, int]]:
    """The name, address and size of each storage."""
    torch = sys.modules.get("torch")
    if torch is None:
        return []
    regions = set()
    with _lock, torch._C.DisableTorchFunction():
        for tensor in _tensors(torch):
            # Sparse tensors and wrapper subclasses have no memory of their own, and refuse to give an address.
            with contextlib.suppress(RuntimeError):
                if tensor.is_cpu and (storage := tensor.untyped_storage()).device.type == "cpu":
                    regions.add(("a tensor that is not an argument", storage.data_ptr(), storage.nbytes()))
    return sorted(regions)


def _tensors(torch: Any) -> list[Any]:
    global _frozen
    listed = gc.get_objects()
    # No tensor can have been frozen unless PyTorch itself was.
    witness = _frozen or torch
    if not any(item is witness for item in listed):
        # Python lists frozen objects only once they are thawed. Freezing them again takes newer objects along, so
        # this is done once for each of the program's own calls, and with no garbage about.
        del listed
        gc.collect()
        gc.unfreeze()
        try:
            tensors = _among(gc.get_objects(), torch)
        finally:
            gc.freeze()
        _frozen = _Frozen(tensors)
        return tensors
    hidden = [reference() for reference in _frozen.references] if _frozen else []
    return _among([*listed, *hidden], torch)


def _among(objects: list[Any], torch: Any) -> list[Any]:
    # `isinstance` would ask each object for its `__class__`, which wakes lazy modules and proxies.
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, torch.Tensor)}
    return [item for item in objects if type(item) in kinds]
