"""Questions for the CUDA driver, which can hang when a card is faulty."""

from __future__ import annotations

from despina.doctor.probes.interpreter import answer
from despina.runtime.gpu import cuda


def main() -> None:
    try:
        cuda.bindings()
    except Exception as error:
        answer(error=str(error), status="NO_BINDINGS")
        return
    answer(cuda=cuda.driver_version())
    try:
        cuda.call("cuInit", 0)
        answer(gpus=[_describe(cuda.get_device(index)) for index in range(cuda.device_count())])
    except Exception as error:
        answer(error=str(error), status=getattr(error, "status", "NO_DRIVER"))


def _describe(card: cuda.Device) -> dict[str, object]:
    major, minor = card.capability
    return {
        "name": card.name,
        "sm": 10 * major + minor,
        "memory": int(cuda.call("cuDeviceTotalMem", card.handle)),
        "multiprocessors": card.attribute("MULTIPROCESSOR_COUNT"),
        "shared_limit": card.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
    }
