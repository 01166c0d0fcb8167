"""Computes a job's confinement under `confine_jobs`: its share of the CPU, and the GPUs that it may not open."""

from typing import NamedTuple

from xce.model.job import Allocation
from xce.protocol.launcher import Settings
from xce.worker.os.device_filter import Device


class Confinement(NamedTuple):
    """The cgroup settings that confine one job on this host."""

    slots: int  # the job's CPU weight is in proportion to these
    denied: frozenset[Device]


def confinement_of(allocation: Allocation, settings: Settings) -> Confinement | None:
    if not settings.confine_jobs:
        return None
    buckets = [bucket for bucket in allocation.buckets if settings.host in ("", bucket.host)]
    gpus = {gpu for bucket in buckets for gpu in bucket.gpus}
    devices = settings.gpu_devices
    denied: set[Device] = set()
    if gpus <= devices.keys():  # a GPU that only the configuration knows could be any of them
        denied = set[Device]().union(*devices.values()).difference(*(devices[gpu] for gpu in gpus))
    return Confinement(max(1, sum(bucket.slots for bucket in buckets)), frozenset(denied))


def renumbered(visible: bytes) -> bytes:
    """CUDA_VISIBLE_DEVICES for a job that can open only those GPUs, which CUDA then counts from 0. UUIDs stay."""
    names = visible.split(b",")
    if not all(name.isdigit() for name in names):
        return visible
    in_order = sorted(names, key=int)
    return b",".join(b"%d" % in_order.index(name) for name in names)
