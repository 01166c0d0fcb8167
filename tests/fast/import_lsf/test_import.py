import json
import re
import shutil
import subprocess
import sys
import tomllib
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from xce.config import read_config
from xce.config.hosts import expand_names
from xce.config.schema import Limit, Queue
from xce.config.times import parse_windows
from xce.import_lsf import import_lsf
from xce.import_lsf.values import compress_hosts
from xce.model.errors import ConfigError, XceError

SITE = Path(__file__).with_name("site")
FILES = {path.name: path.read_text() for path in sorted(SITE.rglob("*")) if path.is_file()}
MB = 2**20

LSHOSTS = """\
$ lshosts -w
HOST_NAME   type     model          cpuf ncpus maxmem maxswp server RESOURCES
head        X86_64   Tiny            2.0     4  15.5G     2G    Yes (mg)
n08         X86_64   Small          10.0    64   256G      -    Yes ()
big         X86_64   Large          25.5    96   1.4T    16G    Yes (bigmem)
desk        UNKNOWN_AUTO_DETECT UNKNOWN_AUTO_DETECT 1.0 - - -   No ()
cloud1      X86_64   Tiny            2.0     2  7820M      -    Dyn (aws)
"""


def section(name, *lines):
    return "\n".join([f"Begin {name}", *lines, f"End {name}", ""])


def config_of(imported):
    return read_config(imported.toml.encode(), "xce.toml")


@pytest.fixture
def convert(tmp_path):
    def run(files, **options):
        for name, text in files.items():
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return import_lsf(tmp_path, **options)

    return run


@pytest.fixture(scope="module")
def site():
    return config_of(import_lsf(SITE))


def test_hosts_and_resources(site):
    assert {name: host.slots for name, host in site.hosts.items() if name != "big.example.org"} == {
        "head": 0,
        "n08": 8,
        "n09": 8,
        "n10": 8,
        "n11": 2,
    }
    assert site.hosts["n09"].resources == {"scratch": 200, "room": "east", "chassis": "c1", "rack": "r1"}
    big = site.hosts["big.example.org"]
    assert (big.model, big.cpuf, big.resources) == ("Large", 25.5, {"bigmem": True, "scratch": 900, "room": "west"})
    assert site.host_groups["compute"] == ("n08", "n09", "big.example.org")
    assert [site.resources[name].shared for name in ("solver", "tokens", "scratch")] == [5, 0, None]
    assert [site.resources[name].description for name in ("bigmem", "solver")] == [
        "Much memory (1 TB)",
        "Licences, in pool #1",
    ]
    assert [site.default_scope(name) for name in ("mem", "solver", "tokens")] == ["task", "host", "job"]


def test_the_cluster_and_its_people(site):
    assert (site.name, site.default_queue, site.compute_unit, site.kill_grace) == ("demo", "normal", "rack", 30)
    assert 0.5 ** (10 * 3600 / site.half_life) == pytest.approx(0.1, rel=1e-3)
    assert site.admins == ("lsfadmin", "u1", "u2")
    assert site.groups["eng"].members == ("u1", "u2", "u3", "u4")
    assert (site.groups["ops"].member_shares, site.user_shares) == ({"u1": 4, "default": 2}, {})


def test_queues(site):
    queue = partial(Queue, max_requeues=10**9)  # without MAX_JOB_REQUEUE, LSF requeues without end
    assert list(site.queues.values()) == [
        queue(
            "normal",
            30,
            "Everyday work, for everyone",
            requirement="rusage[mem=500] order[ut]",
            picker="fairshare",
            shares={"eng": 30, "default": 10},
            accept_interval=10,
            hosts=("n08", "n09", "n10", "n11", "big.example.org"),
            exclusive=False,
            default_run_limit=5400,
            max_run_limit=48 * 3600,
            max_mem_limit=4000 * MB,
        ),
        queue(
            "urgent",
            70,
            users=("ops", "u9"),
            hosts=("compute", "n10"),
            min_tasks=2,
            max_tasks=16,
            preempts=("normal", "night"),
            requeue_exit_codes=(99,),
            exclusive_requeue_codes=(20,),
        ),
        queue(
            "night",
            1,
            requirement="select[r1m<=0.8 && mem>=100]",
            pre_exec="/opt/site/prologue",
            accept_interval=10,
            dispatch_windows=parse_windows(["fri 19-24", "sat-sun", "20:00-8:30"]),
            exclusive=False,
        ),
    ]


