"""The checks that run as root in the virtual machine: a user's private cluster, and then a joined node.

Every start of Python costs seconds here, so a job reports through files, and few commands are run.
"""

import json
import os
import shlex
import signal
import stat
import subprocess
import time
from pathlib import Path

TIMEOUT = 600
MB = 2**20
WORK = Path("/home/ann")
CGROUPS = Path("/sys/fs/cgroup")
IS_V2 = (CGROUPS / "cgroup.controllers").exists()  # else booted with systemd.unified_cgroup_hierarchy=0

# Reports on itself, waits for NAME.go, and then runs the rest of its arguments.
JOB = """\
name=$1; shift
{
    echo "pid=$$"; echo "shepherd=$PPID"; echo "id=$LSB_JOBID"
    echo "visible=$CUDA_VISIBLE_DEVICES"; echo "original=$CUDA_VISIBLE_DEVICES_ORIG"
    for minor in 0 1; do echo "nvidia$minor=$(cat /dev/nvidia$minor 2>&1)"; done
} > $name.draft
mv $name.draft $name.facts
until test -e $name.go; do sleep 1; done
exec "$@"
"""
HOG = "dd if=/dev/zero of=/dev/null bs=400M count=1"


def check(what, holds, seen=""):
    print(f"{time.monotonic():5.0f} s  {'ok' if holds else 'FAILED':6}  {what}")
    assert holds, seen


def until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.5)
    return value


def run(command, *, may_fail=False):
    done = subprocess.run(command, shell=True, capture_output=True, text=True, timeout=TIMEOUT)
    assert may_fail or done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
    return done.stdout


def in_login(command, **options):
    """As ann, in a login session that ends with the command."""
    return run("runuser -l ann -c " + shlex.quote(f"export PATH={os.environ['PATH']}; {command}"), **options)


def as_ann(command, **options):
    return run(f"setpriv --reuid=ann --regid=ann --init-groups env HOME={WORK} {command}", **options)


def cgroups_finding(report):
    return next(finding for finding in json.loads(report) if finding["check"] == "cgroups")


def has_ended(pid):
    return not Path(f"/proc/{pid}").exists()


class Job:
    def __init__(self, submit, name, options, command="true"):
        self.name = name
        submit(f"bsub {options} 'exec sh job.sh {name} {command}'")
        until(Path(f"{name}.facts").exists)
        self.facts = dict(line.split("=", 1) for line in Path(f"{name}.facts").read_text().splitlines())
        self.pid, self.shepherd = int(self.facts["pid"]), int(self.facts["shepherd"])

    def group(self, controller):
        lines = (line.split(":", 2) for line in Path(f"/proc/{self.pid}/cgroup").read_text().splitlines())
        if IS_V2:
            return CGROUPS / next(lines)[2][1:]
        return next(CGROUPS / names / path[1:] for _, names, path in lines if controller in names.split(","))

    def cpu_weight(self):
        return int((self.group("cpu") / ("cpu.weight" if IS_V2 else "cpu.shares")).read_text())

    def usable_gpus(self):
        """Their minor numbers. No driver is behind the devices, so one that may be opened says that it is missing."""
        answers = {minor: self.facts[f"nvidia{minor}"].rpartition(": ")[2] for minor in (0, 1)}
        assert set(answers.values()) <= {"No such device or address", "Operation not permitted"}, answers
        return [minor for minor, answer in answers.items() if answer != "Operation not permitted"]

    def finish(self):
        Path(f"{self.name}.go").touch()
        until(lambda: has_ended(self.pid))

    def result(self, ask):
        def ended():
            record = json.loads(ask(f"bjobs -o 'stat exit_reason' -json {self.facts['id']}"))["RECORDS"][0]
            return record if record["STAT"] in ("DONE", "EXIT") else None

        return until(ended)


def check_memory_limit(job, ask):
    """`job` has -M 100MB and will take 400 MB. Its shepherd is stopped meanwhile, so only the kernel can end it."""
    limit = job.group("memory") / ("memory.max" if IS_V2 else "memory.limit_in_bytes")
    check("the job's group has the memory controller", limit.exists(), limit)
    until(lambda: limit.read_text().strip() == str(110 * MB))
    launcher = int(Path(f"/proc/{job.shepherd}/stat").read_text().split()[3])
    for pid in (launcher, job.shepherd):  # a running launcher would continue its shepherd
        os.kill(pid, signal.SIGSTOP)
        until(lambda pid=pid: ") T " in Path(f"/proc/{pid}/stat").read_text())
    Path(f"{job.name}.go").touch()
    until(lambda: ") Z " in Path(f"/proc/{job.pid}/stat").read_text())
    events = limit.with_name("memory.events" if IS_V2 else "memory.oom_control").read_text()
    for pid in (job.shepherd, launcher):
        os.kill(pid, signal.SIGCONT)
    check("the kernel kills a job at its memory limit", "oom_kill 1" in events, events)
    result = job.result(ask)
    check("the job ends with TERM_MEMLIMIT", "TERM_MEMLIMIT" in result["EXIT_REASON"], result)


