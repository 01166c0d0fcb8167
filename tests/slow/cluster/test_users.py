"""A cluster that root runs for several users, with real accounts."""

import base64
import json
import re
import shutil
import stat
import time
from types import SimpleNamespace

import msgspec
import pytest

from tests.slow.cluster import accounts
from tests.slow.cluster.harness import Cluster
from tests.waiting import until
from xce.client.command import COMMANDS
from xce.model.sweep import Piece
from xce.protocol.requests import REQUESTS, Access
from xce.protocol.sweeps import SweepSubmission
from xce.sim.live import LiveCopy

SECRET = "s3cr3t"
DENIED = "permission denied"
PROFILE = """
[applications.tool]
pre_exec = "echo pre $(id -un) >> $HOOKS"
job_starter = "echo starter $(id -un) >> $HOOKS;"
terminate_control = "echo terminate $(id -un) >> $HOOKS; kill $LSB_JOBPIDS; true"
post_exec = "echo post $(id -un) >> $HOOKS"
"""


@pytest.fixture(scope="module")
def world():
    with accounts.site() as site:
        lab = site.group("lab")
        ann, bob, boss = site.user("ann", lab), site.user("bob"), site.user("boss")
        hosts = "[hosts.head]\nslots = 8\n[hosts.n1]\nslots = 8\n"
        config = f'[cluster]\nadmins = ["{boss.name}"]\nkill_grace = 1\nnotify_command = ": {SECRET}"\n{hosts}'
        config += PROFILE
        (site.folder / "cluster").mkdir()
        (site.folder / "cluster").chmod(0o755)
        with Cluster(site.folder / "cluster", config=config, root_jobs=False) as cluster:
            cluster.start().add("n1").start()
            cluster.await_hosts()
            for user in (ann, bob, boss):
                user.variables |= cluster["head"].variables
            yield SimpleNamespace(site=site, cluster=cluster, lab=lab, ann=ann, bob=bob, boss=boss)


def submit(user, *words, **options):
    return re.search(r"\d+", user.run("bsub", *words, **options))[0]


def failure(user, *words, **options):
    done = user.attempt("bsub", "-K", *words, **options)
    assert done.returncode, done
    return done.stderr


@pytest.fixture
def anns(world):
    """A running job of ann's, with a secret in its script, its environment and its output."""
    ann = world.ann
    script = f'#BSUB -E ": {SECRET}"\necho {SECRET}\necho $$ $0 $LSB_DJOB_HOSTFILE $LSB_OUTPUTFILE >d; mv d facts\n'
    job = submit(ann, "-m", "n1", input=f"{script}sleep 300\n", env={"TOKEN": SECRET})
    until((facts := ann.home / "facts").exists)
    pid, *files = facts.read_text().split()
    yield SimpleNamespace(
        id=job, pid=pid, files=[*files, *map(str, world.cluster["n1"].folder.glob(f"spool/*/{job}.*"))]
    )
    facts.unlink()
    ann.attempt("bkill", job)
    ann.run("bwait", "-w", f"ended({job})")


def test_a_profiles_commands_run_on_another_host_as_the_jobs_owner(world):
    ann, log = world.ann, world.ann.home / "hooks"
    job = submit(ann, "-app", "tool", "-m", "n1", input="touch hooked\nsleep 300\n", env={"HOOKS": str(log)})
    until((ann.home / "hooked").exists)
    world.boss.run("bkill", job)
    ann.run("bwait", "-w", f"ended({job})")
    assert log.read_text().splitlines() == [f"{hook} {ann.name}" for hook in ("pre", "starter", "terminate", "post")]


