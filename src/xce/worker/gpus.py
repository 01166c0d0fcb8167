"""The NVIDIA cards that jobs may be given."""

import os
import re
from contextlib import suppress
from typing import Any, NamedTuple

from xce.model.config import MAX_GPUS, Gpu


class _Card(NamedTuple):
    uuid: str
    model: str
    memory: int


def probe_gpus() -> tuple[Gpu, ...]:
    """The cards that CUDA_VISIBLE_DEVICES leaves to this process. None without a driver."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return ()
    try:
        cards = [_card(pynvml, index) for index in range(pynvml.nvmlDeviceGetCount())]
        # NVML counts cards in bus order, and CUDA the fastest first. Only among equal cards do the two agree.
        by_index = None not in cards and len({card.model for card in cards if card}) == 1
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = map(str, range(len(cards))) if visible is None else map(str.strip, visible.split(","))
        found: dict[str, Gpu] = {}
        for name in names:
            card = _named(pynvml, name, cards)
            if card:
                gpu_id = str(int(name)) if by_index and name.isdecimal() else card.uuid
                found.setdefault(card.uuid, Gpu(gpu_id, card.model, card.memory))
            elif visible is not None:
                break  # as CUDA does at the first name that it does not know
        return tuple(found.values())[:MAX_GPUS]
    except pynvml.NVMLError:
        return ()
    finally:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def _named(nvml: Any, name: str, cards: list[_Card | None]) -> _Card | None:
    if name.isdecimal():
        return cards[int(name)] if int(name) < len(cards) else None
    if name.startswith("MIG-"):
        return _card(nvml, name)
    matches = [card for card in cards if card and name.startswith("GPU-") and card.uuid.startswith(name)]
    return matches[0] if len(matches) == 1 else None


def _card(nvml: Any, which: int | str) -> _Card | None:
    """None for a card that has failed or is barred to this process."""
    try:
        find = nvml.nvmlDeviceGetHandleByIndex if isinstance(which, int) else nvml.nvmlDeviceGetHandleByUUID
        handle = find(which)
        uuid, model = os.fsdecode(nvml.nvmlDeviceGetUUID(handle)), os.fsdecode(nvml.nvmlDeviceGetName(handle))
    except nvml.NVMLError:
        return None
    memory = 0
    with suppress(nvml.NVMLError):  # a card that shares the host's memory has no figure
        memory = nvml.nvmlDeviceGetMemoryInfo(handle).total
    return _Card(
        uuid, re.sub(r"[^A-Za-z0-9_]", "", model.replace("-", "_")), memory
    )  # LSF's form: NVIDIAA100_PCIE_40GB
