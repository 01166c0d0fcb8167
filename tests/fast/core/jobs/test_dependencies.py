import pytest

from tests.fast.core.scheduler.site import Site, hosts


@pytest.fixture
def site():
    return Site(hosts(100))


def verdict(site, job):
    return (
        "met" if site.state(job) == "RUN" else {"dependency": "waits", "dependency_never": "never"}[site.codes(job)[0]]
    )


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("1", "met"),
        ("done(good) && exit(bad)", "met"),
        ("done(2)", "never"),
        ("ended(2) && post_done(1) && post_err(2)", "met"),
        ("exit(1)", "never"),
        ("exit(2,3)", "met"),
        ("exit(2, > 3)", "never"),
        ("exit(2,!=4)", "met"),
        ("started(busy) && started(1)", "met"),
        ("started(held)", "waits"),
        ("!done(3)", "met"),
        ("!done(1)", "never"),
        ("done(2) || done(3)", "waits"),
        ("done(2) && done(3)", "never"),
        ("done(1) || done(2) && done(3)", "met"),
        ("(done(1) || done(2)) && done(3)", "waits"),
        ("ended(b*)", "waits"),
        ('ended("g*")', "met"),
        ("done(5)", "never"),
        ("ended(arr)", "waits"),
        ("done(5[1-2]) && exit(arr[3])", "met"),
        ("numdone(5, >= 2) && numexit(5, == 1) && numended(5, 3)", "met"),
        ("numrun(5, == 2) && numstart(5, > 1) && numhold(5, == 0) && numpend(5, < 1)", "met"),
        ("numdone(5, > 3)", "waits"),
        ("numdone(5, > 4)", "never"),
        ("numended(5, *)", "waits"),
        ("numdone(5, *)", "never"),
    ],
)
def test_the_grammar(site, condition, expected):
    for options in ("-J good", "-J bad", "-J busy", "-J held -H", "-J 'arr[1-5]'"):
        site.start(options)
    site.do("finish 1", "finish 2 3", "finish 5[1-2]", "finish 5[3] 1")
    assert verdict(site, site.start(f"-w '{condition}'")) == expected


@pytest.mark.parametrize("condition", ["done(9)", "done(nobody)", "done(anns)", "done(2[7])"])
def test_an_unknown_job_is_refused(site, condition):
    site.start("-J anns", user="ann")
    site.start("-J 'a[1-3]'")
    assert "No matching job" in site.refusal(f"bsub -w '{condition}' work")
    assert site.submit() == 3


def test_a_name_means_every_job_that_has_it_now(site):
    site.start("-J step"), site.start("-J step")
    job = site.start("-w 'done(step)'")
    site.start("-J step")
    site.do("finish 2", "session")
    assert verdict(site, job) == "waits"
    site.do("finish 1", "session")
    assert verdict(site, job) == "met"


def test_a_pipeline_that_is_run_again_does_not_wait_on_its_last_failure(site):
    for code, expected in ((1, "never"), (0, "met")):
        first, second = site.start("-J align"), site.start("-w 'done(align)'")
        site.do(f"finish {first} {code}", "session")
        assert verdict(site, second) == expected


def test_elements_wait_for_their_counterparts_by_position(site):
    site.start("-J 'a[1-4]'")
    site.do("finish 1[4]")
    site.start("-J 'b[10-40:10]' -w 'done(a[*])'")
    site.do("finish 1[2]", "finish 1[3] 1", "session")
    assert [verdict(site, f"2[{index}]") for index in (10, 20, 30, 40)] == ["waits", "met", "never", "met"]
    assert "pairs arrays of one size" in site.refusal("bsub -J 'c[1-3]' -w 'done(1[*])' work")


def test_ti_ends_a_chain_of_orphans_and_only_the_orphaned_elements(site):
    site.start("-J 'a[1-2]'")
    site.start("-ti -J 'b[1-2]' -w 'done(1[*])'")
    for before in range(2, 1500):
        site.submit(f"-ti -w {before}")
    site.do("finish 1[2] 1")
    assert site.states("2[1]", "2[2]", 1500) == "PEND EXIT EXIT"
    assert site.job(1500).outcome.term == "TERM_ORPHAN_SYSTEM"
    assert site.job(1500).outcome.detail == "Its dependency done(1499) can never be met: job 1499 is EXIT."
    assert site.job("2[2]").outcome.detail.endswith("job 1[2] is EXIT.")


def test_requeueing_the_failure_revives_a_hopeless_dependency(site):
    site.start()
    job = site.start("-w 1")
    site.do("finish 1 1", "brequeue -e 1", "session")
    assert verdict(site, job) == "waits"
    site = site.restarted()
    site.do("finish 1", "session")
    assert verdict(site, job) == "met"


def test_bmod_replaces_or_drops_a_dependency(site):
    site.start()
    second, third = site.start("-w 1"), site.start("-w 1")
    assert "itself" in site.refusal(f"bmod -w {second} {second}")
    site.do(f"bmod -w 'started(1)' {second}", f"bmod -wn {third}", "session")
    assert site.states(second, third) == "RUN RUN"
