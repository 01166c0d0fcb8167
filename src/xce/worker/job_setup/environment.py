"""Builds a job's environment: the submitter's variables, LSF's own, and the host files."""

import os
import sys
from functools import lru_cache

from xce.model.job import Allocation, Job, Term
from xce.model.spec import JobSpec
from xce.protocol.launcher import Settings
from xce.worker.job_setup import open_mpi
from xce.worker.os.accounts import Account
from xce.worker.spool import job_directory, working_directory

MAX_HOSTS_VARIABLE = 4096  # past it LSF leaves LSB_HOSTS unset
MAX_VARIABLE = 100_000  # the kernel refuses to start a program with one past 128 KiB

# Variables that describe one job and are not always set: a job submitted by a job must not inherit them.
_NOT_INHERITED = frozenset(
    b"LSB_HOSTS LSB_MCPU_HOSTS LSB_JOBINDEX_END LSB_JOBINDEX_STEP LSB_OUTPUTFILE LSB_ERRORFILE LSB_OUTDIR "
    b"LSB_JOBFILENAME LSB_RESTART LSB_INTERACTIVE LSB_JOBGROUP LSB_BIND_CPU_LIST LSB_BIND_MEM_LIST "
    b"LSB_AFFINITY_HOSTFILE LSB_JOBEXIT_STAT LSB_JOBEXIT_INFO LSB_REMOTEJID LSB_REMOTEINDEX LS_JOBPID LSB_JOBPID "
    b"LSB_JOB_CWD LSB_JOBPEND LSB_EXIT_REQUEUE LSB_SUB_RES_REQ LSB_EXECHOSTS LSF_PM_TASKID "
    b"CUDA_VISIBLE_DEVICES_ORIG LSB_APPLICATION_NAME LSB_JOB_STARTER".split()
)
# What a job with -L still gets from its submitter: the terminal, the time zone and the scheduler's own settings.
_KEPT_AT_LOGIN = (b"TERM=", b"DISPLAY=", b"TZ=", b"LSB_", b"LSF_", b"XCE_")

PID_VARIABLES = (b"LS_JOBPID", b"LSB_JOBPID")

_EXIT_INFO = {
    Term.OWNER: b"-14 SIG_TERM_USER",
    Term.ADMIN: b"-14 SIG_TERM_USER",
    Term.RUNLIMIT: b"-18 SIG_TERM_RUNLIMIT",
    Term.DEADLINE: b"-19 SIG_TERM_DEADLINE",
    Term.PROCESSLIMIT: b"-20 SIG_TERM_PROCESSLIMIT",
    Term.REQUEUE: b"-23 SIG_KILL_REQUEUE",
    Term.CPULIMIT: b"-24 SIG_TERM_CPULIMIT",
    Term.MEMLIMIT: b"-25 SIG_TERM_MEMLIMIT",
}

# MPI launchers use LSF_BINDIR to find blaunch.
_BIN = os.path.dirname(os.fsencode(sys.executable))
_COMMANDS = {b"LSF_BINDIR": _BIN} if os.path.exists(_BIN + b"/blaunch") else {}


def job_environment(job: Job, host: str, account: Account, submitted: bytes, settings: Settings) -> dict[bytes, bytes]:
    """Build the job's environment on `host`. Variables that name files are added later, as those are opened."""
    assert job.run
    spec, index, directory = job.spec, job.index, working_directory(job)
    site = tuple(settings.environment.items())
    variables = _shared_by_elements(spec, job.run.allocation, host, account, submitted, settings.cluster, site) | {
        b"PWD": directory,
        b"LS_EXECCWD": directory,
        b"LSB_JOBID": b"%d" % job.id,
        b"LSB_JOBINDEX": b"%d" % index,
        b"LSB_BATCH_JID": b"%d%s" % (job.id, _subscript(job)),
        b"LSB_JOBNAME": job_name(job),
    }
    if spec.array is not None:
        step = next((step for _, last, step in spec.array.runs if index <= last), 1)
        variables[b"LSB_JOBINDEX_STEP"] = b"%d" % step
    if spec.program.outdir is not None:
        variables[b"LSB_OUTDIR"] = job_directory(job, spec.program.outdir)
    if job.run.requeue_exit_values:
        variables[b"LSB_EXIT_REQUEUE"] = job.run.requeue_exit_values.encode()
    if job.restarted:
        variables[b"LSB_RESTART"] = b"Y"
    return variables


