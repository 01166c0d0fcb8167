"""LSF's accounting file, lsb.acct: the numbers that it uses, and a finished job's JOB_FINISH records.

The fields are in LSF 10.1's order, up to `runTime`. As there, an unknown usage figure is -1.
"""

from collections.abc import Iterator

from xce.model.job import Job, State, Term
from xce.util.text import one_line

EXITED, DONE = 32, 64  # bits of a job's status
EXIT_INFO = {  # the numbers of LSF's termination reasons. XCE writes the first
    Term.PREEMPT: (1,),
    Term.RUNLIMIT: (5,),
    Term.DEADLINE: (6,),
    Term.PROCESSLIMIT: (7,),
    Term.OWNER: (14, 8),
    Term.ADMIN: (15, 9),
    Term.REQUEUE: (10, 11),
    Term.CPULIMIT: (12,),
    Term.MEMLIMIT: (16,),
    Term.LOST: (19,),
    Term.SWAP: (20,),
    Term.THREADLIMIT: (21,),
    Term.CWD_NOTEXIST: (25,),
    Term.ORPHAN: (27,),
    Term.PRE_EXEC_FAIL: (28,),
}

_MAX_TEXT = 4094  # characters, as in LSF. A requirement is never cut
_UNKNOWN_USAGE = " ".join(["-1"] * 16)  # what follows ru_maxrss


def finish_records(job: Job, uid: int) -> Iterator[str]:
    """Yield a line for the job, or for each array element that the record stands for."""
    before, after = _before_index(job, uid), _after_index(job)
    return (f"{before} {index} {after}\n" for index in job.indices or (0,))


def _before_index(job: Job, uid: int) -> str:
    spec, request, program, run, usage = job.spec, job.spec.request, job.spec.program, job.run, job.usage
    hosts = run.allocation.tasks_by_host() if run else {}
    least, most = request.tasks or (1, 1)
    return _line(
        '"JOB_FINISH" "10.1"',
        int(job.outcome.ended if job.outcome else job.submitted),
        job.id,
        uid,
        0,  # options
        _processors(job) if run else least,
        *(int(time or 0) for time in (job.submitted, spec.begin, spec.deadline, run and run.started)),
        *map(_text, (request.user, request.queue)),
        _quoted(_requirement(job)),
        *map(_text, (spec.dependency, program.pre_exec, spec.from_host, program.cwd or program.submit_dir)),
        *map(_text, (program.stdin, program.stdout, program.stderr, f"{int(job.submitted)}.{job.id}")),
        len(request.hosts),
        *map(_text, request.hosts),
        len(hosts),
        *(_text(f"{tasks}*{host}" if tasks > 1 else host) for host, tasks in hosts.items()),
        DONE if job.state is State.DONE else EXITED,
        "1.00",  # hostFactor
        _text(spec.name),
        _text(program.command),
        # XCE measures user and system time together.
        f"{usage.cpu_time:.6f} 0.000000 {usage.peak_mem // 1024}" if usage else "-1.000000 -1.000000 -1",
        _UNKNOWN_USAGE,
        *map(_text, (spec.notify_address, request.project)),
        _wait_status(job),
        max(most, _processors(job)),
        _text(program.login_shell),
        '""',  # timeEvent
    )


def _after_index(job: Job) -> str:
    spec, request, run, usage, outcome = job.spec, job.spec.request, job.run, job.usage, job.outcome
    return _line(
        *((usage.peak_mem // 1024, usage.peak_swap // 1024) if usage else (0, 0)),
        '"" ""',  # the spool files
        _text(request.advance_reservation),
        '"" 0 ""',  # sla, exceptMask, additionalInfo
        EXIT_INFO[outcome.term][0] if outcome and outcome.term else 0,
        '"" -1 "" ""',  # warningAction, warningTimePeriod, chargedSAAP, licenseProject
        *map(_text, (request.application, spec.program.post_exec)),
        request.run_estimate or -1,
        *map(_text, (spec.job_group, spec.requeue_exit_values)),
        '0 "" 0 ""',  # options2, resizeNotifyCmd, lastResizeTime, rsvId
        _text(spec.description),
        "0 0",  # no submitEXT and no hostRusage
        request.run_limit or -1,
        0,  # options3
        usage.avg_mem // 1024 if usage else 0,
        _quoted((run and run.allocation.requirement) or "select[type == any]"),
        '"" -1 "" -1 0 "" 0 0',  # other clusters, the flow, and the times for dynamic hosts
        _text(spec.program.outdir),
        round(job.run_time(outcome.ended)) if outcome else 0,
    )


def _processors(job: Job) -> int:
    """A sweep has the mean of its slots over time, since readers multiply this number by the time from start to end."""
    if job.run and job.progress and job.outcome and (ran := job.outcome.ended - job.run.started) > 0:
        return max(1, round(job.progress.slot_seconds / ran))
    return job.run.allocation.tasks if job.run else 0


def _requirement(job: Job) -> str:
    """The job's own -R, or the merged requirement if it had several, or -gpu."""
    request = job.spec.request
    is_merged = len(request.requirements) > 1 or request.gpu
    return job.run.allocation.requirement if job.run and is_merged else " ".join(request.requirements)


def _wait_status(job: Job) -> int:
    outcome = job.outcome
    if outcome is None or job.state is State.DONE:
        return 0
    return outcome.signal or (outcome.exit_code or 0) << 8


def _text(value: str | bytes | None) -> str:
    return _quoted(value and value[:_MAX_TEXT])


def _quoted(value: str | bytes | None) -> str:
    """A quote is doubled. A line break becomes a semicolon, as in LSF, since XDMoD reads a line at a time."""
    return '"' + one_line(value).replace('"', '""') + '"' if value else '""'


def _line(*fields: object) -> str:
    return " ".join(map(str, fields))
