import os
import sys

import pytest

from tests.slow.vm.stand_in import pynvml
from xce.config.schema import Cpu, Gpu
from xce.resreq.names import RISING
from xce.worker.os import cgroups
from xce.worker.probes import gpus, hardware
from xce.worker.probes.gpus import probe_gpus
from xce.worker.probes.hardware import LoadSampler, probe_host

GB = 2**30


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def test_the_probe_respects_affinity():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(allowed)})
    try:
        host = probe_host()
    finally:
        os.sched_setaffinity(0, allowed)
    assert (host.slots, [cpu.id for cpu in host.cpus]) == (1, [max(allowed)])
    assert "." not in host.name


@pytest.mark.parametrize(
    ("membership", "kind", "files"),
    [
        (
            "0::/box/a/b",
            "cgroup2 none rw",
            {
                "a/cpu.max": "150000 100000",
                "a/b/cpu.max": "max 100000",
                "a/memory.max": f"{GB}",
                "a/b/memory.max": "max",
                "a/memory.current": f"{GB // 2}",
                "a/memory.stat": f"inactive_file {GB // 4}",
            },
        ),
        (
            "3:cpu,memory:/box/a/b",
            "cgroup none rw,cpu,memory",
            {
                "a/cpu.cfs_quota_us": "150000",
                "a/cpu.cfs_period_us": "100000",
                "a/b/cpu.cfs_quota_us": "-1",
                "a/b/cpu.cfs_period_us": "100000",
                "a/memory.limit_in_bytes": f"{GB}",
                "a/memory.usage_in_bytes": f"{GB // 2}",
                "a/memory.stat": f"total_inactive_file {GB // 4}",
            },
        ),
    ],
    ids=["v2", "v1"],
)
def test_the_limits_of_an_enclosing_group_count(tmp_path, monkeypatch, membership, kind, files):
    write(tmp_path / "c g", files)
    write(tmp_path, {"cgroup": membership, "mountinfo": f"30 20 0:26 /box {tmp_path}/c\\040g rw shared:4 - {kind}"})
    groups = cgroups.own_groups(str(tmp_path))
    monkeypatch.setattr(hardware, "own_groups", lambda: groups)
    host = probe_host()
    assert (hardware.cpu_quota(groups), host.slots, host.mem) == (1.5, 1, GB)
    assert [limit.free() for limit in hardware.memory_limits(groups)] == [GB * 3 // 4]


def test_topology_numbers_cores_across_sockets(tmp_path):
    for thread in range(4):
        socket = thread % 2
        files = {
            "topology/physical_package_id": f"{socket * 8}",
            "topology/thread_siblings_list": f"{socket},{socket + 2}",
        }
        write(tmp_path / f"cpu{thread}", files | {f"node{socket * 2}/x": ""})
    assert hardware.topology([0, 1, 2, 3], tmp_path) == (
        Cpu(0, 0, 0, 0),
        Cpu(1, 1, 1, 2),
        Cpu(2, 0, 0, 0),
        Cpu(3, 1, 1, 2),
    )


def test_load_indices():
    host, load = probe_host(), LoadSampler().sample()
    assert load.keys() == {*RISING, "it", "mem", "swp", "tmp", "on_battery"}
    assert 0 <= load["ut"] <= 1
    assert 2**20 < load["mem"] <= host.mem
    assert 0 < load["tmp"] <= host.tmp


@pytest.fixture
def nvml(monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", pynvml)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    yield lambda cards: monkeypatch.setattr(pynvml, "CARDS", cards)
    gpus._cards.cache_clear()


MIG = {0: 1, 2: 5}  # the GPU instance in each place that has one


@pytest.mark.parametrize(
    ("models", "visible", "ids"),
    [
        ("AAA", None, ["0", "1", "2"]),
        ("AAA", "", []),
        ("AAA", "2, 0", ["2", "0"]),
        ("AAA", "1,-1,2", ["1"]),
        ("AAA", "1,7,2", ["1"]),
        ("AAA", "GPU-2a,GPU-2abc,GPU-0abc", ["GPU-2abc", "GPU-0abc"]),
        ("AAA", "GPU-", []),
        ("AB", None, ["GPU-0abc", "GPU-1abc"]),
        (["A", None, "A"], None, ["GPU-0abc", "GPU-2abc"]),
        (["A", MIG], None, ["GPU-0abc", "MIG-0-0", "MIG-0-2"]),
        (["A", MIG], "1", ["MIG-0-0", "MIG-0-2"]),
        (["A", MIG], "GPU-1abc", ["MIG-0-0", "MIG-0-2"]),
        (["A", MIG], "MIG-0-2,0", ["MIG-0-2", "GPU-0abc"]),
        (["A", MIG], "MIG-0-1,0", []),
        ([{}, "A"], None, ["GPU-1abc"]),
    ],
)
def test_gpu_ids_mean_the_same_card_to_cuda(nvml, monkeypatch, models, visible, ids):
    nvml(models)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [gpu.id for gpu in probe_gpus()] == ids


def test_a_gpus_model_and_memory(nvml):
    nvml(["NVIDIA A100-PCIE-40GB"])
    assert probe_gpus() == (Gpu("0", "NVIDIAA100_PCIE_40GB", 40 * GB),)


def test_a_mig_instance_has_its_own_model_memory_and_devices(nvml, monkeypatch, tmp_path):
    minors = "config 1\ngpu0/gi1/access 12\ngpu0/gi1/ci0/access 13\ngpu0/gi5/access 48\ngpu0/gi5/ci0/access 49\n"
    write(tmp_path, {"devices": "Character devices:\n195 nvidia\n238 nvidia-caps\n", "minors": minors})
    monkeypatch.setattr(gpus, "_MAJORS", str(tmp_path / "devices"))
    monkeypatch.setattr(gpus, "_MIG_MINORS", str(tmp_path / "minors"))
    nvml(["A", MIG])
    assert probe_gpus()[2] == Gpu("MIG-0-2", "AMIG1g5gb", 5 * GB)
    assert gpus.gpu_devices() == {
        "0": ((195, 1),),
        "GPU-0abc": ((195, 1),),
        "GPU-1abc": ((195, 0),),
        "MIG-0-0": ((195, 0), (238, 12), (238, 13)),
        "MIG-0-2": ((195, 0), (238, 48), (238, 49)),
    }