@lru_cache(maxsize=1)
def _shared_by_elements(
    spec: JobSpec,
    allocation: Allocation,
    host: str,
    account: Account,
    submitted: bytes,
    cluster: str,
    site: tuple[tuple[bytes, bytes], ...],
) -> dict[bytes, bytes]:
    """The variables that are the same for the elements of an array."""
    user = spec.request.user.encode()
    tasks = b"%d" % allocation.tasks
    variables = account.defaults | _inherited(submitted) | dict(site)
    variables |= {
        b"LS_SUBCWD": spec.program.submit_dir,
        b"LSB_QUEUE": spec.request.queue.encode(),
        b"LSB_PROJECT_NAME": spec.request.project.encode(),
        b"LSB_SUB_HOST": spec.from_host.encode(),
        b"LSB_SUB_USER": user,
        b"LS_EXEC_T": b"START",
        b"LSB_EXEC_CLUSTER": cluster.encode(),
        b"LSB_JOB_EXECUSER": user,
        b"LSFUSER": user,
        b"LSB_EFFECTIVE_RSRCREQ": allocation.requirement.encode()[:MAX_VARIABLE],
        b"LSB_EXIT_PRE_ABORT": b"99",
        b"LSB_DJOB_NUMPROC": tasks,
        b"LSB_MAX_NUM_PROCESSORS": tasks,
        **_COMMANDS,
        **_placement(allocation, host),
    }
    if spec.array is not None:
        variables[b"LSB_JOBINDEX_END"] = b"%d" % spec.array.runs[-1][1]
    if spec.program.interactive:
        variables[b"LSB_INTERACTIVE"] = b"Y"
    if spec.request.application:
        variables[b"LSB_APPLICATION_NAME"] = spec.request.application.encode()
    if spec.job_group:
        variables[b"LSB_JOBGROUP"] = spec.job_group.encode()
    if spec.request.requirements:
        variables[b"LSB_SUB_RES_REQ"] = " ".join(spec.request.requirements).encode()[:MAX_VARIABLE]
    return variables


def before_login(submitted: bytes, shell: bytes, account: Account) -> bytes:
    """The environment that replaces the submitter's with -L. The login shell's start-up files add the rest."""
    kept = [entry for entry in submitted.split(b"\0") if entry.startswith(_KEPT_AT_LOGIN)]
    path = b":".join([account.defaults[b"PATH"], *_COMMANDS.values()])
    return b"\0".join([*kept, b"SHELL=" + shell, b"PATH=" + path])


def post_exec_variables(status: int, term: Term | None, *, is_requeued: bool) -> dict[bytes, bytes]:
    """The variables that tell the post-execution command how the job ended."""
    variables = {b"LSB_JOBEXIT_STAT": b"%d" % status, b"LS_EXEC_T": b"END"}
    if term:
        variables[b"LSB_JOBEXIT_INFO"] = b"SIGNAL " + _EXIT_INFO.get(term, b"-17 SIG_TERM_OTHER")
    if is_requeued:
        variables[b"LSB_JOBPEND"] = b"Y"
    return variables


def job_name(job: Job) -> bytes:
    name = job.spec.name.encode() or job.spec.program.command
    return name[:4094].replace(b"\0", b"") + _subscript(job)


@lru_cache(maxsize=1)
def host_file(allocation: Allocation) -> bytes:
    """The content of LSB_DJOB_HOSTFILE: a line for each task, in rank order."""
    return b"".join(f"{bucket.host}\n".encode() * bucket.tasks for bucket in allocation.buckets)


@lru_cache(maxsize=1)
def affinity_file(allocation: Allocation) -> bytes:
    """The content of LSB_AFFINITY_HOSTFILE: each pinned task's host, CPUs, NUMA nodes and code for `localonly`."""
    lines = []
    for bucket in allocation.buckets:
        nodes = f" {','.join(map(str, bucket.memory_nodes))} 1" if bucket.memory_nodes else ""
        lines += [f"{bucket.host} {','.join(map(str, threads))}{nodes}\n" for threads in bucket.pinned]
    return "".join(lines).encode()


@lru_cache(maxsize=1)
def pinning(allocation: Allocation, host: str) -> tuple[frozenset[int], frozenset[int]]:
    """The hardware threads and the NUMA nodes that the job has on the host. Empty: any."""
    here = [bucket for bucket in allocation.buckets if bucket.host == host]
    threads = frozenset(thread for bucket in here for task in bucket.pinned for thread in task)
    return threads, frozenset(node for bucket in here for node in bucket.memory_nodes)


@lru_cache(maxsize=1)
def _placement(allocation: Allocation, here: str) -> dict[bytes, bytes]:
    counts = allocation.tasks_by_host()
    gpus = dict.fromkeys(gpu for bucket in allocation.buckets if bucket.host == here for gpu in bucket.gpus)
    variables = {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}
    if gpus:
        variables["CUDA_VISIBLE_DEVICES_ORIG"] = ",".join(gpus)
    if len(listed := " ".join(f"{host} {count}" for host, count in counts.items())) <= MAX_VARIABLE:
        variables["LSB_MCPU_HOSTS"] = listed
    if sum((len(host) + 1) * count for host, count in counts.items()) <= MAX_HOSTS_VARIABLE:
        hosts = " ".join(bucket.host for bucket in allocation.buckets for _ in range(bucket.tasks))
        variables["LSB_HOSTS"] = variables["LSB_EXECHOSTS"] = hosts
    for name, numbers in zip(("LSB_BIND_CPU_LIST", "LSB_BIND_MEM_LIST"), pinning(allocation, here), strict=True):
        if numbers:
            variables[name] = ",".join(map(str, sorted(numbers)))
    return {name.encode(): value.encode() for name, value in variables.items()}


@lru_cache(maxsize=1)
def _inherited(submitted: bytes) -> dict[bytes, bytes]:
    entries = (entry.partition(b"=") for entry in submitted.split(b"\0"))
    variables = {name: value for name, sign, value in entries if name and sign and name not in _NOT_INHERITED}
    return open_mpi.without_defaults(variables)


def _subscript(job: Job) -> bytes:
    return b"" if job.indices is None else b"[%d]" % job.index
