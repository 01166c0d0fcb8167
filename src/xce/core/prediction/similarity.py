"""Decides which jobs are similar: reduces names and commands to their constant parts, and makes the groups' keys."""

import re
from functools import lru_cache
from hashlib import blake2b

from xce.model.job import Job
from xce.model.prediction import Similarity
from xce.model.spec import Request

Keys = tuple[tuple[Similarity, int], ...]

_MAX_TEXT = 256  # characters of a name, or bytes of a command, that are compared
_CACHED = 4096
_KEY_MASK = 2**63 - 1  # SQLite's integers are signed

_TAG = re.compile(r"[(\[].*")  # Nextflow's nf-ALIGN_(sample), and a list of indices
_WILDCARDS = re.compile(r"[\s.,:;][^\s.,:;=]*=.*")  # Snakemake's align.sample=a
_UUID = re.compile(r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")
_WORD = re.compile(r"[^\W_]+")
_DIGITS = re.compile(r"\d+")
_HASH = re.compile(r"[0-9a-f]{6,}")
_WRAPPERS = re.compile(r"(?:ba|z|t?c|k)?sh|python[\d.]*|perl|ruby|Rscript|julia|java|env|time|nice|exec|mpirun|mpiexec")


def name_pattern(name: str) -> str:
    """Return a job's name without its varying parts: `align` for `align_S12_2024-05-01`."""
    name = name[:_MAX_TEXT]
    name = _UUID.sub("", _WILDCARDS.sub("", _TAG.sub("", name)) or name)
    words = _WORD.findall(name)
    constant = [word for word in words if word.isalpha()]
    if not constant:  # align12, or bowtie2_S1
        constant = [_DIGITS.sub("", word) for word in words[:1] if not _HASH.fullmatch(word)]
    return "_".join(constant)


def command_pattern(command: bytes) -> tuple[str, str]:
    """Return the program that a command runs, and the command without its directories and varying parts."""
    words = [word.rpartition("/")[2] for word in command[:_MAX_TEXT].decode(errors="replace").split()]
    programs = (word for word in words if word[:1].isalpha() and "=" not in word and not _WRAPPERS.fullmatch(word))
    program = name_pattern(next(programs, words[0] if words else ""))
    return program, " ".join([word for word in _WORD.findall(" ".join(words)) if word.isalpha()])


def display_name(job: Job) -> str:
    """Return what the job's groups are named after: its name's pattern, or else its program."""
    return name_pattern(job.spec.name) or command_pattern(job.spec.program.command)[0]


def keys_of(job: Job) -> Keys:
    """Return the keys of the job's groups, most specific first. They are digests, so that no user's text is stored."""
    spec = job.spec
    keys = _keys(spec.name[:_MAX_TEXT], spec.program.command[:_MAX_TEXT], spec.request)
    return ((Similarity.ARRAY, array_key(job.id)), *keys) if spec.array else keys


def array_key(job_id: int) -> int:
    return job_id


@lru_cache(_CACHED)
def _keys(name: str, command: bytes, request: Request) -> Keys:
    r = request
    asked = _digest(repr((r.application, r.tasks, r.host_count, r.requirements, r.gpu, r.run_limit, r.mem_limit)))
    general = ((Similarity.REQUEST, asked), (Similarity.USER, 0))
    program, pattern = command_pattern(command)
    name = name_pattern(name) or program
    if not name:
        return general
    named = _digest(f"name {name}")
    by_name = ((Similarity.NAME_AND_REQUEST, named ^ asked), (Similarity.NAME, named), *general)
    return ((Similarity.COMMAND, _digest(f"command {name} {pattern}") ^ asked), *by_name) if pattern else by_name


def _digest(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(errors="replace"), digest_size=8).digest()) & _KEY_MASK
