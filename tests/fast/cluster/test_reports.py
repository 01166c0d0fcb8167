"""What hosts say of themselves, and what the scheduler makes of it."""

import pytest

from xce.config import read_cluster_config
from xce.config.schema import Host
from xce.core.hosts.quarantine import STREAK, FailureStreaks
from xce.model.job import Job, Outcome, Term
from xce.model.spec import JobSpec, Program, Request
from xce.server.host_reports import is_plausible, read_site_values, valid_load
from xce.worker.probes.report_script import read_report

MACHINE = Host("n1", 8, 2**34)
RESOURCES = b"""[resources]
seats = { shared = 10 }
scratch = { type = "number" }
fast = { type = "boolean" }
rack = { type = "string" }
"""
CONFIG = read_cluster_config(RESOURCES, "xce.toml", {"n1": MACHINE})


def read(site, machine=MACHINE, load=None):
    free, machine = read_site_values(site, machine, CONFIG)
    return valid_load(load or {}) | free, machine


@pytest.mark.parametrize("output", [b"seats 3\nrack r 1\n", b"\xef\xbb\xbf# note\r\n seats = 3 \r\n\r\nrack\tr 1"])
def test_a_scripts_output_is_read_as_people_write_it(output):
    assert read_report(output) == {"seats": "3", "rack": "r 1"}


def test_amounts_are_load_and_features_are_the_machines():
    load, machine = read({"seats": "3", "scratch": "40", "fast": "Yes", "rack": "r1"})
    assert (load, machine.resources) == ({"seats": 3, "scratch": 40}, {"scratch": 40, "fast": True, "rack": "r1"})
    assert read({"scratch": "5"}, machine) == ({"scratch": 5}, machine)


@pytest.mark.parametrize("word", ["nan", "inf", "-1", "1e99", "many", ""])
def test_nonsense_is_skipped(word):
    load = {"mem": float("nan"), "swp": float("inf"), "seats": 99}
    assert read({"seats": word, "fast": word, "unheard_of": "1"}, load=load) == ({}, MACHINE)


def test_impossible_hardware_is_not_believed():
    assert is_plausible(MACHINE)
    assert not any(map(is_plausible, [Host("n", -1, 0), Host("n", 1, 2**63), Host("n", 1, 1, cpuf=float("nan"))]))


def test_a_table_amends_a_probe_and_may_name_a_host_that_has_yet_to_join():
    text = b'[hosts."n[1-2]"]\nslots = 2\n[host_groups]\nall_of_them = ["n[1-3]"]'
    hosts = read_cluster_config(text, "xce.toml", {"n1": MACHINE, "n3": Host("n3", 4, 1)}).hosts
    assert [(host.name, host.slots, host.mem) for host in hosts.values()] == [
        ("n1", 2, 2**34),
        ("n2", 2, 0),
        ("n3", 4, 1),
    ]


HOSTS_FAULT, NO_FOLDER = Outcome(0, host_fault=True), Outcome(0, term=Term.CWD_NOTEXIST)


@pytest.mark.parametrize(
    ("ends", "is_quarantined"),
    [
        ([("ann", HOSTS_FAULT)] * STREAK, True),
        ([("ann", NO_FOLDER)] * (STREAK - 1) + [("bob", NO_FOLDER)], True),
        ([("ann", NO_FOLDER)] * 100, False),
        ([("ann", HOSTS_FAULT), ("bob", NO_FOLDER), ("ann", Outcome(0, 1))] * 100, False),
        ([("ann", Outcome(0, 127)), ("bob", Outcome(0, 1))] * 100, False),
    ],
)
def test_a_host_is_quarantined_for_its_own_faults_and_not_for_one_users(ends, is_quarantined):
    streaks = FailureStreaks()
    verdicts = [streaks.add("n1", Job(1, JobSpec(Request(user), Program(b"")), 0), end) for user, end in ends]
    assert any(verdicts) is is_quarantined
