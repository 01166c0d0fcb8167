"""Chooses a host's GPUs for a job. A GPU is never shared between jobs.

`gmodel` is matched word by word, because the driver says `Tesla V100-SXM2-32GB`, LSF says `TeslaV100_SXM2_32GB`, and
users write `TeslaV100` or `V100`.
"""

import math
import re
from collections.abc import Callable
from functools import cache
from itertools import accumulate

import numpy as np

from xce.config.schema import Gpu, Host
from xce.core.scheduler.request.filters import Rate
from xce.core.scheduler.resources.hosts import Counts, HostTable, Mask
from xce.core.scheduler.resources.ledger import GPU_BITS, Ledger
from xce.model.reasons import Code
from xce.resreq import format_amount
from xce.resreq.names import GPUS
from xce.resreq.tree import Usage

# LSF drops the spaces from a name, so these words are recognised where nothing separates them.
_BRANDS = "nvidia|tesla|geforce|quadro|titan|rtx|gtx|amd|radeon|instinct"
_VARIANTS = r"pcie|sxm[0-9]?|nvl|hbm[0-9]e?|(?:141|[0-9]{2})gb|(?<=[0-9])(?:ti|super|ada)"
_SEPARATOR = re.compile(rf"[^a-z0-9]+|({_BRANDS}|{_VARIANTS})")
_VENDORS = frozenset({"nvidia", "tesla", "amd"})  # a site's own name for a card may leave them out


def model_matches(wanted: str, model: str) -> bool:
    """Whether every word of `wanted` is a whole word of `model`: `A10` is not `A100`, nor `A10G`."""
    asked, words = _words(wanted), _words(model)
    if _VENDORS.isdisjoint(words):
        asked = [word for word in asked if word not in _VENDORS] or asked
    fused = "".join(asked)
    return set(asked) <= set(words) or any(fused in accumulate(words[start:]) for start in range(len(words)))


def _words(name: str) -> list[str]:
    return [word for word in _SEPARATOR.split(name.lower()) if word]


def _is_suitable(gpu: Gpu, usage: Usage) -> bool:
    if not usage.gpu_model:
        return gpu.memory >= (usage.gpu_memory or 0)
    nominal = math.ceil(gpu.memory / 2**30) * 2**30  # a V100-16G reports 16,160 MB
    return model_matches(usage.gpu_model, gpu.model) and nominal >= (usage.gpu_memory or 0)


class Gpus:
    """The `Supply` of GPUs that have the model and memory that a term asks for."""

    code = Code.GPU
    subject = GPUS

    def __init__(self, table: HostTable, usage: Usage, rate: Rate) -> None:
        self._hosts, self._usage, self.rate = table.hosts, usage, rate
        self._suitable: Counts = table.derived((GPUS, usage.gpu_model, usage.gpu_memory), np.int64, self._reader)

    def _reader(self) -> Callable[[Host], int]:
        bits = cache(self._suitable_bits)
        return lambda host: bits(host.gpus)

    def _suitable_bits(self, gpus: tuple[Gpu, ...]) -> int:
        return sum(1 << bit for bit, gpu in enumerate(gpus) if _is_suitable(gpu, self._usage))

    def _free_bits(self, ledger: Ledger, host: int) -> int:
        return ledger.free[GPU_BITS][host] & self._suitable.item(host)

    def room(self, ledger: Ledger, host: int, is_first_host: bool) -> int:
        return self.rate.room(self._free_bits(ledger, host).bit_count(), is_first_host)

    def rooms(self, ledger: Ledger, is_first_host: bool) -> Counts:
        return self.rate.rooms(
            np.bitwise_count(ledger.vector(GPU_BITS) & self._suitable).astype(np.int64), is_first_host
        )

    def has_room(self, ledger: Ledger, tasks: int, is_first_host: bool) -> Mask:
        return self.rate.has_room(np.bitwise_count(ledger.vector(GPU_BITS) & self._suitable), tasks, is_first_host)

    def wanted(self, tasks: int, is_first_host: bool) -> str:
        usage, count = self._usage, self.rate.total(tasks, is_first_host=is_first_host)
        model = f"{usage.gpu_model} " if usage.gpu_model else ""
        memory = f" with {format_amount('mem', usage.gpu_memory)}" if usage.gpu_memory else ""
        return f"{count} {model}GPU{'s' * (count != 1)}{memory}"

    def free(self, ledger: Ledger, host: int) -> tuple[int, str]:
        count = self._free_bits(ledger, host).bit_count()
        return count, str(count)

    def choose(self, ledger: Ledger, host: int, tasks: int, is_first_host: bool) -> tuple[str, ...]:
        """The ids of the smallest suitable free GPUs, which leaves the large ones for jobs that need them."""
        gpus, free = self._hosts[host].gpus, self._free_bits(ledger, host)
        bits = sorted((bit for bit in range(len(gpus)) if free >> bit & 1), key=lambda bit: gpus[bit].memory)
        return tuple(gpus[bit].id for bit in sorted(bits[: self.rate.total(tasks, is_first_host=is_first_host)]))
