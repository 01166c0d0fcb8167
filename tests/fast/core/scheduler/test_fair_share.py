"""The share tree, and the ways in which a user might try to gain from it."""

from collections import Counter

import pytest

from tests.fast.core.scheduler.site import Site, config_of, hosts
from xce.explain.shares import shares, shares_text
from xce.model.changes import ClusterState, PastUse, Snapshot
from xce.model.errors import ConfigError

FAIR = '[cluster]\npicker = "fairshare"\n'
ONE_TO_TEN = hosts(22) + FAIR + "[users.bob]\nshares = 10\n"


def starts(site, rounds=10):
    """By user, in that many rounds of jobs that take an hour."""
    counts = Counter()
    for _ in range(rounds):
        site.cluster.session()
        counts.update(job.spec.request.user for job in site.controller.started())
        site.do("advance 1h")
    return dict(counts)


def flood(site, *users, options=""):
    for user in users:
        site.submit(f"{options} -J 'a[1-400]'", "sleep 3600", user)


def tree(site, queue=None):
    return {"/".join(node.path): node.shares for node in site.controller.shares(queue)}


@pytest.mark.parametrize("options", ["", "-P mine", "-P p{}", "-G mine", "-G g{}", "-G bob", "-sp 100", "btop"])
def test_nothing_that_a_user_writes_gains_a_share(options):
    site = Site(ONE_TO_TEN)
    flood(site, "bob")
    for number in range(400):
        job = site.submit(options.removeprefix("btop").format(number), "sleep 3600", "ann")
        if options == "btop":
            site.do(f"user ann btop {job}")
    assert starts(site) == {"ann": 20, "bob": 200}


def test_stored_use_under_made_up_names_counts_and_is_kept():
    now = Site(ONE_TO_TEN).began
    past = [PastUse(f"p{number}", f"g{number % 2}", "ann", 3600.0, now) for number in range(100)]
    site = Site(ONE_TO_TEN, snapshot=Snapshot(ClusterState(), (), past)).restarted()
    assert [(node.path, node.used) for node in site.controller.shares()][-1] == (("default", "", "ann"), 360_000)
    site.reload(ONE_TO_TEN + "[projects.p7]")
    assert {node.path[0]: node.used for node in site.controller.shares()} == {"default": 356_400, "p7": 3600}
    flood(site, "ann", "bob")
    assert starts(site, 1) == {"bob": 22}


def test_only_members_may_name_a_project():
    toml = hosts(1) + '[groups.lab]\nmembers = ["bob"]\n[projects.urgent]\npriority = 9\nmembers = ["lab", "eve"]\n'
    site = Site(toml)
    assert "User ann is not a member of the project urgent" in site.refusal("user ann bsub -P urgent work")
    anns = site.submit(user="ann")
    assert "not a member" in site.refusal(f"user ann bmod -P urgent {anns}")
    eves, bobs = site.submit("-P urgent", user="eve"), site.submit("-P urgent", user="bob")
    site.reload(toml.replace(', "eve"', ""))  # her pending job loses the priority
    site.cluster.session()
    assert site.states(anns, eves, bobs) == "PEND PEND RUN"


def test_a_default_project_with_members_is_closed_to_made_up_projects_too():
    site = Site(hosts(1) + "[projects.default]\nmembers = []\n[projects.open]")
    assert "project default" in site.refusal("bsub work") and "project default" in site.refusal("bsub -P x work")
    site.submit("-P open")


def test_only_an_administrator_moves_a_started_jobs_use():
    groups = '[groups.one]\nmembers = ["ann"]\n[groups.two]\nmembers = ["ann"]\n'
    site = Site(hosts(1) + FAIR + 'admins = ["boss"]\n[projects.big]\n[queues.normal]\n[queues.other]\n' + groups)
    job = site.start("-P mine", user="ann")
    for change in ("-P big", "-G two"):
        assert "only an administrator" in site.refusal(f"user ann bmod {change} {job}")
    site.do(f"user ann bmod -P label {job}", "advance 1h", f"user ann bswitch other {job}", "advance 1h")
    assert site.controller.shares()[-1].used == pytest.approx(7200, rel=0.01)
    site.do(f"user boss bmod -P big {job}")
    assert {node.path[0]: node.running for node in site.controller.shares()} == {"default": 0, "big": 1}


