import grp
import pwd

import pytest

from tests.fast.core.scheduler.site import Site, config_of
from tests.fast.core.scheduler.test_fair_share import flood, starts
from tests.fast.import_lsf.test_import import section
from xce.import_lsf import import_lsf

GROUPS = "GROUP_NAME GROUP_MEMBER USER_SHARES"


@pytest.fixture
def convert(tmp_path):
    def run(queue=(), groups=(), users=(), params=(), partitions=()):
        files = {
            "lsb.hosts": section("Host", "HOST_NAME MXJ", "h1 10")
            + "".join(section("HostPartition", "HOSTS = all", f"USER_SHARES = {each}") for each in partitions),
            "lsb.queues": section("Queue", "QUEUE_NAME = normal", *queue),
            "lsb.users": section("UserGroup", GROUPS, *groups) + section("User", "USER_NAME MAX_PEND_JOBS", *users),
            "lsb.params": section("Parameters", *params),
        }
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        imported = import_lsf(tmp_path)
        return imported.toml, [note.setting for note in imported.notes if note.setting != "HOST_NAME"]

    return run


@pytest.mark.parametrize(
    ("shares", "groups", "wanted"),
    [
        ("[default, 1]", ["lab (u1 u2 u3 u4) ()"], [20, 20, 20, 20, 20]),
        ("[default, 1]", ["lab (u1 u2 u3 u4) ([u1, 9] [default, 1])"], [20, 20, 20, 20, 20]),
        ("[lab@, 2] [others, 2]", ["lab (u1 u2 u3 u4) ()"], [20, 20, 20, 20, 20]),
        ("[lab, 4] [u5, 1]", ["lab (u1 u2 u3 u4) ([u1, 5] [default, 1])"], [50, 10, 10, 10, 20]),
        (
            "[lab, 1] [u5, 1]",
            ["in (u1 u2) ([default, 1])", "lab (in u3 u4) ([in, 4] [others, 1])"],
            [20, 20, 10, 0, 50],
        ),
        ("[site, 1]", ["site (all) ([u5, 6] [default, 1])"], [10, 10, 10, 10, 60]),
    ],
)
def test_the_imported_cluster_divides_as_lsf_would(convert, shares, groups, wanted):
    site, users = Site(convert([f"FAIRSHARE = USER_SHARES[{shares}]"], groups)[0]), ["u1", "u2", "u3", "u4", "u5"]
    flood(site, *users)
    counts = starts(site)
    assert [counts.get(user, 0) for user in users] == wanted


def test_host_partitions(convert):
    toml, notes = convert(partitions=["[u1, 3] [default, 1]", "[u2, 1]"])
    assert (config_of(toml).picker, config_of(toml).shares) == ("fairshare", {"u1": 3, "default": 1})
    assert notes == ["USER_SHARES"]


def test_unix_groups(convert):
    name = next(iter({group.gr_name for group in grp.getgrall()} - {user.pw_name for user in pwd.getpwall()}))
    queue = [f"USERS = {name} root ~u1", "FAIRSHARE = USER_SHARES[[ldap@, 2] [lab, 1]]"]
    toml, notes = convert(queue, ["lab (u1 chem/ root) ()"])
    config = config_of(toml)
    assert {key: (group.members, group.unix_groups) for key, group in config.groups.items()} == {
        "chem": ((), ("chem",)),
        "lab": (("u1", "root"), ("chem",)),
        name: ((), (name,)),
        "ldap": ((), ("ldap",)),
    }
    queue = config.queues["normal"]
    assert (queue.users, queue.except_users, queue.shares) == ((name, "root"), ("u1",), {"ldap@": 2, "lab": 1})
    assert notes == []


def test_limits_on_submissions(convert):
    toml, notes = convert(
        groups=["lab (u1 u2) ()"],
        users=["u1 5", "lab@ 7", "lab 9", "default 100", "ldap@ 3"],
        params=["MAX_PEND_JOBS = 5000", "MAX_JOB_ARRAY_SIZE = 2000"],
    )
    config = config_of(toml)
    assert [config.pending_limit(user) for user in ("u1", "u2", "u3")] == [5, 7, 100]
    assert (config.groups["lab"].max_pending_jobs, config.max_pending_jobs, config.max_array_size) == (9, 5000, 2000)
    assert notes == ["MAX_PEND_JOBS"]
