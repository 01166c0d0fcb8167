"""Decides which jobs are similar: reduces names and commands to their constant parts, and makes the groups' keys."""

import re
from functools import lru_cache
from hashlib import blake2b

from xce.model.job import Job
from xce.model.prediction import FROM_COMMAND, Similarity
from xce.model.spec import Request

Keys = tuple[tuple[Similarity, int], ...]

_MAX_TEXT = 512  # characters of a name, or bytes of a command, that are compared
_CACHED = 4096
_DIGEST_MASK = 2**63 - 1 - FROM_COMMAND  # SQLite's integers are signed

# Nextflow's nf-ALIGN_(sample), an index in brackets, Snakemake's align.sample=a, and UUIDs
_SUFFIX = re.compile(r"(?<=.)[(\[].*|[\s.,:;][^\s.,:;=]{1,40}=.*|[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}", re.I)
_WITH_DIGITS = re.compile(r"([\W_]?)(?<![^\W_])([^\W\d_]*\d[^\W_]*)")  # such a word, with the separator before it
_NUMBERED = re.compile(r"(?![\da-f]+$)(?:([^\W\d]{4,})\d+|([^\W\d]{2,}\d[^\W\d]{2,}))", re.I)  # bowtie2, gtf2bed
_SHORT = re.compile(r"[^\W\d_]+(?=\d+(?![^\W_]))")  # of sim12, where nothing else is left
_SEPARATORS = "_-.:,/ "

_SIZE = re.compile(r"(?<=[=<>])([0-9]{1,12}(?:\.[0-9]{1,6})?)([MGT])B?\b", re.I | re.A)

_COMMANDS = re.compile(rb"[^;&|\n]+")
_DIRECTORIES = re.compile(rb"(?<!\S)\S*/")
_LETTERS = re.compile(rb"(?<![a-zA-Z\d])[a-zA-Z]+(?![a-zA-Z\d])")
_SETUP = frozenset(b"cd set module ml source . export unset conda echo date hostname mkdir ulimit umask trap".split())
_WRAPPER = re.compile(rb"(ba|z|t?c|k)?sh|python[\d.]*|perl|ruby|Rscript|julia|java|env|time|nice|exec|mpi(run|exec)")


def name_pattern(name: str) -> str:
    """Return a job's name without its varying parts: `align` for `align_S12_2024-05-01`."""
    name = _SUFFIX.sub("", name[:_MAX_TEXT])
    if name.startswith("nf-"):  # the rest is the name of a Nextflow process, in which digits do not vary
        return name.strip(_SEPARATORS)
    pattern = _WITH_DIGITS.sub(_constant_part, name).strip(_SEPARATORS)
    return pattern or (short[0] if (short := _SHORT.match(name)) else "")


def _constant_part(word: re.Match[str]) -> str:
    numbered = _NUMBERED.fullmatch(word[2])
    return word[1] + (numbered[1] or numbered[2]) if numbered else ""


def program_name(command: bytes) -> str:
    """Return the first program that a command runs, after any `cd` or `module load`, and any interpreter."""
    for each in _COMMANDS.finditer(command[:_MAX_TEXT]):
        words = [word for word in each[0].split() if b"=" not in word]
        if words and words[0] not in _SETUP:
            names = [word.rpartition(b"/")[2] for word in words]
            programs = (name for name in names if name[:1].isalpha() and not _WRAPPER.fullmatch(name))
            program = next(programs, names[0]).decode(errors="backslashreplace")
            return name_pattern(program) or program.strip(_SEPARATORS)
    return ""


def keys_of(job: Job) -> Keys:
    """Return the keys of the job's groups, most specific first. They are digests, so that no user's text is stored."""
    spec = job.spec
    keys = _keys(spec.name[:_MAX_TEXT], spec.program.command[:_MAX_TEXT], _request_digest(spec.request))
    return ((Similarity.ARRAY, array_key(job.id)), *keys) if spec.array else keys


def array_key(job_id: int) -> int:
    return 2 * job_id  # never with `FROM_COMMAND`


@lru_cache(_CACHED)
def _request_digest(r: Request) -> int:
    # `rusage[mem=1GB]` is the same request as `rusage[mem=1024]`. Parsing it would double the cost of learning.
    requirement = _SIZE.sub(_in_megabytes, "".join(r.requirements).replace(" ", ""))
    asked = (r.application, r.tasks or (1, 1), r.host_count, requirement, r.gpu, r.run_limit, r.mem_limit)
    return _digest(ascii(asked).encode())


def _in_megabytes(size: re.Match[str]) -> str:
    return str(round(float(size[1]) * 1024 ** "MGT".index(size[2].upper())))


@lru_cache(_CACHED)
def _keys(name: str, command: bytes, request: int) -> Keys:
    keys = [(Similarity.REQUEST, request), (Similarity.USER, 0)]
    if pattern := name_pattern(name):
        named = _digest(b"name " + pattern.encode(errors="replace"))
    elif program := program_name(command):
        named = _digest(b"program " + program.encode()) | FROM_COMMAND
    else:
        named = 0
    if named:
        keys[:0] = (Similarity.NAME_AND_REQUEST, named ^ request), (Similarity.NAME, named)
    if words := _LETTERS.findall(_DIRECTORIES.sub(b"", command)):
        keys.insert(0, (Similarity.COMMAND, _digest(b" ".join(words)) ^ named ^ request | FROM_COMMAND))
    return tuple(keys)


def _digest(text: bytes) -> int:
    return int.from_bytes(blake2b(text, digest_size=8).digest()) & _DIGEST_MASK