@pytest.mark.parametrize(("declared", "running"), [("[projects.big]", 2), ("", 4)])
def test_made_up_projects_have_one_limit_where_projects_are_declared(declared, running):
    site = Site(hosts(8) + f'[limits.each]\nper = "project"\nslots = 1\n{declared}')
    jobs = [site.start(f"-P {project}") for project in ("big", "a", "b", "c")]
    assert site.states(*jobs).count("RUN") == running


def test_naming_a_user_as_a_group_does_not_draw_on_their_limit():
    site = Site(hosts(2) + '[limits.bobs]\nusers = ["bob"]\nslots = 1')
    assert site.states(site.start("-G bob", user="ann"), site.start(user="bob")) == "RUN RUN"


def test_an_old_job_in_another_queue_lends_no_place_to_btop():
    site = Site(hosts(1) + "[queues.normal]\n[queues.off]\nactive = false")
    _, bobs, anns = site.submit("-q off", user="ann"), site.submit(user="bob"), site.submit(user="ann")
    site.do(f"user ann btop {anns}")
    site.cluster.session()
    assert site.states(bobs, anns) == "RUN PEND"


@pytest.mark.parametrize(
    ("levels", "wanted"),
    [
        ("", {"a": 30, "b": 30, "c": 60}),
        ('share_levels = ["user"]', {"a": 40, "b": 40, "c": 40}),
        ('share_levels = ["user", "group"]', {"a": 40, "b": 40, "c": 40}),
        ('share_levels = ["group"]', {"a": 60, "c": 60}),
    ],
)
def test_the_site_chooses_the_levels(levels, wanted):
    site = Site(hosts(12) + FAIR + levels + '\n[groups.lab]\nmembers = ["a", "b"]')
    flood(site, *"abc")
    assert starts(site) == wanted
    assert shares_text(shares(site.controller)).count("\n") > 5


def test_a_real_group_named_others_shares_its_node_with_the_remaining_users():
    site = Site(
        hosts(2)
        + """[queues.normal]\nshares = { others = 1 }\n[groups]
        others = { members = ["a"], member_shares = { a = 1, default = 1 } }"""
    )
    flood(site, "a", "b")
    assert starts(site) == {"a": 10, "b": 10}


@pytest.mark.parametrize(
    ("assignments", "wanted"),
    [
        ("default = 1", {"a": 30, "b": 30, "c": 30, "d": 30}),
        ("a = 3, default = 1", {"a": 60, "b": 20, "c": 20, "d": 20}),
        ("flat = 1, default = 1", {"a": 40, "c": 40, "d": 40}),
        ('"flat@" = 2, default = 1', {"a": 40, "b": 40, "c": 20, "d": 20}),
        ("split = 4, others = 2", {"a": 60, "b": 20, "c": 40}),
        ("flat = 1, b = 2", {"a": 40, "b": 80}),
        ("top = 1, d = 1", {"a": 30, "b": 10, "c": 20, "d": 60}),
    ],
)
def test_share_assignments(assignments, wanted):
    site = Site(
        hosts(12)
        + f"""[queues.normal]\nshares = {{ {assignments} }}\n[groups]
        flat.members = ["a", "b"]
        split = {{ members = ["a", "b"], member_shares = {{ a = 3, default = 1 }} }}
        top = {{ members = ["a", "b", "c"], member_shares = {{ split = 2, c = 1 }} }}"""
    )
    flood(site, *"abcd")
    assert starts(site) == wanted


