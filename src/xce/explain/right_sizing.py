"""Explains right-sizing: a better memory request, and what has become of a lowered reservation."""

import shlex
from collections.abc import Iterator

from msgspec.structs import replace

from xce.core import Queries
from xce.explain.explanation import BetterMemory
from xce.explain.relaxations import bmod_options, with_less_memory
from xce.model.job import WAITING, Job
from xce.util.text import counted, size


def better_memory(queries: Queries, job: Job, is_privileged: bool) -> BetterMemory | None:
    """The smaller request that similar jobs justify. A started job whose reservation was lowered has a note instead."""
    advice = queries.memory_advice(job)
    if advice is None or (job.run and advice.is_applied):
        return None
    asked, better, command = size(advice.asked, 1), size(advice.better, 1), ""
    basis = f"{counted(advice.jobs, 'similar job')} peaked at {size(advice.peak, 1)} or less"
    if advice.is_applied:
        text = f"It will reserve {better} of the {asked} of memory that it asks for, since {basis}. Its limit stays."
    elif job.state in WAITING:
        text = f"It asks for {asked} of memory, but {basis}. {advice.rusage} would do."
        request = replace(job.spec.request, mem_reservation=None)
        options = bmod_options(request, with_less_memory(request, queries.inspector.terms(request), advice.amount))
        command = shlex.join(["bmod", *options, job.label]) if is_privileged else ""
    else:
        text = f"It asked for {asked} of memory, but {basis}. Next time, {advice.rusage} would do."
    return BetterMemory(advice.asked, advice.better, advice.rusage, advice.is_applied, text, command)


def notes(job: Job) -> Iterator[str]:
    run = job.run
    if run and run.asked_mem:
        predicted, asked = size(run.predicted_mem, 1), size(run.asked_mem, 1)
        yield f"Right-sizing lowered its reservation from {asked} to {predicted}; bsub -keepmem prevents that."
        if run.allocation.memory > run.predicted_mem:
            yield f"It outgrew that, so its reservation grew to {size(run.allocation.memory, 1)}."