def test_limits(site):
    engineering = {"slots": 8, "mem": 16000 * MB, "solver": 2000}
    assert site.limits == (
        Limit("n11_per_user", {"slots": 1}, hosts=("n11",), per=("user", "host")),
        Limit("user_eng", {"slots": 20}, users=("eng",)),
        Limit("user_ops", {"slots": 6}, users=("ops",), per=("user",)),
        Limit("user_default", {"slots": 10}, per=("user",), except_users=("ops",)),
        Limit("queue_normal_per_user", {"slots": 12}, queues=("normal",), per=("user",)),
        Limit("queue_urgent", {"slots": 16}, queues=("urgent",)),
        Limit("engineering", engineering, users=("u2", "u3", "u4"), queues=("normal", "urgent"), per=("user",)),
        Limit("limit", {"jobs": 3}, projects=("p1", "p2"), hosts=("small",), per=("host",)),
        Limit("limit_2", {"jobs": 1}, projects=("p3",), per=("host",)),
    )


def test_what_is_lost_is_listed_with_its_place():
    assert [(Path(note.file).name, note.line, note.setting) for note in import_lsf(SITE).notes if not note.carried] == [
        ("lsb.hosts", 13, "GROUP_MEMBER"),
        ("lsb.params", 3, "#if time"),
        ("lsb.queues", 4, "NICE"),
        ("lsb.resources", 12, "MEM"),
        ("lsb.resources", 18, "APPS"),
        ("lsb.resources", 28, "Begin GuaranteedResourcePool"),
        ("lsb.users", 6, "GROUP_MEMBER"),
        ("lsb.users", 12, "JL/P"),
        ("lsf.cluster.demo", 9, "r1m"),
        ("lsf.cluster.demo", 10, "HOSTNAME"),
        ("lsf.cluster.demo", 14, "LSF_HOST_ADDR_RANGE"),
        ("lsf.shared", 25, "RESOURCENAME"),
    ]


@pytest.mark.parametrize(
    ("line", "keys", "note"),
    [
        ("HOSTS = gone", {"active": False}, "the queue is inactive"),
        ("USERS = a ~a", {"open": False}, "the queue is closed"),
        ("USERS = all ~a", {"except_users": ["a"]}, None),
        ("RES_REQ = select[unheard]", {}, 'Unknown resource "unheard"'),
        ("RES_REQ = (mem>1) || (swp>1)", {"requirement": "(mem>1) || (swp>1)"}, None),
        ("RUNLIMIT = 10/fast", {"max_run_limit": "10m"}, "speed"),
        ("RUNLIMIT = 20 10", {}, "a default and then a maximum"),
        ("MEMLIMIT = 1 GB 2GB!", {"default_mem_limit": "1GB", "max_mem_limit": "2GB"}, None),
        ("MEMLIMIT = 500", {"max_mem_limit": "500M"}, "no lsf.conf"),
        ("priority=5#high", {"priority": 5}, None),
        ("PRIORITY = high", {}, "whole number"),
        ("RUN_WINDOW = 8:00-9:00 EDT", {"run_windows": ["8:00-9:00"]}, "time zone"),
        ("PREEMPTION = PREEMPTIVE[q]", {}, "higher priority"),
        ("RUN_WINDOW = 8:00-9:00", {"run_windows": ["8:00-9:00"]}, None),
        ("DISPATCH_WINDOW = 8:00-9:00", {"dispatch_windows": ["8:00-9:00"]}, None),
        ("EXCLUSIVE = maybe", {}, "Y or N"),
        ("RES_REQ = rusage[mem=5]", {"requirement": "rusage[mem=5]"}, "no longer the most"),
        ("REQUEUE_EXIT_VALUES = 3 EXCLUDE(4)", {"requeue_exit_codes": [3], "exclusive_requeue_codes": [4]}, None),
        ("REQUEUE_EXIT_VALUES = all ~1 ~2", {"requeue_exit_codes": list(range(3, 256))}, None),
        ("stray words", {}, "expected KEY = value"),
        ('#INCLUDE "/nowhere/more"', {}, "no such file"),
    ],
)
def test_a_line_in_a_queue(convert, line, keys, note):
    hosts = section("Host", "HOSTNAME", "h")
    imported = convert({"lsf.cluster.c": hosts, "lsb.queues": section("Queue", "QUEUE_NAME = q", line)})
    assert tomllib.loads(imported.toml)["queues"]["q"] == {"priority": 1, "exclusive": False} | keys
    reasons = " ".join(n.reason for n in imported.notes if (n.file, n.line) == ("lsb.queues", 3))
    assert note in reasons if note else not reasons


