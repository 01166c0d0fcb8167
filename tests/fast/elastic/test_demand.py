"""How many hosts are requested and when they are returned, with the simulator's providers."""

import json

import pytest

from tests.fast.core.scheduler.site import Site, config_of
from tests.fast.explain.desk import Desk
from xce.model.errors import ConfigError
from xce.sim.study import run_replay, set_up
from xce.sim.workload import Arrival, Workload

FIXED = '[hosts.h1]\nslots = 2\nmem = "8G"\n'
CLOUD = """
[resources]
lic.shared = 2
[queues.normal]
default = true
templates = ["small", "big"]
[queues.local]
[limits.few]
slots = 3
projects = ["few"]
[providers.cloud]
type = "resource_connector"
script_path = "/opt/cloud"
[templates.small]
provider = "cloud"
max_hosts = 10
slots = 4
mem = "8G"
boot_time = "2m"
idle_time = "5m"
[templates.big]
provider = "cloud"
max_hosts = 2
priority = -1
slots = 16
mem = "256G"
lifetime = "2h"
"""


@pytest.fixture
def desk():
    return Desk(FIXED + CLOUD)


def requested(desk):
    return dict(desk.cluster.providers.started)


def notes(desk, job):
    return " ".join(desk.why(job)["notes"])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("-J a[1-2]", {}),
        ("-J a[1-11]", {"small": 3}),
        ("-J a[1-60]", {"small": 10, "big": 2}),
        ("-J a[1-60]%6", {"small": 1}),
        ("-J a[1-60] -R rusage[lic=1]", {}),
        ("-J a[1-60] -P few", {"small": 1}),
        ("-J a[1-60] -H", {}),
        ("-J a[1-60] -b 12:00", {}),
        ("-J a[1-60] -q local", {}),
        ("-J a[1-60] -m h1", {}),
        ("-J a[1-4] -R rusage[mem=8G]", {"small": 3}),
        ("-R rusage[mem=100G]", {"big": 1}),
        ("-R rusage[mem=100G] -W 3:00", {}),
        ("-n 20 -R span[ptile=4]", {"small": 5}),
        ("-n 16 -R span[hosts=1]", {"big": 1}),
    ],
)
def test_as_many_hosts_are_requested_as_would_help_and_only_once(desk, options, expected):
    desk.do(f"bsub {options} sleep 3000", "advance 10")
    assert requested(desk) == expected
    desk.do("bsub -w done(1) -n 4 sleep 1", "advance 10m")
    assert requested(desk) == expected


def test_a_host_boots_runs_only_its_queues_jobs_and_is_returned_when_idle(desk):
    desk.do("bsub -n 2 sleep 9000", "bsub -q local sleep 10", "bsub sleep 600", "advance 3m")
    assert (desk.states(2, 3), desk.started(3), desk.where(3)) == ("PEND RUN", 120, "small-1-1")
    assert "not used by the queue" in desk.refusal("bswitch local 3")
    assert "not used by the queue" in desk.refusal("bsub -q local -m small-1-1 true")
    desk.do("advance 13m")
    assert "small-1-1" in desk.do("bhosts")
    desk.do("advance 1m")
    assert "small-1-1" not in desk.do("bhosts")
    assert desk.cluster.providers.usage() == {"small": {"hosts": 1, "host_hours": round(17 / 60, 3)}}


def test_a_running_sweep_gets_more_hosts(desk):
    desk.do("map --items 1-40 -- sleep 600", "advance 3m")
    assert len(desk.controller.started()) > 30


def test_templates_can_be_added_later_and_their_hosts_outlast_a_reload():
    site = Site(FIXED)
    site.reload(FIXED + CLOUD)
    site.do("bsub -n 4 -R span[hosts=1] sleep 100", "advance 5m")
    site.reload(FIXED + CLOUD + "[queues.more]")
    assert site.where(site.start("-n 4 -R span[hosts=1]")) == "4*small-1-1"


def test_a_cluster_needs_no_host_of_its_own():
    desk = Desk(CLOUD)
    assert not desk.controller.never(desk.job(desk.submit("-R 'select[type==any]'", "sleep 60")))
    desk.do("advance 5m")
    assert desk.state(1) == "DONE"


