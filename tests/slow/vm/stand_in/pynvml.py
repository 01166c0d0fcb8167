"""Stands in for NVIDIA's library. CARDS has each card's model, None if it has failed, or its MIG instances."""

from types import SimpleNamespace

CARDS = ["NVIDIA A100", "NVIDIA A100"]
NVML_DEVICE_MIG_ENABLE = 1


class NVMLError(Exception):
    pass


def nvmlInit():
    pass


def nvmlShutdown():
    pass


def nvmlDeviceGetCount():
    return len(CARDS)


def nvmlDeviceGetHandleByIndex(index):
    if CARDS[index] is None:
        raise NVMLError
    instances = CARDS[index] if isinstance(CARDS[index], dict) else None
    name = CARDS[index] if instances is None else "A"
    # Minor numbers need not follow the order of the cards.
    return SimpleNamespace(uuid=f"GPU-{index}abc", name=name, minor=len(CARDS) - 1 - index, gb=40, instances=instances)


def nvmlDeviceGetUUID(handle):
    return handle.uuid


def nvmlDeviceGetName(handle):
    return handle.name.encode()


def nvmlDeviceGetMemoryInfo(handle):
    return SimpleNamespace(total=handle.gb * 2**30)


def nvmlDeviceGetMinorNumber(handle):
    return handle.minor


def nvmlDeviceGetMigMode(handle):
    if handle.instances is None:
        raise NVMLError
    return [NVML_DEVICE_MIG_ENABLE, NVML_DEVICE_MIG_ENABLE]


def nvmlDeviceGetMaxMigDeviceCount(handle):
    return 7


def nvmlDeviceGetMigDeviceHandleByIndex(handle, index):
    if index not in handle.instances:
        raise NVMLError
    gpu_instance = handle.instances[index]
    return SimpleNamespace(uuid=f"MIG-{handle.minor}-{index}", name="A MIG 1g.5gb", gb=5, gpu_instance=gpu_instance)


def nvmlDeviceGetGpuInstanceId(handle):
    return handle.gpu_instance


def nvmlDeviceGetComputeInstanceId(handle):
    return 0