def test_all_of_a_job_runs_as_its_owner(world):
    ann, note = world.ann, "grep -E '^(Uid|Gid|CapEff)' /proc/self/status >> {0}; id -Gn >> {0}"
    ann.run("tee", "task", input=note.format("task$LSF_PM_TASKID"))
    command = f"{note.format('main')}; blaunch -z 'head n1' sh task"
    wide = ("-n", "2", "-R", "span[ptile=1]", "-o", "logs/out")
    ann.run("bsub", "-K", *wide, "-E", note.format("pre"), "-Ep", note.format("post"), command)
    words = (b"sh", b"-c", f"{note.format('item')}; echo {{}} > /dev/stderr".encode())
    sweep = SweepSubmission(words, bytes(ann.home), b"", pieces=(Piece(1),))
    ann.run("bwait", "-w", f"done({int(ann.ask('sweep_submit', sweep=msgspec.to_builtins(sweep)).stdout)})")
    expected = ["Uid:", *[str(ann.uid)] * 4, "Gid:", *[str(ann.gid)] * 4, "CapEff:", "0" * 16, ann.name, world.lab]
    for name in ("main", "pre", "post", "task1", "task2", "item"):
        assert (ann.home / name).read_text().split() == expected, name
    assert {(ann.home / name).stat().st_uid for name in ("logs", "logs/out")} == {ann.uid}


def test_a_job_has_its_owners_environment_and_terminal(world):
    ann = world.ann
    variables = ann.run("bsub", "-I", "-env", "none", "env > /dev/stdout")
    assert f"HOME={ann.home}\n" in variables
    assert "PYTEST" not in variables
    assert ann.name in ann.run("bsub", "-Is", "stat -c %U $(tty) > /dev/tty")


def test_paths_are_opened_with_the_owners_rights(world):
    ann, bob, private = world.ann, world.bob, world.ann.home / "private"
    ann.run("sh", "-c", f"echo {SECRET} > private")
    for words in (("-oo", private), ("-e", private), ("-i", private), ("-cwd", ann.home), ("-outdir", ann.home / "o")):
        assert "Permission denied" in failure(bob, *words, "cat"), words
        bob.run("bsub", "-K", "-m", "head", "true")  # or two users' failures in a row would quarantine a host
    assert private.read_text() == f"{SECRET}\n"
    shared = world.site.folder / "shared"
    shared.mkdir(0o700)
    shutil.chown(shared, group=world.lab)
    shared.chmod(0o770)
    ann.run("bsub", "-K", "-cwd", shared, "-o", "out", "true")


def test_a_job_reaches_neither_its_shepherd_nor_anothers_job(world, anns):
    group = "/sys/fs/cgroup/memory$(sed -n 's/.*:memory://p' /proc/self/cgroup)"
    probes = ["kill -0 $PPID", "cat /proc/$PPID/environ", f"kill -0 {anns.pid}", f"cat /proc/{anns.pid}/environ"]
    probes += [f"test -w {group}/memory.limit_in_bytes", f"test -w {group}", f"test -w {group}/../tasks"]
    probes += [f"cat {path}" for path in anns.files]
    script = "".join(f"{probe} >/dev/null 2>&1 && echo {number}\n" for number, probe in enumerate(probes))
    for user, allowed in ((world.bob, []), (world.ann, [2, 3, 7, 8, 9])):
        user.run("bsub", "-K", "-m", "n1", "-M", "200", "-o", "/dev/null", input=f"exec > allowed\n{script}true\n")
        assert list(map(int, (user.home / "allowed").read_text().split())) == allowed


def test_a_nodes_folder_shows_users_only_its_settings(world, anns):
    found = set()
    for host in world.cluster.hosts.values():
        for path in host.folder.rglob("*"):
            mode = path.lstat().st_mode
            is_reached = all(folder.stat().st_mode & stat.S_IXOTH for folder in path.parents)
            sockets = (host.node.socket, host.folder / "daemon.sock.controller")  # the second only gives metrics
            is_public = path in sockets or path.is_relative_to(host.node.conf_dir) or path.is_symlink()
            if is_reached and not is_public and mode & 0o066:
                found.add(path.name)
                assert not mode & 0o022, path
    certificates = {"ca.pem", "node.pem", "server.pem", "trusted.pem"}
    assert found <= {"node.toml", "node.log", "plan.json", "xce.service", *certificates}


