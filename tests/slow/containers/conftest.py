"""An unprivileged user, an image made of busybox for each runtime, and that user's private cluster."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.slow.cluster import accounts
from tests.slow.cluster.conftest import pytest_runtest_makereport  # noqa: F401
from tests.waiting import until

GPUS = ("GPU-xce-test-0", "GPU-xce-test-1")
HOG = "x=$(head -c 200000000 /dev/zero | tr '\\0' x); sleep 300"
CONFIG = f"""
[cluster]
kill_grace = 1
server_dir = "{{home}}/hooks"
[hosts.host1]
slots = 8
mem = "8G"
gpus = [{{{{ id = "{GPUS[0]}" }}}}, {{{{ id = "{GPUS[1]}" }}}}]
[hosts.host2]
slots = 8
mem = "8G"
[queues.normal]
default = true
container = {{{{ runtime = "{{runtime}}", image = "{{image}}" }}}}
[applications.brief]
default_run_limit = "2s"
[applications.thrifty]
default_cpu_limit = "1s"
[applications.own]
container = {{{{ runtime = "{{runtime}}", image = "$LSB_CONTAINER_IMAGE" }}}}
[applications.options]
container = {{{{ runtime = "{{runtime}}", image = "{{image}}", options = "--env WHO=$COLOUR @{{home}}/options" }}}}
[applications.started]
job_starter = "only-here %USRCMD"
[applications.controlled]
suspend_control = "test -e /etc/image || kill -USR1 $LSB_JOBPID"
terminate_control = "kill -HUP $LSB_JOBPIDS; true"  # one of them may have ended
[applications.uninstalled]
container = {{{{ runtime = "/nowhere/podman", image = "{{image}}" }}}}
"""


def require(program, advice):
    return shutil.which(program) or pytest.skip(f"{program} is not on PATH. {advice}")


@pytest.fixture(scope="session")
def site():
    """The commands, with the libraries that a daemon needs, where every user can run them."""
    with accounts.site() as site:
        python = site.folder / "bin/python-for-all"
        version = subprocess.check_output([python, "-c", "import sys; print(sys.implementation.cache_tag)"], text=True)
        if version.strip() != sys.implementation.cache_tag:
            pytest.skip("no Python of this version that every user can run")
        link_or_copy(sysconfig.get_path("platlib"), site.folder / "packages")
        (site.folder / "bin/xce").write_text('#!/bin/sh\nexec python-for-all -m xce.cli "$@"\n')
        (site.folder / "bin/xce").chmod(0o755)
        yield site


def link_or_copy(source, target):
    if subprocess.run(["cp", "-alT", source, target], capture_output=True).returncode:
        shutil.rmtree(target, ignore_errors=True)
        subprocess.run(["cp", "-aT", source, target], check=True)


@pytest.fixture(scope="session")
def root_folder(site):
    """A root file system with a static busybox, and with no C library, Python or bash."""
    busybox, root = require("busybox", "Install Debian's busybox-static"), site.folder / "image"
    for name in ("bin", "dev", "etc", "proc", "sys", "tmp", "var/tmp", ".singularity.d/env"):
        (root / name).mkdir(parents=True)
    shutil.copy(busybox, root / "bin")
    for name in set(subprocess.check_output([busybox, "--list"], text=True).split()) - {"busybox"}:
        (root / "bin" / name).symlink_to("busybox")
    for name, text in {
        "etc/image": "inside\n",
        "etc/passwd": "",
        "etc/group": "",
        "bin/only-here": '#!/bin/sh\necho "tool $*"\n',
        ".singularity.d/runscript": '#!/bin/sh\nexec only-here entry "$@"\n',
        ".singularity.d/env/90-environment.sh": "export TOOL_HOME=/opt/tool\n",
    }.items():
        (root / name).write_text(text)
    subprocess.run(["chmod", "-R", "u=rwx,go=rx", root], check=True)
    (root / "tmp").chmod(0o1777)
    return root


class ContainerUser:
    """A user who has the image, for one runtime."""

    def __init__(self, site, root, runtime):
        self.account = account = site.user(runtime)
        self.runtime, self.home, self.run, self.attempt = runtime, account.home, account.run, account.attempt
        account.variables |= {"HOME": str(self.home), "PYTHONPATH": f"{site.folder}/lib:{site.folder}/packages"}
        if runtime == "apptainer":
            self.image = str(self.home / "sandbox")
            self.program = os.environ.get("XCE_TEST_APPTAINER") or require(runtime, "Or set XCE_TEST_APPTAINER")
            self.run(self.program, "build", "--sandbox", self.image, root)
        else:
            self.image, self.program = "localhost/tool:1", require(runtime, "Install podman, runc and uidmap")
            self._import_image(root)

    def _import_image(self, root):
        self.run("mkdir", "-p", "run", ".config/containers")
        self.account.variables["XDG_RUNTIME_DIR"] = str(self.home / "run")
        if Path("/sys/fs/cgroup/unified").exists():  # crun does not support cgroup v1 and v2 side by side
            (self.home / ".config/containers/containers.conf").write_text('[engine]\nruntime = "runc"\n')
        self.run("tar", "-C", root, "-cf", "image.tar", ".")
        changes = ("--change", "ENV TOOL_HOME=/opt/tool", "--change", 'ENTRYPOINT ["only-here", "entry"]')
        self.podman("import", *changes, "image.tar", self.image)

    def podman(self, *words):
        """Run Podman, and end the process with which it keeps its namespace."""
        try:
            return self.run("podman", *words)
        finally:
            for process in self.helpers():
                process.kill()
            until(lambda: not self.helpers())

    def helpers(self):
        """The user's processes, except XCE's own."""
        return [
            process
            for process in psutil.process_iter(["uids", "name", "status"])
            if process.info["uids"].real == self.account.uid
            and process.info["status"] != psutil.STATUS_ZOMBIE
            and not process.info["name"].startswith(("python", "xce"))
        ]

    def submit(self, *words, **options):
        return re.search(r"\d+", self.run("bsub", *words, **options))[0]

    def finish(self, *words, **options):
        """Run a job to its end, and return its id."""
        job = self.submit(*words, **options)
        self.wait(job)
        return job

    def wait(self, job):
        self.run("bwait", "-w", f"ended({job})")

    def output(self, *words, **options):
        job = self.finish(*words, **options)
        assert self.field("stat", job) == "DONE", self.run("bjobs", "-l", job) + self.run("bpeek", job)
        return self.run("bpeek", job).removeprefix("<< output from stdout >>\n")

    def field(self, name, job):
        return self.run("bjobs", "-noheader", "-o", name, job).strip()

    def described(self, job):
        return self.run("bjobs", "-UF", job)

    def start(self, command, *words):
        """Submit a job, and return its id and its shell's process once it runs."""
        started = Path(tempfile.mktemp(dir=self.home))
        job = self.submit(*words, f"{command[0]}; echo $$ > {started}.new; mv {started}.new {started}; {command[1]}")
        until(started.exists)
        return job, psutil.Process(int(started.read_text()))


@pytest.fixture(scope="session", params=["apptainer", "podman"])
def owner(request, site, root_folder):
    return ContainerUser(site, root_folder, request.param)


@pytest.fixture(scope="module")
def private_cluster(owner):
    home = owner.home / 'cluster, with: a "name"'
    owner.run("mkdir", home, "hooks")
    (home / "xce.toml").write_text(CONFIG.format(runtime=owner.program, image=owner.image, home=owner.home))
    owner.account.variables["XCE_HOME"] = str(home)
    owner.run("xce", "up")
    yield
    owner.run("xce", "down", "--kill")
    del owner.account.variables["XCE_HOME"]
    until(lambda: not any(each.info["uids"].real == owner.account.uid for each in _living()))


def _living():
    return (each for each in psutil.process_iter(["uids", "status"]) if each.info["status"] != psutil.STATUS_ZOMBIE)


@pytest.fixture
def user(owner, private_cluster):
    """The cluster's owner. Each test must leave no process and no container."""
    yield owner
    assert owner.helpers() == []
    if owner.runtime == "podman":
        assert owner.podman("ps", "--all", "--quiet") == ""
