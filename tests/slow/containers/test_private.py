"""Jobs in real containers, on an unprivileged user's private cluster."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.slow.containers.conftest import GPUS, HOG
from tests.waiting import until

FOREVER = "while :; do sleep 0.05; done"

# For behaviour that does not depend on the runtime.
one_runtime = pytest.mark.parametrize("owner", ["apptainer"], indirect=True)


def test_a_job_has_its_user_directory_environment_and_files(user):
    user.run("sh", "-c", "mkdir -p 'a b'; echo given > 'a b/in'")
    command = (
        'cat /etc/image -; id -u; pwd; only-here "$COLOUR" $TOOL_HOME $LSB_JOBID; echo oops >&2; touch made; exit 7'
    )
    words = ("-cwd", "a b", "-i", "in", "-oo", "out", "-eo", "err", "-N", command)
    job = user.finish(*words, env={"COLOUR": "$(red)\n'`", "TOOL_HOME": "/host"})
    folder = user.home / "a b"
    expected = f"inside\ngiven\n{user.account.uid}\n{folder}\ntool $(red)\n'` /opt/tool {job}\n"
    assert ((folder / "out").read_text(), (folder / "err").read_text()) == (expected, "oops\n")
    assert (folder / "made").stat().st_uid == user.account.uid
    assert user.field("exit_code image", job) == f"7 {user.image}"
    assert f"{user.image}, run by {user.program} (from queue normal)" in " ".join(user.run("xce", "why", job).split())


@one_runtime
def test_scripts_run_inside_and_pre_and_post_exec_outside(user):
    where = "cat /etc/image 2>/dev/null || echo outside"
    script = f"#BSUB -E '{where}'\n#BSUB -Ep '{where}'\n{where}\ncat \"$LSB_DJOB_HOSTFILE\"\n"
    assert user.output("-m", "host2", input=script) == "outside\ninside\nhost2\noutside\n"
    job = user.finish(input="#!/bin/bash\ntrue\n")
    assert f"Cannot run /bin/bash: No such file or directory. The job runs in the image {user.image}" in user.described(
        job
    )


@one_runtime
def test_a_job_starter_runs_inside(user):
    assert user.output("-app", "started", "date") == "tool date\n"


def test_job_controls_run_outside_and_reach_the_processes_inside(user):
    job, _ = user.start(("trap 'echo usr1' USR1; trap 'exit 9' HUP", FOREVER), "-app", "controlled")
    user.run("bstop", job)
    until(lambda: "usr1" in user.run("bpeek", job).split())
    user.run("bkill", job)
    user.wait(job)
    assert user.field("exit_code", job) == "9"


def test_the_placeholder_runs_the_entry_point(user):
    assert user.output("LSB_DOCKER_PLACE_HOLDER", "two words") == "tool entry two words\n"


def test_signals_reach_the_job_once_and_spare_the_runtime(user):
    job, shell = user.start(("trap 'echo usr1' USR1; trap 'echo hup' HUP", FOREVER))
    user.run("bstop", job)
    until(lambda: shell.status() == psutil.STATUS_STOPPED)
    user.run("bresume", job)
    until(lambda: shell.status() != psutil.STATUS_STOPPED)
    for name in ("usr1", "hup"):
        user.run("bkill", "-s", name.upper(), job)
        until(lambda name=name: name in user.run("bpeek", job).split())
    assert user.run("battach", job, input="cat /etc/image\n") == "inside\n"
    assert user.run("bpeek", job).split().count("usr1") == 1
    user.run("bkill", "-s", "SEGV", job)
    user.wait(job)
    assert "SIGSEGV killed it" in user.run("xce", "why", job)


def test_background_processes_end_with_the_job(user):
    job, shell = user.start(("(trap '' INT TERM; setsid sleep 300 &)", FOREVER))
    user.run("bkill", job)
    user.wait(job)
    assert "TERM_OWNER" in user.described(job)
    assert not shell.is_running()


@one_runtime
@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (("-M", "30", HOG), "TERM_MEMLIMIT"),
        (("-p", "3", "sleep 300 & sleep 300 & sleep 300 & sleep 300"), "TERM_PROCESSLIMIT"),
        (("-app", "brief", "sleep 300"), "TERM_RUNLIMIT"),
        (("-app", "thrifty", "while :; do :; done"), "TERM_CPULIMIT"),
    ],
)
def test_limits_end_the_job(user, words, reason):
    assert reason in user.described(user.finish(*words))


def test_usage_is_the_jobs_and_not_the_runtimes(user):
    assert user.output("-M", "10", "-p", "2", "-F", "64", "ulimit -f; sleep 1") == "128\n"
    job = user.finish(
        "x=$(head -c 40000000 /dev/zero | tr '\\0' x); timeout 9 sh -c 'ulimit -t 1; while :; do :; done'"
    )
    memory, cpu = re.fullmatch(r"([\d.]+) Mbytes ([\d.]+) second\(s\)", user.field("max_mem cpu_used", job)).groups()
    assert 38 < float(memory) < 200
    assert 0.9 < float(cpu) < 4


def test_battach_and_blaunch_enter_the_jobs_own_container(user):
    command = "blaunch -z 'host1 host2' 'readlink /proc/self/ns/mnt; only-here $TOOL_HOME' > tasks"
    job, shell = user.start((f"export TOOL_HOME=changed; {command}", FOREVER), "-n", "2", "-R", "span[ptile=1]")
    namespace = os.readlink(f"/proc/{shell.pid}/ns/mnt")
    assert sorted((user.home / "tasks").read_text().splitlines()) == [namespace] * 2 + ["tool changed"] * 2
    attached = user.run("battach", job, input="readlink /proc/self/ns/mnt; echo $TOOL_HOME; bjobs -noheader -o stat\n")
    assert attached.split() == [namespace, "/opt/tool", "RUN"]
    user.run("bkill", job)
    user.wait(job)


@one_runtime
def test_interactive_jobs(user):
    assert user.run("bsub", "-I", "cat /etc/image -", input="typed\n").endswith("inside\ntyped\n")
    master, slave = os.openpty()
    try:
        done = user.attempt("bsub", "-Is", "test -t 0 && cat /etc/image > /dev/tty; exit 4", stdin=slave)
    finally:
        os.close(master)
        os.close(slave)
    assert (done.returncode, done.stdout.split()[-1]) == (4, "inside")


@one_runtime
def test_an_esub_chooses_the_image(user):
    esub = user.home / "hooks/esub.docker"
    esub.write_text("""#!/bin/sh
        echo LSB_SUB3_APP=own >> "$LSB_SUB_MODIFY_FILE"
        echo "LSB_CONTAINER_IMAGE=$1" >> "$LSB_SUB_MODIFY_ENVFILE"
    """)
    esub.chmod(0o755)
    job = user.finish("-a", f"docker({user.image})", "grep inside /etc/image")
    assert user.field("stat app", job) == "DONE own"


@one_runtime
def test_a_sweeps_items_run_inside(user):
    assert user.run("xce", "map", "--keep-order", "only-here", "{}", input="a\nb c\n") == "tool a\ntool b c\n"


def test_jobs_of_one_user_start_and_end_beside_each_other(user):
    job = user.finish("-J", "many[1-12]%4", "sleep 0.$((LSB_JOBINDEX % 4 * 2)); cat /etc/image")
    assert user.field("stat", job).split() == ["DONE"] * 12, user.described(job)


def test_a_user_chooses_the_image(user):
    assert user.output("-app", "own", "-env", f"all, LSB_CONTAINER_IMAGE={user.image}", "cat /etc/image") == "inside\n"
    image = "localhost/Absent $(touch ran) --help".replace("$", "`")
    job = user.finish("-app", "own", "true", env={"LSB_CONTAINER_IMAGE": image})
    assert f"{user.runtime} cannot start the image {image}: " in user.described(job)
    assert "its container could not be started" in user.run("xce", "why", job)


def test_an_image_file(user):
    if user.runtime == "podman":
        user.podman("save", "--output", "image.archive", user.image)
        image, variables = "docker-archive:image.archive", {}
    else:  # unpacked, since mounting it needs /dev/fuse
        user.run(
            user.program, "build", "image.sif", user.image, env={"PATH": f"{Path(user.program).parent}:/usr/bin:/bin"}
        )
        image, variables = "image.sif", {"APPTAINER_UNSQUASH": "1"}
    user.run("mkdir", "temporary")
    variables |= {"LSB_CONTAINER_IMAGE": image, "TMPDIR": str(user.home / "temporary")}
    assert user.output("-app", "own", "cat /etc/image", env=variables) == "inside\n"
    assert os.listdir(user.home / "temporary") == []


@one_runtime
def test_a_missing_runtime_is_named(user):
    assert "The container runtime /nowhere/podman is not installed" in user.described(
        user.finish("-app", "uninstalled", "true")
    )
    findings = json.loads(user.attempt("xce", "doctor", "--json").stdout)
    warnings = [each["detail"] for each in findings if (each["check"], each["status"]) == ("containers", "warn")]
    assert "For application profile uninstalled: the runtime /nowhere/podman is not installed" in warnings


def write_options_script(user, text):
    (user.home / "options").write_text(f"#!/bin/sh\n{text}\n")
    (user.home / "options").chmod(0o755)


def test_a_script_adds_options(user):
    write_options_script(
        user, "echo \"--mount 'type=bind,source=/etc,destination=/mnt'\" --env JOB=$LSB_JOBID-$(id -u)"
    )
    printed = user.output(
        "-app", "options", 'echo "$WHO" ${JOB#$LSB_JOBID}; ls /mnt/passwd', env={"COLOUR": "red --help"}
    )
    assert printed == f"red --help -{user.account.uid}\n/mnt/passwd\n"


@one_runtime
@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("echo no licence >&2; exit 1", "failed: no licence"),
        ("yes", "printed more than 64 KB"),
        ('echo \\"', "printed no options"),
    ],
)
def test_a_faulty_options_script_is_named(user, text, complaint):
    write_options_script(user, text)
    assert f"options script {user.home}/options {complaint}" in user.described(user.finish("-app", "options", "true"))


def test_options_that_isolate_the_container(user):
    options = "--containall" if user.runtime == "apptainer" else "--read-only --network=none --pid=private -d"
    write_options_script(user, f"echo {options}")
    command = "cat /etc/image /proc/$$/comm; bjobs -noheader -o stat"
    assert user.output("-app", "options", command) == "inside\nsh\nRUN\n"


@one_runtime
def test_a_job_can_be_killed_while_its_container_starts(user):
    write_options_script(user, "touch starting; sleep 300")
    job = user.submit("-app", "options", "true")
    until((user.home / "starting").exists)
    user.run("bkill", job)
    user.wait(job)
    assert "Its container was still starting" in user.described(job)


@one_runtime
def test_a_container_outlives_the_daemon(user):
    job, _ = user.start(("rm -f go", "until [ -e go ]; do sleep 0.05; done; cat /etc/image"))
    user.run("xce", "down")
    user.run("xce", "up")
    assert user.run("battach", job, input="cat /etc/image; touch go\n") == "inside\n"
    user.wait(job)
    assert user.field("stat", job) == "DONE"


def test_a_killed_shepherd_leaves_no_container(user):
    job, shell = user.start((":", FOREVER))
    shell.parent().send_signal(signal.SIGKILL)
    user.wait(job)
    until(lambda: not user.helpers())
    user.output("true")


def test_a_job_gets_only_its_own_gpus(user):
    if user.runtime == "apptainer":  # it binds the driver's programs and libraries, which it finds on PATH
        user.run("sh", "-c", "mkdir driver; cp /bin/true driver/nvidia-smi")
        path = {"PATH": f"{user.home}/driver:{user.account.variables['PATH']}"}
        listing = "echo $(ls /usr/bin 2>/dev/null) $CUDA_VISIBLE_DEVICES"
        assert user.output("-gpu", "num=1", listing, env=path) == f"nvidia-smi {GPUS[0]}\n"
        assert user.output(listing, env=path) == "\n"
        return
    # NVIDIA's tool writes such a file, with the real devices.
    files = [{"hostPath": "/dev/zero", "containerPath": f"/dev/nvidia{n}", "options": ["bind"]} for n in range(2)]
    devices = [{"name": name, "containerEdits": {"mounts": [file]}} for name, file in zip(GPUS, files, strict=True)]
    specification = Path(f"/var/run/cdi/xce-test-{os.getpid()}.json")
    specification.parent.mkdir(exist_ok=True)
    specification.write_text(json.dumps({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices}))
    try:
        listing = "echo $(ls /dev | grep nvidia) $CUDA_VISIBLE_DEVICES"
        first, _ = user.start((listing, FOREVER), "-gpu", "num=1")
        assert user.output("-gpu", "num=1", listing) == f"nvidia1 {GPUS[1]}\n"
        assert user.output(listing) == "\n"
        assert user.run("bpeek", first).split()[-2:] == ["nvidia0", GPUS[0]]
        user.run("bkill", first)
        user.wait(first)
    finally:
        specification.unlink()
        subprocess.run(["rmdir", "--ignore-fail-on-non-empty", specification.parent], check=True)