def test_a_job_without_a_limit_is_requeued_when_its_hosts_time_is_over(desk):
    desk.do("bsub -R rusage[mem=100G] sleep 99999", "advance 125m")
    assert desk.where(1) == "big-2-1"
    assert "its time is over" in desk.do("bhist -l 1").replace("\n" + " " * 21, "")


def test_only_a_job_that_no_template_could_run_is_flagged(desk):
    def is_flagged(options):
        return bool(desk.controller.never(desk.job(desk.submit(options))))

    assert [is_flagged(f"{more} -R rusage[mem=100G]") for more in ("", "-q local", "-W 3:00")] == [False, True, True]
    assert [is_flagged(f"-n {tasks}") for tasks in (42, 500)] == [False, True]


def test_why_says_that_a_host_is_on_its_way_or_why_none_is(desk):
    desk.do("bsub -n 2 -R rusage[lic=2] sleep 9000", "session", "advance 1", "bsub sleep 9000", "advance 20")
    assert "A host of template small is on its way: provider cloud was asked at" in notes(desk, 2)
    assert desk.why(2)["summary"].endswith(". A host is on its way.")
    desk.do("bsub -R rusage[lic=1] true", "bsub -q local true", "bsub -J a[1-3] -n 16 -R span[hosts=1] sleep 999")
    assert "XCE will ask provider cloud for a host of template big within 10" in notes(desk, "5[1]")
    desk.do("bsub -R rusage[mem=1T] true", "advance 30")
    assert "another host would not let it start" in notes(desk, 3)
    assert "queue local has no templates" in notes(desk, 4)
    assert "Template big is at its maximum of 2 hosts" in notes(desk, "5[3]")
    assert "does not fit the hosts of small and big" in notes(desk, 6)


def test_badmin_lists_the_requests(desk):
    desk.do("bsub -J a[1-8] sleep 900", "advance 3m")
    (provider,) = json.loads(desk.do("badmin rc view -json"))["providers"]
    assert [(each["name"], each["joined"]) for each in provider["templates"]] == [("small", 2), ("big", 0)]
    assert ["small-1-2", "small-1-2", "joined"] in [line.split()[:3] for line in desk.do("badmin rc view").splitlines()]


def test_a_providers_maximum_is_shared_by_its_templates():
    desk = Desk(FIXED + CLOUD.replace("script_path", "max_hosts = 3\nscript_path"))
    desk.do("bsub -J a[1-6] sleep 900", "bsub -J b[1-5] -R rusage[mem=200G] sleep 900", "advance 1m")
    assert requested(desk) == {"small": 1, "big": 2}


def test_a_replay_reports_the_wait_for_booting_and_the_host_hours():
    workload = Workload("made up")
    workload.arrivals.extend(Arrival(str(n), 7200 * n, 3180, 4, None, "ann") for n in range(3))
    facts = run_replay(workload, set_up(workload, config_of(CLOUD))).facts()
    assert (facts["mean_wait"], facts["procs"]) == (120, 4)
    assert facts["elastic"] == {"small": {"hosts": 3, "host_hours": 3.0}}
    assert facts["utilisation"] == round(3180 / 3480, 4)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('provider = "cloud"', 'provider = "clod"', "unknown provider"),
        ("max_hosts = 10", "", "max_hosts is missing"),
        ("max_hosts = 10", "max_host = 10", "max_hosts"),
        ("slots = 4", "slots = 0", "without slots"),
        ('"small", ', '"smal", ', "unknown template"),
        ('script_path = "/opt/cloud"', "", "script_path is missing"),
        ('script_path = "/opt/cloud"', 'script_path = "/opt/cloud"\nhost_names = ["ip-[9-1]"]', "host_names.*rises"),
    ],
)
def test_mistakes_in_the_configuration_are_named(old, new, message):
    with pytest.raises(ConfigError, match=message):
        config_of(CLOUD.replace(old, new, 1))


def test_why_says_that_a_job_would_outlast_every_template():
    desk = Desk(CLOUD.replace('["small", "big"]', '["big"]').replace('"2h"', '"1h"') + FIXED)
    desk.do("bsub -n 8 true", "bsub -n 8 -W 90 true", "advance 30")
    assert "without -W it counts as 1 h, and a host lasts under 1 h" in notes(desk, 1)
    assert "it may run for 1 h 30 min" in notes(desk, 2)
