import os
import time
from pathlib import Path

import pytest

from tests.fast.core.sweeps.world import World, config_of, host_of
from xce.core.hosts import owner_policy
from xce.explain.finished import suspension
from xce.model.errors import ConfigError, NotPermitted
from xce.model.job import State
from xce.model.orders import AttemptId, Recall
from xce.model.reasons import Code
from xce.worker.probes import owner_activity

AWAY = {"it": 60, "other_ut": 0.0, "on_battery": 0}
TYPING = AWAY | {"it": 0}


def desk_and_server(policy=""):
    return World(f'[hosts.desk]\nslots = 2\n[hosts.desk.owner]\nusers = ["dee"]\n{policy}\n[hosts.server]\nslots = 2')


def observe(world, load, seconds=5):
    """What the host is after each report."""
    seen = []
    for _ in range(seconds // 5):
        world.controller.report_load("desk", load)
        seen.append(world.controller.cluster_state.busy_hosts.get("desk"))
        world.cluster.advance(5)
    return seen


@pytest.mark.parametrize(
    ("load", "why", "off"),
    [
        (AWAY | {"it": 9.9}, owner_policy.ACTIVE, "idle = false"),
        (AWAY | {"on_battery": 1}, owner_policy.ON_BATTERY, "battery = false"),
        (AWAY | {"other_ut": 0.6}, owner_policy.LOADED, "load = false"),
    ],
)
def test_each_sign_makes_a_host_busy_unless_it_is_turned_off(load, why, off):
    assert observe(desk_and_server(), load, 30)[-1] == why
    assert not any(observe(desk_and_server(off), load, 30))


def test_xces_own_load_and_a_short_burst_count_for_nothing():
    world = desk_and_server()
    assert not any(observe(world, AWAY | {"ut": 1.0}, 60) + observe(world, AWAY | {"other_ut": 1.0}, 10))


def test_it_does_not_flap_even_across_a_restart():
    world = desk_and_server('calm = "1m"')
    world.job()
    seen = observe(world, AWAY | {"other_ut": 0.9}, 20)[-1:]
    for _ in range(5):
        seen += observe(world, AWAY, 50) + observe(world, AWAY | {"other_ut": 0.9}, 5)
    world.restart()
    assert set(seen + observe(world, AWAY, 55)) == {owner_policy.LOADED}
    assert observe(world, AWAY, 10)[-1] is None


def test_set_hours():
    world = desk_and_server('hours = "mon-fri 9:00-17:00"')
    seen = []
    for hours in (8.9, 0.2, 7.8, 0.2):
        world.cluster.advance(hours * 3600)
        seen.append(world.controller.cluster_state.busy_hosts.get("desk"))
    assert seen == [None, owner_policy.IN_HOURS, owner_policy.IN_HOURS, None]


def test_only_its_owner_claims_a_host_and_the_claim_runs_out():
    world = desk_and_server()
    world.job()
    for user, host in (("ann", "desk"), ("dee", "server")):
        with pytest.raises(NotPermitted, match=rf"hosts\.{host}\.owner"):
            world.controller.claim_hosts(user, [host], 60)
    world.controller.claim_hosts("dee", ["desk"], 60)
    world.restart()
    world.cluster.advance(59)
    assert world.controller.cluster_state.busy_hosts == {"desk": owner_policy.CLAIMED}
    world.cluster.advance(1)
    assert world.controller.cluster_state.busy_hosts == {}


def test_a_busy_host_has_its_chunks_recalled_and_gets_only_the_smallest_while_no_other_can():
    world = desk_and_server()
    sweep = world.sweep(10**6, "sleep 0.1")
    observe(world, AWAY, 30)
    theirs = [AttemptId.of(chunk) for chunk in world.chunks() if host_of(chunk) == "desk"]
    world.controller.report_load("desk", TYPING)
    world.controller.schedule()
    assert world.controller.drain()[1] == list(map(Recall, theirs))
    observe(world, TYPING, 15)
    assert world.hosts(sweep) == {"server": 2}
    world.controller.set_unavailable("server", "gone")
    world.granted.clear()
    observe(world, TYPING, 10)
    assert {(host, span.count) for _, host, span in world.granted} == {("desk", 1)}
    observe(world, AWAY, 140)
    assert world.granted[-1][2].count > 50


@pytest.mark.parametrize(
    ("jobs", "running", "new"),
    [
        ("run", State.RUN, State.RUN),
        ("keep_off", State.RUN, State.PEND),
        ("suspend", State.SSUSP, State.PEND),
        ("evict", State.PEND, State.PEND),
    ],
)
def test_what_becomes_of_ordinary_jobs(jobs, running, new):
    world = desk_and_server(f'jobs = "{jobs}"')
    first = world.job(hosts=("desk",))
    observe(world, TYPING, 10)
    second = world.job(hosts=("desk",))
    world.restart()
    observe(world, TYPING, 10)
    assert (world.record(first).state, world.record(second).state) == (running, new)
    if running is State.SSUSP:
        (cause,) = suspension(world.record(first))
        assert cause.text.startswith("the owner has taken host desk back (its owner is active)")
    if new is State.PEND:
        assert (Code.HOST_BUSY, "busy, because its owner needs it", 1) in world.reasons(second)
        assert world.controller.hosts()[0].status == "closed_Busy"
    observe(world, AWAY, 130)
    assert (world.record(first).state, world.record(second).state) == (State.RUN, State.RUN)


def test_a_host_that_suspends_jobs_ends_its_chunks_at_once():
    world = desk_and_server('jobs = "suspend"')
    sweep = world.sweep(4, "sleep 100")
    world.claim("desk")
    assert world.hosts() == {"server": 2}
    assert world.run_out(sweep) == 200


@pytest.mark.parametrize(("line", "complaint"), [("load = 50", "a share of the CPU"), ('jobs = "evcit"', "evict")])
def test_a_wrong_policy_is_refused(line, complaint):
    with pytest.raises(ConfigError, match=complaint):
        config_of(f"[hosts.desk.owner]\n{line}")


def test_a_mouses_battery_is_not_the_machines(tmp_path):
    for name, scope, expected in (("mouse", "POWER_SUPPLY_SCOPE=Device", False), ("BAT0", "", True)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "uevent").write_text(f"POWER_SUPPLY_STATUS=Discharging\n{scope}\n")
        assert owner_activity.on_battery(tmp_path) is expected


def test_a_desktops_idle_time_comes_from_logind(tmp_path, monkeypatch):
    sessions, loginctl = tmp_path / "sessions", tmp_path / "loginctl"
    sessions.mkdir()
    os.mkfifo(sessions / "2.ref")
    (sessions / "1").write_text("TYPE=wayland\nCLASS=greeter\nSTATE=active\n")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert owner_activity.desktop_idle_seconds(sessions) is None
    (sessions / "2").write_text("TYPE=x11\nCLASS=user\nSTATE=active\n")
    for hint, expected in (("no", 0), ("yes", 600)):
        loginctl.write_text(f"#!/bin/sh\necho IdleHint={hint}; echo IdleSinceHint={int((time.time() - 600) * 1e6)}")
        loginctl.chmod(0o755)
        assert owner_activity.desktop_idle_seconds(sessions) == pytest.approx(expected, abs=30)


def test_only_what_runs_below_a_shepherd_is_xces_own_load(tmp_path):
    fields = Path("/proc/self/stat").read_text().rpartition(") ")[2].split()
    for pid, name, parent, ticks in (
        (5, "xce-keeper", 1, 1),
        (6, "a) b", 5, 10),
        (7, "cc", 6, 100),
        (8, "game", 1, 1000),
    ):
        (tmp_path / str(pid)).mkdir()
        fields[1], fields[11:15] = str(parent), [str(ticks)] * 4
        (tmp_path / str(pid) / "stat").write_text(f"{pid} ({name}) {' '.join(fields)}")
    assert owner_activity.own_ticks(str(tmp_path)) == 444