def test_each_queue_has_its_own_tree():
    queues = '[queues.x]\nshares = { a = 3, b = 1 }\nhosts = "h1"\n[queues.y]\nshares = { a = 1, b = 3 }\nhosts = "h2"'
    site = Site(hosts(4, 4) + queues)
    flood(site, "a", "b", options="-q y")
    assert starts(site, 1) == {"a": 1, "b": 3}
    assert (tree(site, "x")["default/a"], tree(site, "y")["default/a"]) == (3, 1)
    assert "USER_SHARES:  [a, 1] [b, 3]" in site.do("bqueues -r y")
    told = shares(site.controller)
    assert told.summary.startswith("In queue y: ") and "Queue x" in shares_text(told)
    assert [sum(row.pending for row in rows if row.level == "user") > 0 for rows in told.queue_trees.values()] == [0, 1]
    flood(site, "a", options="-q x")
    assert starts(site, 1)["a"] >= 4


def test_g_chooses_among_a_users_groups():
    groups = '[groups]\none.members = ["a"]\ntwo.members = ["a"]\nopen = {}\n'
    for option, group in (("", "one"), ("-G two", "two"), ("-G open", "one")):
        site = Site(hosts(1) + groups + "[queues.normal]\nshares = { one = 1, two = 2, open = 9 }")
        site.start(option, user="a")
        assert list(tree(site, "normal")) == ["default", f"default/{group}"]


def test_a_user_without_shares_is_served_last_or_refused():
    toml = hosts(1) + "[queues.normal]\nshares = { a = 1 }\n"
    site = Site(toml)
    assert site.states(site.submit(user="b"), site.start(user="a")) == "PEND RUN"
    assert "has no shares" in Site(toml + "[cluster]\nstrict_lsf = true").refusal("user b bsub work")


def test_members_of_unix_groups_count_everywhere_and_outlive_a_restart():
    toml = (
        hosts(4)
        + """[cluster]\nadmin_groups = ["lab"]\n[groups.lab]\nmembers = ["eve"]\nunix_groups = ["domain users"]
        [queues.normal]\nusers = ["lab"]\nshares = { lab = 5 }\n[projects.p]\nmembers = ["lab"]
        [limits.lab]\ngroups = ["lab"]\nslots = 1"""
    )
    site = Site(toml)
    site.refusal("user ann bsub work")
    site.controller.set_unix_members({"domain users": ("ann", "eve")})
    site = site.restarted()
    site.reload(toml)
    assert site.states(site.start("-P p -G lab", user="ann"), site.start(user="eve")) == "RUN PEND"
    assert tree(site, "normal")["p/lab"] == 5
    assert site.do("bugroup lab").split()[-2:] == ["eve", "ann"] and site.do("busers lab").split()[-6] == "2"
    site.do("user ann badmin qclose normal", "user ann badmin qopen normal")
    site.controller.set_unix_members({"domain users": ()})
    site.refusal("user ann badmin qclose normal")
    site.refusal("user ann bsub work")
    site.submit(user="eve")


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("[cluster]\nshare_levels = []", "needs a level"),
        ('[cluster]\nshare_levels = ["users"]', 'Did you mean "user"'),
        ("[cluster]\nshares = 3", "cluster.shares: expected a table"),
        ('[cluster]\nadmin_groups = ["x"]', "unknown group"),
        ('[queues.q]\nshares = { "x@" = 1 }', "unknown group"),
        ("[queues.q]\nshares = { a = 0 }", "more than zero"),
        ("[queues.q]\nshares = { default = 1, others = 1 }", "keep one"),
        ('[queues.q]\npicker = "fcfs"\nshares = { a = 1 }', "only for the picker"),
        ("[groups.a]\nmember_shares = { b = 1 }\n[groups.b]\nmember_shares = { a = 1 }", "above its parent"),
    ],
)
def test_wrong_settings(toml, message):
    with pytest.raises(ConfigError, match=message):
        config_of(toml)