def check_private_cluster():
    finding = cgroups_finding(as_ann("xce doctor --json"))
    is_warned = finding["status"] == "warn" and "only sampled" in finding["detail"]
    check("without a login session, xce doctor warns that limits are only sampled", is_warned, finding)
    if not IS_V2:  # version 1 is not delegated to users
        return
    finding = cgroups_finding(in_login("xce doctor --json"))
    check("in one, it foresees that the kernel will enforce them", finding["status"] == "ok", finding)
    job = Job(in_login, "private", "-M 100MB", HOG)
    group = job.group("memory")
    in_scope = "user@1000.service" in group.parts and group.parent.match("xce-jobs-*.scope")
    check("a private cluster's job runs in a scope of the user's", in_scope, group)
    check("it is not confined", job.usable_gpus() == [0, 1] and not (group / "cpu.weight").exists(), job.facts)
    finding = cgroups_finding(as_ann("xce doctor --json"))
    check("xce doctor says that the kernel enforces limits", finding["status"] == "ok", finding)
    as_ann("xce down")
    time.sleep(15)  # systemd stops a user's own systemd 10 s after the last session
    check("the job outlives the daemon and the login", not has_ended(job.pid))
    check_memory_limit(job, in_login)
    as_ann("xce down")
    until(lambda: not group.parent.exists())
    until(lambda: not run("loginctl list-sessions --no-legend").strip())
    check("xce down leaves no scope and no session", not run("pgrep -u ann -f 'xce|^cat'", may_fail=True))


def check_joined_node():
    drop_in = Path("/etc/systemd/system/xce.service.d/stand-in.conf")
    drop_in.parent.mkdir()
    drop_in.write_text(f"[Service]\nEnvironment=PYTHONPATH={Path(__file__).with_name('stand_in')}\n")
    Path("/root/xce.toml").write_text("[hosts.head]\nslots = 8\n")
    run("cd /root; xce cluster init lab --server head=127.0.0.1 --config xce.toml; xce join head.bundle")

    first = Job(as_ann, "first", "-M 100MB -gpu num=1", HOG)
    second = Job(as_ann, "second", "-n 3 -gpu num=1")
    if IS_V2:
        group = first.group("memory")
        check("a node's job runs in a scope", group.match("system.slice/xce-jobs-*.scope/xce-*"), group)
    weights = first.cpu_weight(), second.cpu_weight()
    check("CPU weights follow the slots", weights[1] == 3 * weights[0], weights)
    for job in (first, second):
        own = 1 - int(job.facts["original"])  # the stand-in's minor numbers are in reverse order
        is_confined = job.usable_gpus() == [own] and job.facts["visible"] == "0"
        check(f"the job with GPU {job.facts['original']} can open no other, and knows it as 0", is_confined, job.facts)

    show = "systemctl show --value -p MainPID xce.service"
    before = run(show)
    run("systemctl restart xce.service")
    check("systemctl restart starts a new node", run(show) not in (before, "0\n"))
    check("the jobs go on", not has_ended(first.pid) and not has_ended(second.pid))
    check_memory_limit(first, as_ann)
    second.finish()
    result = second.result(as_ann)
    check("the other job is not harmed", result["STAT"] == "DONE", result)

    third = Job(as_ann, "third", "")
    check("a shepherd is reused", third.shepherd in (first.shepherd, second.shepherd))
    is_own = third.usable_gpus() == [] and third.cpu_weight() == weights[0]
    check("its next job has no GPU and one slot's weight", is_own, third.facts)
    third.finish()
    finding = cgroups_finding(run("xce doctor --json", may_fail=True))
    check("xce doctor says that jobs are confined", finding["status"] == "ok" and "confined" in finding["detail"])
    check("the service has not failed", run("systemctl show --value -p NRestarts xce.service") == "0\n")
    log = Path("/var/lib/xce/worker/log").read_text()
    check("the launcher has logged no trouble", log == "", log)


def main():
    print(run("systemctl --version").splitlines()[0], "on Linux", os.uname().release, "with cgroup", 1 + IS_V2)
    os.chdir(WORK)
    Path("job.sh").write_text(JOB)
    for minor in (0, 1):
        os.mknod(f"/dev/nvidia{minor}", stat.S_IFCHR | 0o644, os.makedev(195, minor))
    try:
        check_private_cluster()
        check_joined_node()
    except BaseException:
        logs = "/var/lib/xce/worker/log .local/state/xce/*/*.log .local/state/xce/*/worker/log"
        print(run(f"journalctl -n 40 | grep -v sysusers; systemd-cgls; tail {logs}", may_fail=True))
        raise
    print("All checks passed")


main()