@pytest.mark.parametrize(
    ("conf", "limit", "requirement"),
    [
        ("LSF_UNIT_FOR_LIMITS=GB", "4G", "select[mem>2G && tmp>2] rusage[mem=(2G 1G):duration=5,swp=1MB]"),
        ("", "4K", "select[mem>2 && tmp>2] rusage[mem=(2 1):duration=5,swp=1MB]"),
    ],
)
def test_bare_sizes_are_in_the_unit_of_the_site(convert, conf, limit, requirement):
    lines = ("QUEUE_NAME=q", "MEMLIMIT=4", "RES_REQ=select[mem>2 && tmp>2] rusage[mem=(2 1):duration=5,swp=1MB]")
    imported = convert({"lsf.conf": conf, "lsb.queues": section("Queue", *lines)})
    queue = tomllib.loads(imported.toml)["queues"]["q"]
    assert (queue["max_mem_limit"], queue["requirement"]) == (limit, requirement)
    assert config_of(imported).unit_for_limits == ("GB" if conf else "MB")
    assert [note.setting for note in imported.notes] == ["RES_REQ"] + ["LSF_UNIT_FOR_LIMITS"] * (not conf)


def test_a_queue_reads_bare_sizes_as_its_jobs_do(convert):
    lines = ("QUEUE_NAME=q", "RES_REQ=select[4<maxmem && mem/ncpus>2 && mem/maxmem>0.5]")
    conf = "LSF_UNIT_FOR_LIMITS=GB\nLSF_ENABLE_TMP_UNIT=Y\n"
    imported = convert({"lsf.conf": conf, "lsb.queues": section("Queue", *lines)})
    assert config_of(imported).queues["q"].requirement == "select[4G<maxmem && mem/ncpus>2G && mem/maxmem>0.5]"
    assert [(note.setting, note.carried) for note in imported.notes] == [("LSF_ENABLE_TMP_UNIT", False)]


@pytest.mark.parametrize(("line", "seconds"), [("CLEAN_PERIOD = 86400", 86400), ("", 3600)])
def test_an_imported_site_behaves_as_lsf_and_forgets_jobs_as_it_did(convert, line, seconds):
    imported = convert({"lsb.params": section("Parameters", line)})
    assert (config_of(imported).strict_lsf, config_of(imported).clean_period, imported.notes) == (True, seconds, [])


def test_a_limit_that_loses_a_condition_is_left_out_and_not_widened(convert):
    imported = convert(FILES | {"lsb.resources": section("Limit", "NAME = a", "QUEUES = gone", "SLOTS = 1")})
    assert "a" not in tomllib.loads(imported.toml)["limits"]


def test_a_users_own_limit_stands_in_place_of_the_default(convert):
    imported = convert({"lsb.users": section("User", "USER_NAME MAX_JOBS", "a 99", "default 5", "b 1")})
    default = tomllib.loads(imported.toml)["limits"]["user_default"]
    assert (default, imported.notes) == ({"slots": 5, "per": ["user"], "except_users": ["a", "b"]}, [])


def test_a_limit_keeps_its_exceptions(convert):
    imported = convert({"lsb.resources": section("Limit", "NAME = a", "PER_USER = all ~x ~y", "SLOTS = 1")})
    assert tomllib.loads(imported.toml)["limits"]["a"] == {"slots": 1, "per": ["user"], "except_users": ["x", "y"]}


def test_without_a_cluster_file_hosts_are_those_that_are_named(convert):
    rows = section("Host", "HOST_NAME MXJ", "n[1-3] 4", "n5 4")
    imported = convert({"lsb.hosts": rows + section("HostGroup", "GROUP_NAME GROUP_MEMBER", "g (n1 x)")})
    assert tomllib.loads(imported.toml)["hosts"] == {"n[1-3,5]": {"slots": 4}, "x": {}}
    assert "lsf.cluster" in imported.missing


