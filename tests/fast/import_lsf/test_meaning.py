"""An imported configuration schedules as LSF's files meant, and the report says what it leaves out."""

import tomllib

import pytest

from tests.fast.core.scheduler.site import Site
from tests.fast.import_lsf.test_import import section
from xce.cli.import_lsf import import_lsf as command
from xce.import_lsf import import_lsf

QUEUES = section("Queue", "QUEUE_NAME = q1") + section("Queue", "QUEUE_NAME = q2")
HOSTS = section("Host", "HOST_NAME MXJ", "h1 8", "h2 8")
UNIT = "LSF_UNIT_FOR_LIMITS=MB\n"


@pytest.fixture
def convert(tmp_path):
    def run(**files):
        for name, text in files.items():
            (tmp_path / name.replace("_", ".")).write_text(text)
        return import_lsf(tmp_path)

    return run


def limit(layout, key, value):
    if layout == "lines":
        return section("Limit", "NAME = a", f"{key} = {value}", "JOBS = 1")
    return section("Limit", f"NAME {key} JOBS", f"a ({value}) 1")


@pytest.mark.parametrize("layout", ["lines", "table"])
@pytest.mark.parametrize("ending", ["", "S"])
@pytest.mark.parametrize(("word", "flag"), [("PROJECT", "-P p"), ("QUEUE", "-q q"), ("HOST", "-m h"), ("USER", "u")])
@pytest.mark.parametrize(
    ("prefix", "value", "running"),  # of two jobs for the first name and then two for the second
    [
        ("", "all", "RUN PEND PEND PEND"),
        ("", "all ~{}1", "RUN RUN RUN PEND"),
        ("", "{0}1 {0}2 ~{0}2", "RUN PEND RUN RUN"),
        ("PER_", "all", "RUN PEND RUN PEND"),
        ("PER_", "-", "RUN PEND RUN PEND"),
        ("PER_", "all ~ {}1", "RUN RUN RUN PEND"),
        ("PER_", "{0}1 {0}2", "RUN PEND RUN PEND"),
    ],
)
def test_each_filter_of_a_limit(convert, layout, ending, word, flag, prefix, value, running):
    resources = limit(layout, prefix + word + ending, value.format(flag[-1]))
    imported = convert(lsb_queues=QUEUES, lsb_hosts=HOSTS, lsb_resources=resources)
    site = Site(imported.toml)
    jobs = [site.start(user=f"u{n}") if word == "USER" else site.start(f"{flag}{n}") for n in (1, 1, 2, 2)]
    assert site.states(*jobs) == running
    assert not [note for note in imported.notes if note.file == "lsb.resources"]


@pytest.mark.parametrize("lines", [["PROJETS = p1"], ["PER_LIC_PROJECT = all"], ["USERS = a", "PER_USER = b"]])
def test_a_limit_with_a_filter_that_cannot_be_kept_is_left_out(convert, lines):
    imported = convert(lsb_resources=section("Limit", "SLOTS = 1", *lines))
    assert "limits" not in tomllib.loads(imported.toml)
    assert ["the limit is left out" in note.reason for note in imported.notes] == [True]


def test_dispatch_windows_suspend_no_job(convert):
    hosts = section("Host", "HOST_NAME MXJ DISPATCH_WINDOW", "h1 8 (0:00-2:00 4:00-5:00)")
    queues = section("Queue", "QUEUE_NAME = q", "DISPATCH_WINDOW = 1:00-3:00", "RUN_WINDOW = 0:00-9:00")
    site = Site(convert(lsb_hosts=hosts, lsb_queues=queues).toml)
    first = site.start()
    site.do("advance 150m")
    second = site.start()
    site.do("advance 3h")
    assert (site.started(first), site.states(first, second)) == (3600, "RUN PEND")


def test_exclude_requeues_to_another_host(convert):
    queues = section("Queue", "QUEUE_NAME = q", "REQUEUE_EXIT_VALUES = 3 EXCLUDE(4)")
    site = Site(convert(lsb_hosts=HOSTS, lsb_queues=queues).toml)
    job = site.start()
    places = [site.where(job)]
    for code in (3, 4):
        site.do(f"finish {job} {code}", "session")
        places.append(site.where(job))
    assert places[0] == places[1] != places[2] and site.state(job) == "RUN"
    assert "REQUEUE_EXIT_VALUES:  3 EXCLUDE(4)" in site.do("bqueues -l")