def test_every_command_keeps_a_job_from_others(world, anns):
    job, bob = anns.id, world.bob
    waiting = submit(world.ann, "-H", f"echo {SECRET}")
    world.ann.run("bsub", "-K", "-o", "/dev/null", f"echo {SECRET}")  # for bacct
    world.ann.run("bgadd", "/anns")
    year = time.localtime().tm_year + 2
    window = ("-m", "n1", "-b", f"{year}:1:1:0:00", "-e", f"{year}:1:1:1:00")
    world.boss.run("brsvadd", "-N", "later", "-n", "1", "-u", world.ann.name, *window)
    refused = {
        "brsvadd": ("-s", *window),
        "brsvmod": ("-e", "+10", "later"),
        "brsvdel": ("later",),
        "bgmod": ("-L", "0", "/anns"),
        "bgdel": ("/anns",),
        **dict.fromkeys(("bkill", "bstop", "brequeue", "bpeek", "battach"), (job,)),
        **dict.fromkeys(("bresume", "btop", "bbot"), (waiting,)),
        "bmod": ("-Z", "true", waiting),
        "bswitch": ("normal", job),
        "brun": ("-m", "n1", waiting),
        **dict.fromkeys(("bpost", "bstatus"), ("-d", "text", job)),
        "blaunch": ("n1", "true"),
        "badmin": ("hclose", "n1"),
        "lsadmin": ("reconfig",),
    }
    listing = dict.fromkeys(("bjobs", "bhist", "bacct"), ("-l", "-u", "all"))
    of_no_job = ["bgadd", "bjgroup", "bhosts", "bmgroup", "bugroup", "blimits", "bparams", "bqueues", "busers"]
    of_no_job += ["lsclusters", "lshosts", "lsid", "lsinfo", "lsload", "bapp", "blstat", "brsvs"]
    assert {*refused, *listing, *of_no_job, "bread", "bsub", "bwait"} == set(COMMANDS)
    for command, words in refused.items():
        done = bob.attempt(command, *words, env={"LSB_JOBID": job})
        assert (done.returncode, DENIED in done.stderr) == (255, True), done
    world.boss.run("brsvdel", "later")
    for words in (("bkill", "-s", "USR1", job), ("badmin", "qclose"), ("badmin", "qinact"), ("badmin", "reconfig")):
        assert DENIED in bob.attempt(*words).stderr
    bob.attempt("bkill", "-u", "all", "0")
    for words in (*((name, *rest) for name, rest in listing.items()), ("bjobs", "-u", "all", "-o", "all")):
        assert SECRET not in bob.run(*words)
    assert bob.run("bjobs", "-noheader", "-o", "stat", job, waiting).split() == ["RUN", "PSUSP"]
    for user in (world.ann, world.boss):
        assert SECRET in user.run("bpeek", job)
        assert SECRET in user.run("bjobs", "-l", job)
    assert DENIED in world.boss.attempt("blaunch", "n1", "true", env={"LSB_JOBID": job}).stderr
    world.boss.run("bkill", waiting)


def test_a_remote_jobs_stderr_is_read_as_its_owner_and_shown_to_no_other_user(world):
    ann, bob = world.ann, world.bob
    job = submit(ann, "-m", "n1", f"echo {SECRET} >&2; [ -e fixed ]")
    unreadable = submit(ann, "-m", "n1", "-e", "unreadable", f"echo {SECRET} >&2; chmod 200 unreadable; false")
    ann.run("bwait", "-w", f"exit({job}) && exit({unreadable})")
    assert SECRET not in ann.ask("why", job=unreadable).stdout + bob.ask("why", job=job, json=True).stdout
    assert SECRET.encode() not in base64.b64decode(
        json.loads(bob.ask("ended", after=[0, 0, 0], until=2**33).stdout)["jobs"]
    )
    for user in (ann, world.boss):
        told = json.loads(json.loads(user.ask("why", job=job, json=True).stdout))
        assert told["failures"][0]["stderr"] == [SECRET]
    ann.run("touch", "fixed")
    assert json.loads(ann.ask("rerun", job=job, key="1").stdout)["count"] == 1
    ann.run("bwait", "-w", f"done({job})")


