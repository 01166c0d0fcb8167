"""Detects NVIDIA GPUs and MIG instances through NVML, with their device numbers."""

import os
import re
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from xce.config.schema import MAX_GPUS, Gpu
from xce.worker.os.device_filter import Device
from xce.worker.os.linux import read, read_counters

_NVIDIA_MAJOR = 195  # of /dev/nvidia0 and so on
_MAJORS = "/proc/devices"
_MIG_MINORS = "/proc/driver/nvidia-caps/mig-minors"  # of the files in /dev/nvidia-caps


class _Gpu(NamedTuple):
    """A whole card or a MIG instance."""

    uuid: str
    model: str
    memory: int
    devices: tuple[Device, ...]


class _Card(NamedTuple):
    whole: _Gpu
    instances: list[_Gpu] | None  # None unless it is in MIG mode, in which CUDA cannot use it whole

    @property
    def offered(self) -> list[_Gpu]:
        return [self.whole] if self.instances is None else self.instances


def probe_gpus() -> tuple[Gpu, ...]:
    """The GPUs that CUDA_VISIBLE_DEVICES allows this process. Empty without a driver."""
    _cards.cache_clear()
    cards = _cards()
    # NVML counts cards in bus order, and CUDA the fastest first. Only among equal, whole cards do the two agree.
    all_whole = all(card and card.instances is None for card in cards)
    by_index = all_whole and len({card.whole.model for card in cards if card}) == 1
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = map(str, range(len(cards))) if visible is None else map(str.strip, visible.split(","))
    found: dict[str, Gpu] = {}
    for name in names:
        gpus = _named(name, cards)
        if gpus is None and visible is not None:
            break  # as CUDA does at the first name that it does not know
        for gpu in gpus or ():
            gpu_id = str(int(name)) if by_index and name.isdecimal() else gpu.uuid
            found.setdefault(gpu.uuid, Gpu(gpu_id, gpu.model, gpu.memory))
    return tuple(found.values())[:MAX_GPUS]


def gpu_devices() -> dict[str, tuple[Device, ...]]:
    """The devices that each GPU of the machine needs, by index and by UUID, as of the last probe."""
    devices: dict[str, tuple[Device, ...]] = {}
    for index, card in enumerate(_cards()):
        if card:
            devices |= {gpu.uuid: gpu.devices for gpu in (card.whole, *card.offered)}
            if card.instances is None:
                devices[str(index)] = card.whole.devices
    return devices


def _named(name: str, cards: list[_Card | None]) -> list[_Gpu] | None:
    if name.isdecimal():
        card = cards[int(name)] if int(name) < len(cards) else None
        return card.offered if card else None
    present = [card for card in cards if card]
    matches = [card.offered for card in present if name.startswith("GPU-") and card.whole.uuid.startswith(name)]
    if name.startswith("MIG-"):
        matches = [[gpu] for card in present for gpu in card.offered if gpu.uuid.startswith(name)]
    return matches[0] if len(matches) == 1 else None


@cache
def _cards() -> list[_Card | None]:
    """The cards in NVML's order. Cached, because starting NVML can take seconds."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        return [_card(pynvml, index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError:
        return []
    finally:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def _card(nvml: Any, index: int) -> _Card | None:
    """Describe a card. None if it has failed, or if this process may not use it."""
    try:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        whole = _describe(nvml, handle)
    except nvml.NVMLError:
        return None
    minor = None
    with suppress(nvml.NVMLError):  # under WSL a card has no device of its own
        minor = nvml.nvmlDeviceGetMinorNumber(handle)
        whole = whole._replace(devices=((_NVIDIA_MAJOR, minor),))
    try:
        mode, _pending = nvml.nvmlDeviceGetMigMode(handle)
    except nvml.NVMLError:  # the card or its driver has no MIG
        return _Card(whole, None)
    if mode != nvml.NVML_DEVICE_MIG_ENABLE:
        return _Card(whole, None)
    instances = []
    capabilities = _mig_capabilities()
    for place in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        with suppress(nvml.NVMLError):  # no instance in this place
            instance = nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, place)
            gpu_instance = f"gpu{minor}/gi{nvml.nvmlDeviceGetGpuInstanceId(instance)}"
            compute_instance = f"{gpu_instance}/ci{nvml.nvmlDeviceGetComputeInstanceId(instance)}"
            names = (f"{gpu_instance}/access", f"{compute_instance}/access")
            devices = (*whole.devices, *(capabilities[name] for name in names if name in capabilities))
            instances.append(_describe(nvml, instance)._replace(devices=devices))
    return _Card(whole, instances)


def _describe(nvml: Any, handle: Any) -> _Gpu:
    uuid, name = os.fsdecode(nvml.nvmlDeviceGetUUID(handle)), os.fsdecode(nvml.nvmlDeviceGetName(handle))
    memory = 0
    with suppress(nvml.NVMLError):  # a card that shares the host's memory has no figure
        memory = nvml.nvmlDeviceGetMemoryInfo(handle).total
    model = re.sub(r"[^A-Za-z0-9_]", "", name.replace("-", "_"))  # LSF's form: NVIDIAA100_PCIE_40GB
    return _Gpu(uuid, model, memory, ())


def _mig_capabilities() -> dict[str, Device]:
    """The device that guards each possible instance, by names such as gpu0/gi1/ci0/access."""
    with suppress(OSError):
        if major := re.search(rb"(?m)^ *(\d+) nvidia-caps$", read(_MAJORS)):
            return {name.decode(): (int(major[1]), minor) for name, minor in read_counters(_MIG_MINORS).items()}
    return {}
