"""bsub -s: a signal instead of a suspension when the run window closes."""

from tests.fast.core.scheduler.site import Site, hosts
from xce.model.job import EventKind

NIGHT = hosts(2) + '[queues.normal]\nrun_windows = ["01:00-02:00"]'


def signal_times(site, job):
    return [event.time for event in site.job(job).events if event.what is EventKind.SIGNALLED]


def test_a_job_runs_on_and_is_signalled_once_at_each_closing():
    site = Site(NIGHT)
    closings = [site.began + hours * 3600 for hours in (2, 26)]
    job, other = site.start("-s URG", "sleep 900000"), site.start("", "sleep 900000")
    site.do("advance 3h", f"bmod -sp 60 {job}", "session")
    assert site.states(job, other) == "RUN SSUSP"
    restarted = site.restarted()
    restarted.do("session")
    assert signal_times(site, job) == signal_times(restarted, job) == closings[:1]
    site.do("advance 1d")
    assert signal_times(site, job) == closings


def test_a_fatal_signal_ends_the_job():
    site = Site(NIGHT)
    job = site.start("-s KILL", "sleep 900000")
    site.do("advance 3h")
    assert (site.state(job), site.job(job).outcome.exit_code) == ("EXIT", 137)