def test_every_request_keeps_a_job_from_others(world, anns):
    ann, bob, job = world.ann, world.bob, anns.id
    submission = SweepSubmission((b"echo", SECRET.encode()), bytes(ann.home), b"", pieces=(Piece(2),))
    sweep = int(ann.ask("sweep_submit", sweep=msgspec.to_builtins(submission)).stdout)
    ann.run("bwait", "-w", f"done({sweep})")
    refused = {
        **{name: {} for name, kind in REQUESTS.items() if kind.access is Access.ADMINISTRATORS},
        **{f"sweep_{verb}": {"job": sweep} for verb in ("follow", "kill", "release", "rerun")},
        "act": {"command": "bkill", "words": [job]},
        "modify": {"keywords": {"name": "mine"}, "words": [job]},
        "rerun": {"job": job, "key": "1"},
        "trace": {"words": ["on"]},
        "owner": {"say": "busy", "hosts": ["n1"]},
        "program": {"name": "tool"},
        "enrol": {"secret": "", "name": "n9", "public_key": "", "source": ""},
    }
    showing = {
        "job": {"job": job},
        "jobs": {"search": {}},
        "wait": {"jobs": [str(sweep)], "seconds": 1},
        "why": {"job": job, "json": True},
        "usage": {"search": {}, "by": "user", "since": 0, "until": 2**33, "top": 100},
        "events": {"after": "0"},
    }
    unlisted = {name for name, kind in REQUESTS.items() if kind.access is not Access.ANYONE} - {*refused, *showing}
    assert unlisted == {"ended", "export", "submit", "submit_jobs", "sweep_store", "sweep_submit"}
    for name, arguments in refused.items():
        assert re.search(f"{DENIED}|administrator", bob.ask(name, **arguments).stderr), name
    for name, arguments in showing.items():
        done = bob.ask(name, **arguments)
        assert (done.returncode, SECRET in done.stdout) == (0, False), done
    assert SECRET in ann.ask("job", job=job).stdout
    unknown = SweepSubmission((SECRET.encode(),), bytes(ann.home), b"", pieces=(Piece(1),))
    stuck = ann.ask("sweep_submit", sweep=msgspec.to_builtins(unknown)).stdout.strip()
    until(lambda: "have the sweep's command" in ann.ask("why", job=stuck, json=True).stdout)
    assert SECRET not in bob.ask("why", job=stuck, json=True).stdout + bob.run("bjobs", "-l", stuck)
    ann.run("bkill", stuck)
    for user, sees in ((bob, False), (world.boss, True)):
        copy = LiveCopy(json.loads(user.ask("export", seconds=600).stdout))
        assert (SECRET in repr(vars(copy))) is sees
        records = base64.b64decode(json.loads(user.ask("ended", after=[0, 0, 0], until=2**33).stdout)["jobs"])
        assert (ann.name.encode() in records, SECRET.encode() in records) == (True, sees)


def test_roots_jobs_are_refused(world):
    head = world.cluster["head"]
    for words in (("bsub", "true"), ("xce", "map", "--items", "1-2", "--", "echo")):
        assert "root_jobs = true" in head.attempt(*words).stderr


def test_a_job_whose_account_is_gone_fails_alone(world):
    gone = world.site.user("gone")
    gone.variables = world.ann.variables
    job = submit(gone, "-H", "-m", "n1", "-J", "left[1-6]", "true")
    world.site.remove(gone.name)
    world.boss.run("bresume", job)
    world.boss.run("bwait", "-w", f"ended({job})")
    assert f"no account for user {gone.name}" in world.boss.run("bjobs", "-UF", f"{job}[6]")
    world.ann.run("bsub", "-K", "-m", "n1", "true")


def test_a_private_daemon_serves_only_its_own_user(world, xce_cluster):
    (door := world.site.folder / "door").hardlink_to(socket := xce_cluster.home / "daemon.sock")
    socket.chmod(0o666)
    assert "private cluster of root" in world.ann.attempt("bjobs", env={"XCE_SERVER": str(door)}).stderr
