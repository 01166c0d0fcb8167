"""A usage report charges a job's memory as charging the whole job again would."""

from random import Random

import pytest

from tests.fast.core.scheduler.site import GB, Site, hosts
from xce.model.job import Outcome, Usage
from xce.model.orders import AttemptId, Ended, Running

CONFIG = """
[queues.normal]
when_preempted = "requeue"
[queues.urgent]
priority = 90
preempts = ["normal"]
[limits.each]
per = ["user", "host"]
mem = "12G"
"""
REQUESTS = (
    "",
    "-R 'rusage[mem=2G]'",
    "-R 'rusage[mem=5G]'",
    "-n 2 -R 'span[ptile=1]'",
    "-q urgent -R 'rusage[mem=9G]'",
)


@pytest.mark.parametrize("seed", range(3))
def test_decisions_and_free_memory_equal_those_after_a_reload(seed):
    random = Random(seed)
    site, reloaded = both = [Site(CONFIG + hosts(4, 4, 4)) for _ in range(2)]
    for _ in range(40):
        options, command = random.choice(REQUESTS), f"sleep {random.randrange(30, 300)}"
        for each in both:
            each.submit(options, command)
        for job in site.controller.started():
            for _ in range(random.randrange(3)):
                report = Running(AttemptId.of(job), Usage(mem=random.choice([0, 1, 2, 3, 6]) * GB))
                for other in site.controller.report_usage(job.run.allocation.buckets[0].host, [report]):
                    site.controller.report(other)
                reloaded.controller.report(report)
        reloaded.controller.reconfigure(reloaded.controller.config)
        for each in both:
            each.cluster.advance(20)
        assert site.controller.hosts() == reloaded.controller.hosts()
        assert site.do("bjobs -a") == reloaded.do("bjobs -a")


def test_usage_is_not_written_to_the_journal():
    site = Site(hosts(4))
    job = site.job(site.start())
    site.controller.report(Running(AttemptId.of(job), Usage(mem=GB)))
    assert not site.controller.take_changes()
    assert site.controller.hosts()[0].free["mem"] == 15 * GB


def test_only_usage_of_the_current_attempt_from_the_jobs_own_host_takes_the_short_path():
    site = Site(hosts(4, 4))
    attempt = AttemptId.of(site.job(site.start("-m h1")))
    report = Running(attempt, Usage(mem=2 * GB))
    site.controller.report(Running(attempt, Usage(mem=GB)))
    others = [Running(attempt._replace(attempt=0), Usage()), Ended(attempt, Outcome(0, 0), Usage())]
    assert site.controller.report_usage("h2", [report]) == site.controller.report_usage("gone", [report]) == [report]
    assert site.controller.report_usage("h1", [report, *others]) == others
    assert site.job(attempt.job).usage == report.usage
