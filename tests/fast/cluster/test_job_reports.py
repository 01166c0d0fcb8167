"""Which of its jobs' reports a host sends when, and which orders a new leader repeats."""

from types import SimpleNamespace

import pytest

from tests.fast.core.scheduler.site import Site, hosts
from xce.cluster.agent import job_reports, schedule
from xce.cluster.agent.job_reports import USAGE_INTERVAL, JobReporter
from xce.cluster.transport.channel import WINDOW_BYTES
from xce.model.job import Outcome, Usage
from xce.model.orders import AttemptId, Ended, Resume, Running, SetLimits, Suspend
from xce.server.reconcile import reconcile

JOBS = [AttemptId(number, 0, 1) for number in range(1, 65)]


class Host:
    """Stands in for the channel, too."""

    now, backlog, is_stalled = 0, 0, False

    def __init__(self, monkeypatch):
        monkeypatch.setattr(job_reports, "uptime", lambda: self.now)
        self.reporter, self.messages = JobReporter(heartbeat=5), []
        self.reporter.on_connected(self, ())
        self.wait(USAGE_INTERVAL)
        self.report(JOBS, 100)
        assert self.sent() == [dict.fromkeys(JOBS, 100)]

    def put(self, message):
        self.messages.append({report.attempt: report.usage.mem for report in message.reports})

    def report(self, attempts, mem, **more):
        self.reporter.take([Running(attempt, Usage(mem=mem), **more) for attempt in attempts])

    def wait(self, seconds):
        for _ in range(seconds // 5):
            self.now += 5
            self.reporter.send_usage()

    def sent(self):
        messages, self.messages = self.messages, []
        return messages


@pytest.fixture
def host(monkeypatch):
    return Host(monkeypatch)


def test_steady_jobs_share_one_message_in_each_interval(host):
    for _ in range(3 * USAGE_INTERVAL // 5):
        for job in JOBS:
            host.report([job], 105)
        host.wait(5)
    assert host.sent() == [dict.fromkeys(JOBS, 105)] * 3


def test_in_a_large_cluster_usage_goes_less_often_and_urgent_reports_still_at_once(host):
    host.reporter.usage_factor = 3
    for step in range(1, 13):
        host.report(JOBS[:1], 100 * 2**step)
        host.wait(5)
    assert len(host.sent()) == 4
    for _ in range(6 * USAGE_INTERVAL // 5):
        host.report(JOBS[1:], 105)
        host.wait(5)
    assert sum(JOBS[1] in message for message in host.sent()) == 2
    host.report(JOBS[2:3], 101, is_urgent=True)
    assert host.sent() == [{JOBS[2]: 101}]


def test_large_changes_go_together_at_the_next_check_and_urgent_ones_at_once(host):
    host.report(JOBS[:1], 120)
    host.report(JOBS[1:2], 80)
    host.report(JOBS[2:3], 101, is_urgent=True)
    assert host.sent() == [{JOBS[2]: 101}]
    host.wait(5)
    assert host.sent() == [{JOBS[0]: 120, JOBS[1]: 80}]


@pytest.mark.parametrize("congestion", [(WINDOW_BYTES + 1, False), (1, True)])
def test_a_congested_channel_delays_usage_and_no_result(host, congestion):
    host.backlog, host.is_stalled = congestion
    host.report(JOBS[:2], 200, is_urgent=True)
    host.reporter.take([Ended(JOBS[0], Outcome(0, 0), Usage())])
    host.wait(USAGE_INTERVAL)
    assert host.sent() == [{JOBS[0]: 0}]
    host.backlog, host.is_stalled = 0, False
    host.wait(5)
    assert host.sent() == [{JOBS[1]: 200}]


def test_an_urgent_report_that_was_held_back_goes_at_the_next_check(host):
    for mem in (101, 102):  # at one of the two checks, all usage may be due anyway
        host.is_stalled = True
        host.report(JOBS[:1], mem, is_urgent=True)
        host.is_stalled = False
        host.wait(5)
        assert host.sent() == [{JOBS[0]: mem}]


def test_a_new_leader_gets_the_latest_usage_of_the_jobs_that_are_left(host):
    host.report(JOBS, 101)
    host.reporter.on_connected(host, JOBS[:2])
    host.wait(USAGE_INTERVAL)
    assert host.sent() == [dict.fromkeys(JOBS[:2], 101)]


def test_nodes_that_start_together_spread_out_and_keep_their_interval(monkeypatch):
    clock = SimpleNamespace(time=lambda: now)
    monkeypatch.setattr(schedule, "time", clock)
    seconds = set()
    for each in [schedule.Schedule(5) for _ in range(300)]:
        now = 1000.0
        now += each.delay()
        seconds.add(int(now) % 5)
        assert each.delay() == pytest.approx(5)
    assert len(seconds) == 5


def test_orders_are_repeated_only_for_jobs_that_either_side_has_changed():
    site = Site(hosts(4))
    plain, stopped, modified, amended = (site.start("-W 10") for _ in range(4))
    site.do(f"bstop {stopped}", f"bmod -W 5 {modified}")
    known = {job.id: AttemptId.of(job) for job in site.controller.started()}

    def repeated(amended):
        jobs = site.controller.started()
        orders = reconcile(site.controller, jobs, set(known.values()), same_lineage=True, amended=amended)
        return {(order.attempt.job, type(order)) for order in orders}

    needed = repeated({known[amended]})
    assert needed >= {(stopped, Suspend), (modified, SetLimits), (amended, Resume), (amended, SetLimits)}
    assert repeated(None) - needed == {(plain, SetLimits), (plain, Resume)}  # a host of the first release does not say
