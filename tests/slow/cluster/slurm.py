"""A real Slurm of one machine, in namespaces of its own, and an ordinary user who is logged in to it.

Its network is only a loopback interface. All its processes end with the first, which waits on a pipe from this one.
"""

import shutil
import site
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.slow.cluster import accounts, slurm_files
from tests.slow.cluster.harness import require_nats
from tests.waiting import until

_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
_CONFIG = """
ClusterName=centre
ProctrackType=proctrack/linuxproc
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
EnforcePartLimits=ALL
NodeName=login NodeAddr=127.0.0.1 CPUs=6 RealMemory=4000
PartitionName=debug Nodes=login Default=YES MaxTime=5
PartitionName=batch Nodes=login MaxTime=240
"""
_BOOT = f"""
hostname login && echo 127.0.0.1 localhost login >hosts && chmod 644 hosts && mount --bind hosts /etc/hosts || exit
ip link set lo up && ip address add 127.0.0.2/8 dev lo || exit  # with only 127.0.0.1, getaddrinfo finds no IPv4
munged {" ".join(slurm_files.munged_options("$PWD"))} --log-file=$PWD/munged.log --origin=127.0.0.1 || exit
slurmctld -D -c &
slurmd -D &
touch booted
cat; exit  # as the first process, bash stays to reap orphans
"""


class Login:
    """Runs commands on the login node as the user."""

    def __init__(self, user, first_pid, variables):
        self.user, self.home, self.variables = user, user.home, variables
        self._enter = ["nsenter", f"--target={first_pid}", "--net", "--uts", "--pid", "--mount"]

    def attempt(self, *words, **options):
        ids = [f"--setuid={self.user.uid}", f"--setgid={self.user.gid}"]
        no_input = {} if "input" in options else {"stdin": subprocess.DEVNULL}
        defaults = {"env": self.variables, "capture_output": True, "text": True, "timeout": 120, **no_input}
        return subprocess.run([*self._enter, *ids, "env", "-C", self.home, *map(str, words)], **defaults | options)

    def run(self, *words, **options):
        result = self.attempt(*words, **options)
        assert result.returncode == 0, result
        return result.stdout


@contextmanager
def login():
    nats = require_nats()
    if not all(shutil.which(name, path=_PATH) for name in ("munged", "slurmctld", "slurmd", "sbatch")):
        pytest.skip("on Debian, install munge, slurmctld, slurmd and slurm-client")
    with accounts.site() as shared:
        user, folder = shared.user("lab"), shared.folder / "slurm"
        python = (shared.folder / "bin/python-for-all").resolve()
        (shared.folder / "bin/xce").write_text(
            f"#!{python}\nimport runpy\nrunpy.run_module('xce.cli', {{}}, '__main__')\n"
        )
        (shared.folder / "bin/xce").chmod(0o755)
        shutil.copy(nats, shared.folder / "bin")
        for each in (folder, shared.folder / "packages"):
            each.mkdir()
            each.chmod(0o755)
        conf = slurm_files.write(folder, "login", _CONFIG)
        # The user may be unable to enter the folders above root's environment.
        boot = f'mount --bind "$0" {shared.folder}/packages || exit{_BOOT}'
        words = ["unshare", "--net", "--uts", "--pid", "--fork", "--mount-proc", "bash", "-c", boot]
        with (folder / "log").open("wb") as log:
            streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
            holder = subprocess.Popen(
                [*words, site.getsitepackages()[0]], cwd=folder, env={"PATH": _PATH, **conf}, **streams
            )
        try:
            until(lambda: (folder / "booted").exists() or holder.poll() is not None)
            assert holder.poll() is None, (folder / "log").read_text()
            first_pid = Path(f"/proc/{holder.pid}/task/{holder.pid}/children").read_text().split()[0]
            variables = user.variables | conf | {"HOME": str(user.home), "TMPDIR": str(user.home)}
            variables["PYTHONPATH"] += f":{shared.folder}/packages"
            session = Login(user, first_pid, variables)
            until(lambda: session.attempt("sinfo", "-h", "-o", "%t").stdout == "idle\n")
            yield session
        finally:
            holder.communicate()
            for path in (folder / "log", *user.home.rglob("*.log")):  # shown only if the test failed
                lines = [line for line in path.read_text(errors="replace").splitlines() if "[INF]" not in line]
                print(f"--- {path.name}", *lines[-40:], sep="\n")
