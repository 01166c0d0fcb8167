"""confine_jobs with this machine's cgroups. tests/slow/vm checks it under systemd."""

import os
import tomllib
from pathlib import Path

import pytest

from xce.admin.create_cluster import with_confinement
from xce.admin.doctor.machine import check_tracking
from xce.model.job import Bucket, Term
from xce.model.orders import Terminate
from xce.worker import client
from xce.worker.os import cgroups, enforcement, scope
from xce.worker.os.confinement import renumbered

MB = 2**20
STAND_INS = {"0": "/dev/zero", "1": "/dev/full", "2": "/dev/urandom"}
TRY_ALL = 'echo "[$CUDA_VISIBLE_DEVICES]"; for d in zero full urandom; do head -c0 /dev/$d 2>/dev/null && echo $d; done'


@pytest.fixture
def confined(tracked, monkeypatch):
    if not enforcement.of_running_launcher(tracked.home).devices:
        pytest.skip("devices cannot be denied here")
    numbers = {gpu: os.stat(path).st_rdev for gpu, path in STAND_INS.items()}
    monkeypatch.setattr(client, "gpu_devices", lambda: {g: ((os.major(n), os.minor(n)),) for g, n in numbers.items()})
    tracked.configure(confine_jobs=True)
    return tracked


def seen_with(rig, *gpus, **options):
    return rig.run(TRY_ALL, buckets=(Bucket("h1", 1, 1, gpus=gpus),), **options)[1].decode().split()


def test_each_job_of_a_reused_shepherd_opens_only_its_own_gpus(confined):
    assert seen_with(confined, "1") == ["[0]", "full"]
    assert seen_with(confined, "2", "0") == ["[1,0]", "zero", "urandom"]
    assert seen_with(confined, "2", "0", mem_limit=50 * MB) == ["[1,0]", "zero", "urandom"]
    assert seen_with(confined) == ["[]"]
    assert seen_with(confined, "0", "1", "2") == ["[0,1,2]", "zero", "full", "urandom"]
    assert seen_with(confined, "2") == ["[0]", "urandom"]
    confined.configure(confine_jobs=False)
    assert seen_with(confined, "2") == ["[2]", "zero", "full", "urandom"]
    assert len(list(confined.home.glob("worker/keepers/*"))) == 1


def test_a_gpu_that_the_probe_does_not_know_is_left_usable(confined):
    assert seen_with(confined, "7") == ["[7]", "zero", "full", "urandom"]


def test_only_this_hosts_gpus_count(confined):
    confined.configure(host="h1")
    buckets = (Bucket("h1", 1, 1, gpus=("1",)), Bucket("h2", 1, 1, gpus=("0",)))
    assert confined.run(TRY_ALL, buckets=buckets)[1].split() == [b"[0]", b"full"]


def test_the_cpu_weight_follows_the_slots_and_ends_with_the_job(rig):
    if not enforcement.of_running_launcher(rig.home).cpu:
        pytest.skip("no cpu controller here")

    def weight(slots):
        job = rig.start("echo $$; exec sleep 60", buckets=(Bucket("h1", slots, slots),))
        groups = cgroups.own_groups(f"/proc/{rig.pids(job)[0].pid}")
        file = Path(groups["cpu"][0], "cpu.shares") if "cpu" in groups else Path(groups[""][0], "cpu.weight")
        value = int(file.read_text()) if file.exists() else None
        rig.send(Terminate, job, Term.OWNER)
        rig.ended(job)
        return value

    unconfined = weight(3)
    rig.configure(confine_jobs=True)
    assert weight(3) == 3 * weight(1)
    assert weight(3) != unconfined
    rig.configure(confine_jobs=False)
    assert weight(3) in (unconfined, 100)


def test_a_killed_shepherd_leaves_no_group(confined):
    job = confined.start("echo $$; exec sleep 60")
    (process,) = confined.pids(job)
    own = (folders[0] for folders in cgroups.own_groups(f"/proc/{process.pid}").values())
    groups = [group for group in own if Path(group).name.startswith("xce-")]
    process.parent().kill()
    assert confined.ended(job).outcome.term == Term.LOST
    assert groups
    confined.until(lambda: not any(map(os.path.exists, groups)))


def test_uuids_are_not_renumbered():
    assert renumbered(b"MIG-b,GPU-a") == b"MIG-b,GPU-a"
    assert renumbered(b"10,9") == b"1,0"


def test_the_doctor_reports_the_launcher_and_not_itself(tracked, monkeypatch):
    monkeypatch.delenv("XCE_TRACKING")
    job = tracked.start("echo $$; exec sleep 60", mem_limit=100 * MB)
    groups = cgroups.own_groups(f"/proc/{tracked.pids(job)[0].pid}")
    own = [Path(folders[0]) for folders in groups.values() if Path(folders[0]).name.startswith("xce-")]
    is_enforced = any((group / name).exists() for group in own for name in (cgroups.V1.limit, cgroups.V2.limit))
    finding = check_tracking(tracked.home)
    assert (finding.status, "only sampled" in finding.detail) == (("ok", False) if is_enforced else ("warn", True))


@pytest.mark.parametrize("script", ["exit 1", "exec sleep 60"])
def test_the_launcher_starts_where_systemd_refuses_or_hangs(unconnected, tmp_path, monkeypatch, script):
    (tmp_path / "systemd-run").write_text(f"#!/bin/sh\n: > {tmp_path}/asked\n{script}\n")
    (tmp_path / "systemd-run").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(client, "new_scope", lambda: scope.Scope("x.scope", [], {}, needs_session=True))
    monkeypatch.setattr(client, "SCOPE_TIMEOUT", 1)
    unconnected.connect()
    assert (tmp_path / "asked").exists()
    assert unconnected.run("echo ran")[1] == b"ran\n"


def test_a_scope_keeps_the_slice_and_the_limits_of_the_service(tmp_path):
    service = tmp_path / "batch.slice/xce.service"
    service.mkdir(parents=True)
    (service / "memory.max").write_text(f"{512 * MB}\n")
    (service / "cpu.max").write_text("150000 100000\n")
    expected = {"--slice=batch.slice", f"--property=MemoryMax={512 * MB}", "--property=CPUQuota=150%"}
    assert expected <= set(scope.scope_beside(service, 0).options)


@pytest.mark.parametrize(
    ("group", "uid"), [("system.slice/slurmstepd.scope/job_7/step_0/user/task_0", 0), ("system.slice/ci.service", 1000)]
)
def test_no_scope_escapes_another_schedulers_job_or_a_system_service(tmp_path, group, uid):
    assert scope.scope_beside(tmp_path / group, uid) is None


@pytest.mark.parametrize(
    ("config", "wanted"),
    [
        (b"", True),
        (b'\xef\xbb\xbf# mine\r\n[cluster] # here\r\nname = "lab"\r\n[queues.a]', True),
        ('[cluster]\nname = "lab"'.encode("utf-16"), True),
        (b"[queues.a]\npriority = 3", True),
        (b'cluster.name = "lab"\n', True),
        (b'cluster = { name = "lab" }\n', True),
        (b"[cluster]\nconfine_jobs = false\n", False),
    ],
)
def test_a_new_cluster_is_confined_unless_its_configuration_says_otherwise(config, wanted):
    assert tomllib.loads(with_confinement(config).decode())["cluster"]["confine_jobs"] is wanted