@pytest.mark.parametrize(
    ("files", "setting"),
    [
        ({"lsf_conf": UNIT + 'LSB_ESUB_METHOD="site"'}, "LSB_ESUB_METHOD"),
        ({"lsf_conf": UNIT + "export LSB_NEVER_HEARD_OF=1"}, "LSB_NEVER_HEARD_OF"),
        ({"lsf_conf": UNIT + "LSB_JOB_MEMLIMIT=N"}, "LSB_JOB_MEMLIMIT"),
        ({"lsf_datamanager": ""}, "File"),
        ({"lsb_params": section("Parameters", "RESOURCE_RESERVE_PER_TASK = 1")}, "RESOURCE_RESERVE_PER_TASK"),
        ({"lsb_params": section("Parameters", "JOB_ACCEPT_INTERVAL = 1")}, "JOB_ACCEPT_INTERVAL"),
        ({"lsb_users": section("User", "USER_NAME MAX_JOBS MAX_JOBS", "a 1 2")}, "MAX_JOBS"),
    ],
)
def test_a_setting_that_loses_its_meaning_gets_a_note(convert, files, setting):
    assert [note.setting for note in convert(lsb_queues=QUEUES, **files).notes] == [setting]


def test_the_report_names_the_settings_that_get_no_note(convert, tmp_path, capfd):
    convert(lsb_queues=QUEUES, lsf_conf=UNIT + "LSF_LIM_PORT=7869\nLSB_JOB_MEMLIMIT=y")
    command(tmp_path)
    assert capfd.readouterr().err.endswith(
        "Every setting in the other files was carried over, "
        "except those of LSF's own installation and daemons: LSF_LIM_PORT.\n"
    )


@pytest.mark.parametrize("line", ["LSF_SERVERDIR=${LSF_TOP}/10.1/linux/etc", "LSF_SERVERDIR=/not/here/etc", ""])
def test_the_sites_hooks_are_found(tmp_path, line):
    (folder := tmp_path / "10.1/linux/etc").mkdir(parents=True)
    (folder / "esub.a").touch()
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf/lsb.queues").write_text(QUEUES)
    keys = f'{UNIT}LSF_TOP={tmp_path}\n{line}\nLSB_ESUB_METHOD="a b"\nLSB_SUB_COMMANDNAME=Y\n'
    (tmp_path / "conf/lsf.conf").write_text(keys)
    imported = import_lsf(tmp_path)
    cluster = tomllib.loads(imported.toml)["cluster"]
    assert (cluster["server_dir"], cluster["esub_method"]) == (str(folder), ["a", "b"])
    assert not [note for note in imported.notes if note.file.endswith("lsf.conf")]


def test_dynamic_resources_are_reported_where_the_resource_map_says(convert):
    places = {"own": "[default]", "lead": "[all]", "pair": "[h2 h1]", "one": "[h2]"}
    declared = (f"{name} Numeric 30 N ()" for name in (*places, "unmapped"))
    imported = convert(
        lsf_shared=section("Resource", "RESOURCENAME TYPE INTERVAL INCREASING DESCRIPTION", *declared),
        lsf_cluster_x=section("Parameters", "LSF_ELIM_RESTARTS=3", "LSF_ELIM_BLOCKTIME=15")
        + section("Host", "HOSTNAME", "h1", "h2")
        + section("ResourceMap", "RESOURCENAME LOCATION", *(f"{name} ({where})" for name, where in places.items())),
    )
    config = Site(imported.toml).controller.config
    assert {name: (each.elim, each.shared, each.elim_hosts) for name, each in config.resources.items()} == {
        "own": (True, None, ()),
        "lead": (True, 0, ()),
        "pair": (True, 0, ("h2", "h1")),
        "one": (True, None, ("h2",)),
        "unmapped": (True, 0, ()),
    }
    assert (config.elim_restarts, config.elim_block_time) == (3, 15)
    assert not [note for note in imported.notes if "shared" in note.file or "ResourceMap" in str(note)]


def test_a_sites_own_index_keeps_its_direction_in_a_queues_threshold(convert):
    declared = ("nfs Numeric 30 Y", "scratch Numeric 30 N", "filer Numeric 30 Y")
    imported = convert(
        lsf_shared=section("Resource", "RESOURCENAME TYPE INTERVAL INCREASING", *declared),
        lsf_cluster_x=section("Host", "HOSTNAME", "h1", "h2")
        + section("ResourceMap", "RESOURCENAME LOCATION", "nfs [default]", "scratch [default]", "filer [all]"),
        lsb_queues=section("Queue", "QUEUE_NAME = normal", "nfs = 5", "scratch = 20"),
    )
    resources = Site(imported.toml).controller.config.resources
    assert [name for name, each in resources.items() if each.increasing] == ["nfs"]
    assert "nfs<=5 && scratch>=20" in imported.toml
    assert sum("can be increasing" in str(note) for note in imported.notes) == 1


def test_a_dynamic_resource_that_license_scheduler_manages_follows_its_server(convert):
    imported = convert(
        lsf_shared=section("Resource", "RESOURCENAME TYPE INTERVAL", "sim Numeric 30"),
        lsf_licensescheduler=section("ServiceDomain", "NAME = lan", "LIC_SERVERS = ((1700@lic))")
        + section("Feature", "NAME = sim", "CLUSTER_DISTRIBUTION = lan(x 1)"),
    )
    resource = Site(imported.toml).controller.config.resources["sim"]
    assert (resource.elim, resource.flexlm.feature) == (False, "sim")