def test_a_host_that_lsb_hosts_leaves_out_runs_no_jobs(convert):
    imported = convert(FILES | {"lsb.hosts": section("Host", "HOST_NAME MXJ", "Large 3")})
    assert list(config_of(imported).hosts) == ["big.example.org"]


def test_lshosts_gives_sizes_and_hosts_that_joined(convert, tmp_path):
    hosts = config_of(convert(FILES | {"sizes": LSHOSTS}, lshosts=tmp_path / "sizes")).hosts
    sizes = {name: (hosts[name].slots, hosts[name].mem // MB) for name in ("n08", "big.example.org", "cloud1")}
    assert sizes == {"n08": (8, 256 * 1024), "big.example.org": (96, 1468006), "cloud1": (2, 7820)}
    assert (hosts["head"].model, hosts["cloud1"].resources["aws"], "desk" in hosts) == ("Tiny", True, False)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_copies_saved_on_windows_give_the_same(convert, encoding):
    files = {name: text.replace("\n", " \r\n").replace("  ", "\t").encode(encoding) for name, text in FILES.items()}
    assert convert(files).toml == import_lsf(SITE).toml


def test_one_cluster_is_chosen(tmp_path):
    conf = shutil.copytree(SITE, tmp_path / "conf")
    (conf / "lsf.cluster.demo.bak").touch()
    assert import_lsf(tmp_path).toml == import_lsf(SITE).toml
    (conf / "lsf.cluster.other").touch()
    with pytest.raises(XceError, match="--cluster: demo or other"):
        import_lsf(conf)
    assert import_lsf(conf, "demo").toml == import_lsf(SITE).toml


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "has no lsf.shared"),
        ({"lsb.queues": '#INCLUDE "lsb.queues"'}, "lsb.queues:1: #INCLUDE may nest"),
        ({"lsb.queues": "#" * (2**24 + 1)}, "16 MB"),
        ({"lsb.hosts": section("Host", "HOST_NAME", "a[1-60000]", "b[1-60000]")}, "100,000 hosts"),
    ],
    ids=["empty", "circle", "bytes", "hosts"],
)
def test_what_cannot_be_imported_is_refused(convert, files, cause):
    with pytest.raises(XceError, match=cause):
        convert(files)


@given(st.lists(st.builds("n{}{}".format, st.text("019", max_size=3), st.sampled_from(["", "x", ".1"])), unique=True))
def test_compressed_names_expand_to_the_same(names):
    assert sorted(name for pattern in compress_hosts(names) for name in expand_names(pattern)) == sorted(names)


WORDS = sorted({word for text in FILES.values() for word in re.findall(r"[\w.]+", text)})
ODD = [*"()[]~!@*\\#=\"'/%-\0\n", "", "0", "-1", "1e9", "9" * 40, "all", "others", "jobs", "slots", "localhost", "gpus"]


@settings(max_examples=80)
@given(st.data())
def test_damaged_files_still_give_a_configuration_that_is_accepted(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("site")
    for name, text in FILES.items():
        pieces = re.split(r"([\w.]+)", text)
        for _ in range(0 if name == "lsf.conf" else data.draw(st.integers(0, 3))):
            place = data.draw(st.integers(0, len(pieces) // 2 - 1))
            pieces[2 * place + 1] = data.draw(st.sampled_from(ODD) | st.sampled_from(WORDS))
        (folder / name).write_text("".join(pieces))
    try:
        assert config_of(import_lsf(folder)).queues
    except XceError as error:
        assert not isinstance(error, ConfigError)


def test_the_command_prints_the_configuration_and_lists_the_rest():
    command = [sys.executable, "-m", "xce.cli", "import-lsf", SITE]
    plain = subprocess.run(command, capture_output=True, text=True, check=True)
    as_json = json.loads(subprocess.run([*command, "--json"], capture_output=True, check=True).stdout)
    assert plain.stdout == as_json["toml"] == import_lsf(SITE).toml
    assert "  lsbatch/demo/configdir/lsb.queues:4: NICE = 20: XCE has no equivalent\n" in plain.stderr
    assert len(plain.stderr.splitlines()) == len(as_json["notes"]) + 2
