"""Advance reservations as their users meet them. The virtual clock starts on Monday, 1 January 2024 at 00:00."""

import pytest

from tests.fast.core.scheduler.site import Site, config_of, hosts
from tests.fast.core.sweeps.world import World
from tests.fast.explain.desk import Desk
from xce.model.advance_reservation import AdvanceReservation
from xce.model.errors import ConfigError
from xce.model.job import Term
from xce.model.reasons import Code
from xce.model.selection import JobRef
from xce.sim.replay import Replay, Setup
from xce.sim.workload import Arrival, Workload

HOUR, DAY = 3600, 86400
ADMIN = '[cluster]\nadmins = "boss"\n'
TWO = ADMIN + hosts(4, 4) + '[groups.cad]\nmembers = ["ann", "bob"]\n'
ONE = ADMIN + hosts(4)


def boss(site, *lines):
    return site.do(*(f"user boss {line}" for line in lines))


def wait(site, seconds):
    site.cluster.advance(seconds)


def test_replies_and_listings_have_lsfs_layout():
    site = Site(TWO)
    assert boss(site, "brsvadd -n 6 -m 'h2 h1' -u ann -b 6:0 -e 8:0") == 'Reservation "ann#0" is created\n'
    boss(site, "brsvadd -o -n 1 -unit host -R 'hname==h1' -u cad -t 12:0-14:0 -d 'tape out'")
    boss(site, "brsvadd -s -m h1 -t 0:23:0-1:1:30")
    site.start("-U ann#0 -n 3", user="ann")
    wait(site, 6 * HOUR)
    assert site.do("brsvs") == (
        "RSVID        TYPE      USER       NCPUS          RSV_HOSTS     TIME_WINDOW\n"
        "ann#0        user       ann         3/6    h2:3/4            1/1/6/0-1/1/8/0\n"
        "                                           h1:0/2\n"
        "cad#0       group       cad         0/4    h1:0/4            12:0-14:0 *\n"
        "system#0      sys    system           4    h1:0/4            0:23:0-1:1:30 *\n"
    )
    assert "Reservation Status: Active\nCreator: boss\n" in site.do("brsvs -l ann#0")
    assert "RUN Jobs: 1\n" in site.do("brsvs -l ann#0")
    assert "h2:3 / 4" in site.do("brsvs -w")
    assert "Reservation <ann#0>" in site.do("bjobs -UF 1")
    assert site.do("bjobs -u all -U ann#0 -noheader -o 'id rsvid'") == "1 ann#0\n"
    assert site.do("bhosts -noheader -o rsv") == "2\n1\n"
    assert " cad#0: 4 slots for cad, 12:0-14:0 * (inactive)\n" in site.do("bhosts -l h1")
    assert boss(site, "brsvmod -e +60 ann#0") == 'Reservation "ann#0" is modified\n'
    assert boss(site, "brsvdel cad#0") == "Reservation cad#0 is being deleted\n"
    wait(site, 3 * HOUR)
    changes = [(event.user, event.name, event.action) for event in site.controller.audit_log()]
    assert changes[3:] == [("boss", "ann#0", "modified"), ("boss", "cad#0", "deleted"), ("", "ann#0", "expired")]
    assert "ann#1" in boss(site, "brsvadd -n 1 -m h2 -u ann -b 20:0 -e 21:0")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("boss brsvadd -n 1 -m h1 -u ann -b 1:0 -e 1:05", "at least 10 minutes"),
        ("boss brsvadd -n 1 -m h1 -u ann -b 2020:1:1:1:0 -e 2:0", "has passed"),
        ("boss brsvadd -n 1 -m h1 -u ann -b 1:0", "either -b and -e"),
        ("boss brsvadd -n 1 -m h1 -u ann -t 0:0-24:0", "must end at some time"),
        ("boss brsvadd -n 1 -m h1 -u ann -t soon", "Bad time specification"),
        ("boss brsvadd -n 1 -m h9 -u ann -t 1:0-2:0", "Bad host name"),
        ("boss brsvadd -n 1 -u ann -t 1:0-2:0", "-m or -R"),
        ("boss brsvadd -n 2 -m h1 -u bob -t 3:7:0-3:9:0", "only 1 slot can be reserved; reservation mine"),
        ("boss brsvadd -n 1 -m h2 -u bob -t 1:0-2:0 -N mine", "already in use"),
        ("boss brsvadd -s -m all -b 3:7:0 -e 3:9:0", "Reservation mine has slots"),
        ("boss brsvadd -s -m h1 -t 1:0-2:0 -nosusp", "XCE does not support"),
        ("boss brsvmod -n 1 mine", "-n goes with addhost or rmhost"),
        ("boss brsvmod rmuser -u ann mine", "must keep a user"),
        ("boss brsvmod rmhost -m h1 mine", "no host"),
        ("boss brsvmod disable -td 2024:2:30-2024:3:1 mine", "Expected DATE-DATE"),
        ("boss brsvdel mien", "Invalid reservation ID; did you mean mine?"),
        ("ann brsvadd -n 1 -m h2 -u ann -t 1:0-2:0", "User permission denied"),
        ("ann brsvmod -o mine", "User permission denied"),
        ("ann brsvdel mine", "User permission denied"),
        ("bob bsub -U mine work", "cannot use the reservation. Job not submitted."),
        ("ann bsub -U mine -m h2 work", "not in the reservation"),
        ("ann bsub -U other work", "Invalid reservation ID"),
    ],
)
def test_bad_requests_name_the_cause_and_change_nothing(line, message):
    site = Site(TWO)
    boss(site, "brsvadd -N mine -n 3 -m h1 -u ann -t 6:0-8:0")
    before = site.do("brsvs -l")
    assert message in site.refusal(f"user {line}")
    assert site.do("brsvs -l") == before


def test_a_policy_lets_users_reserve_its_hosts_and_times():
    site = Site(TWO + '[advance_reservation_policies.day]\nusers = "cad"\nhosts = "h1"\nwindows = "8:00-18:00"\n')
    site.do("user ann brsvadd -n 1 -m h1 -u bob -t 5:9:0-5:11:0", "user ann brsvadd -n 1 -m h1 -u ann -b 8:0 -e 18:0")
    assert "these hosts" in site.refusal("user ann brsvmod addhost -m h2 bob#0")
    assert "at this time" in site.refusal("user ann brsvmod -e +1 ann#0")
    assert "administrator" in site.refusal("user ann brsvadd -s -m h1 -t 6:9:0-6:10:0")
    assert "denied" in site.refusal("user eve brsvadd -n 1 -m h1 -u eve -t 9:0-10:0")
    assert "denied" in site.refusal("user bob brsvdel bob#0")
    site.do("user ann brsvdel bob#0")


def test_brsvmod_changes_hosts_users_and_occurrences():
    site = Site(TWO)
    boss(site, "brsvadd -n 2 -m h1 -u ann -t 6:0-8:0", "brsvmod addhost -n 5 -m all ann#0")
    boss(site, "brsvmod rmhost -n 1 -m h1 ann#0", "brsvmod adduser -u bob ann#0", "brsvmod rmuser -u ann ann#0")
    reservation = site.controller.advance_reservations["ann#0"]
    assert (reservation.hosts, reservation.users) == ({"h1": 3, "h2": 3}, ("bob",))
    boss(site, "brsvmod disable -tn ann#0", "brsvmod disable -td 2-2024:1:3 ann#0")
    job = site.start("-U ann#0", user="bob")
    wait(site, 3 * DAY + 7 * HOUR)
    assert site.started(job) == 3 * DAY + 6 * HOUR
    assert "start time of an active" in site.refusal("user boss brsvmod -t 5:0-8:0 ann#0")


def test_without_any_reservation_u_is_ignored():
    site = Site(TWO)
    job = site.start("-U nosuch")
    assert (site.state(job), site.job(job).spec.ignored) == ("RUN", ("-U nosuch",))


def test_jobs_that_fit_before_maintenance_start_and_the_others_are_told_why():
    desk = Desk(ONE)
    boss(desk, "brsvadd -s -m all -b 2:0 -e 5:0")
    long, exact, unlimited = desk.start("-W 3:00"), desk.start("-W 2:00"), desk.start()
    assert desk.states(long, exact, unlimited) == "PEND RUN RUN"
    why = desk.why(long)
    assert "would overlap advance reservation system#0 for maintenance, from Mon Jan 1 02:00" in why["summary"]
    assert why["start_estimate"] == desk.began + 5 * HOUR
    assert desk.commands(long) == ["bmod -W 1:59 1"]
    assert "advance reservation (system#0)" in desk.do("bjobs -p")
    assert "cannot be extended" in desk.refusal(f"user me bmod -W 2:01 {exact}")
    wait(desk, HOUR + 1)
    late = desk.start()
    assert "with no run limit it counts as 1 h" in desk.why(late)["summary"]
    wait(desk, HOUR)
    assert "closed_Adm" in desk.do("bhosts -w")
    wait(desk, 3 * HOUR)
    assert desk.started(long) == desk.started(late) == 5 * HOUR
    assert dict(desk.job(long).waits) == {Code.ADVANCE_RESERVATION: 5 * HOUR}


def test_a_job_that_is_longer_than_every_gap_is_flagged():
    desk = Desk(ONE + '[advance_reservations.patching]\nwindows = "fri 18:00-20:00"\n')
    too_long, longest = desk.start("-W 166:01"), desk.start("-W 166:00")
    assert "does not fit between the windows of advance reservation patching" in desk.why(too_long)["summary"]
    assert desk.why(too_long)["never"]
    assert desk.commands(too_long) == ["bmod -W 113:59 1"]
    assert desk.why(longest)["start_estimate"] == desk.began + 4 * DAY + 20 * HOUR


@pytest.mark.parametrize("backfill", ["easy", "none"])
def test_a_job_that_waits_out_maintenance_lets_no_other_starve(backfill):
    site = Site(ONE.replace("[cluster]", f'[cluster]\nbackfill = "{backfill}"'))
    boss(site, "brsvadd -s -m all -b 10:0 -e 11:0")
    site.start("-W 1:00")
    site.start("-W 20:00")
    wide, small = site.start("-n 4 -W 1:00"), site.start("-W 2:00")
    wait(site, 3 * HOUR)
    assert (site.started(wide), site.started(small)) == (HOUR, 2 * HOUR)


def test_a_reservations_jobs_suspend_others_only_for_its_slots_and_end_with_it():
    site = Site(ONE)
    others = [site.start() for _ in range(4)]
    boss(site, "brsvadd -n 2 -m h1 -u ann -b 1:0 -e 2:0")
    own = [site.start("-U ann#0", user="ann") for _ in range(3)]
    assert site.codes(own[0]) == [Code.ADVANCE_RESERVATION_INACTIVE]
    wait(site, HOUR)
    assert site.states(*others, *own) == "SSUSP SSUSP RUN RUN RUN RUN PEND"
    assert site.codes(own[2])[0] is Code.ADVANCE_RESERVATION_FULL
    wait(site, HOUR)
    assert site.states(*others, *own) == "RUN RUN RUN RUN EXIT EXIT PEND"
    assert site.job(own[0]).outcome.term is Term.DEADLINE
    assert not site.job(own[2]).spec.request.advance_reservation


@pytest.mark.parametrize(
    ("flags", "command", "state"),
    [
        ("", "brsvdel ann#0", "EXIT"),
        ("", "brsvdel -f ann#0", "RUN"),
        ("-o", "brsvdel ann#0", "RUN"),
        ("", "brsvs", "EXIT"),
        ("-o", "brsvs", "RUN"),
        ("", "bmod -Un 1", "RUN"),
    ],
)
def test_what_outlives_a_window(flags, command, state):
    site = Site(ONE)
    boss(site, f"brsvadd {flags} -n 4 -m h1 -u ann -t 0:0-1:0")
    job = site.start("-U ann#0", user="ann")
    assert "administrator" in site.refusal("user ann bmod -Un 1")
    boss(site, command)
    wait(site, HOUR)
    assert site.state(job) == state


def test_bmod_moves_a_pending_job_into_and_out_of_a_reservation():
    site = Site(ONE)
    boss(site, "brsvadd -n 2 -m h1 -u cad,ann -b 0:0 -e 2:0")
    site.start("-n 2")
    job, wide = site.start(user="ann"), site.start("-n 3 -U cad#0", user="ann")
    assert "does not fit the 2 slots" in site.controller.never(site.job(wide))
    site.do(f"user ann bmod -U cad#0 {job}", f"user ann bmod -Un {wide}")
    site.cluster.session()
    assert site.state(job) == "RUN"
    assert site.codes(wide)[0] is Code.ADVANCE_RESERVATION


def test_a_sweep_keeps_off_reserved_hosts():
    world = World('[hosts."h[1-2]"]\nslots = 2\n[advance_reservations.a]\nhosts = "h1"\nwindows = "mon 0:30-1:00"\n')
    sweep = world.sweep(4000, "sleep 5", requirements=("select[ncpus>0]",))
    assert world.picks(sweep)[0] == "pick system 0 rejected: in advance reservation a for maintenance"
    world.run_out(sweep)
    assert min(time for time, host, _ in world.granted if host == "h1") == HOUR


@pytest.mark.parametrize(("is_open", "state"), [(False, "EXIT"), (True, "DONE")])
def test_a_sweep_in_a_reservation_ends_with_it_unless_it_is_open(is_open, state):
    world = World()
    wanted = AdvanceReservation("a", {"h2": 1}, ("ann",), world.began, world.began + 600, is_open=is_open)
    world.controller.add_advance_reservation("admin", wanted)
    sweep = world.sweep(1000, "sleep 5", dependency=f"ended({world.job('sleep 1')})")
    world.controller.modify("ann", JobRef(sweep), lambda spec: spec.with_values(advance_reservation="a"))
    world.cluster.advance(599)
    assert world.hosts(sweep) == {"h2": 1}
    world.run_out(sweep)
    assert world.record(sweep).state == state


def test_a_replay_keeps_to_the_configurations_windows():
    workload, results = Workload("made up", procs=4), []
    monday = 4 * DAY
    workload.arrivals.extend(Arrival(str(limit), monday, 60, 1, limit, "ann") for limit in (HOUR, 2 * HOUR))
    config = config_of(ONE + '[advance_reservations.patching]\nwindows = "1:00-3:00"\n')
    Replay(workload, Setup(config), results.append).run(lambda _: None)
    assert [result.start - monday for result in results] == [0, 3 * HOUR]


def test_reservations_survive_restarts_and_the_loss_of_a_host():
    site = Site(TWO)
    boss(site, "brsvadd -n 8 -m all -u ann -t 0:0-1:0")
    job = site.start("-U ann#0 -m h1", user="ann")
    site.reload(ADMIN + hosts(4))
    site = site.restarted()
    assert site.do("brsvs").splitlines()[1].split()[3:5] == ["1/4", "h1:1/4"]
    site.reload(TWO)
    assert "h2:0/4" in site.do("brsvs")
    stored = {"snapshot": site.controller.snapshot(), "history": site.cluster.history}
    assert Site(TWO, now=site.cluster.now + DAY + 60, **stored).state(job) == "EXIT"  # its window closed meanwhile


def test_commands_override_a_table_until_it_changes():
    table = '[advance_reservations."system#0"]\nbegin = 2024-01-02 06:00:00\nend = 2024-01-02 {}:00:00\n'
    site = Site(ONE + table.format("08"))
    boss(site, "brsvmod -e +60 system#0")
    site.reload(site.toml + "[queues.normal]\n")
    assert "1/2/6/0-1/2/9/0" in site.restarted().do("brsvs")
    boss(site, "brsvdel system#0")
    assert not site.restarted().controller.advance_reservations
    assert "system#1" in boss(site, "brsvadd -s -m h1 -t 1:0-2:0")
    site.reload(ONE + table.format("10"))
    assert "1/2/6/0-1/2/10/0" in site.do("brsvs")
    site.reload(ONE)
    assert list(site.controller.advance_reservations) == ["system#1"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("", "either windows, or begin and end"),
        ('windows = "1:00-1:05"', "at least 10 minutes"),
        ('begin = "soon"', "a date and time"),
        ('windows = "1-2"\nhosts = []', "empty"),
        ('windows = "1-2"\nslots.h1 = 2', "needs users"),
        ('windows = "1-2"\nusers = "ann"\nslots.h9 = 2', "unknown host"),
    ],
)
def test_bad_tables_are_rejected(keys, message):
    with pytest.raises(ConfigError, match=message):
        config_of(f"{ONE}[advance_reservations.a]\n{keys}\n")


@pytest.mark.parametrize("how", ["brsvmod", "group"])
def test_the_jobs_of_a_user_who_loses_a_reservation_become_ordinary(how):
    site = Site(TWO)
    boss(site, "brsvadd -N gold -n 2 -m h1 -u cad -b 0:0 -e 9:0")
    kept, running, waiting = (site.start("-U gold -m h1", user=user) for user in ("ann", "bob", "bob"))
    assert site.states(kept, running, waiting) == "RUN RUN PEND"
    if how == "brsvmod":
        boss(site, "brsvmod -u ann gold")
    else:
        site.reload(TWO.replace('"ann", "bob"', '"ann"'))
    site = site.restarted()
    site.do("session")
    assert site.do("bjobs -u all -noheader -o 'stat rsvid'") == "RUN gold\nRUN -\nRUN -\n"


def test_a_job_that_ended_with_its_reservation_is_requeued_as_an_ordinary_job():
    site = Site(TWO)
    boss(site, "brsvadd -N gold -n 2 -m h1 -u all -b 0:0 -e 0:30", "brsvadd -s -m h1 -t 5:18:0-5:20:0")
    job = site.start("-U gold", user="zed")
    wait(site, 0.6 * HOUR)
    assert site.job(job).outcome.term is Term.DEADLINE
    site.do(f"user zed brequeue -e {job}", "session")
    assert site.do("bjobs -u all -noheader -o 'stat rsvid'") == "RUN -\n"


def test_deleting_ones_own_reservation_is_no_administrators_kill():
    site = Site(TWO + "[advance_reservation_policies.anyone]\n")
    site.do("user ann brsvadd -N gold -n 2 -m h1 -u ann -b 0:0 -e 9:0")
    job = site.start("-U gold", user="ann")
    site.do("user ann brsvdel gold", "advance 1m")
    assert site.job(job).outcome.term is Term.OWNER


def test_a_suspended_job_names_the_reservation_that_took_its_slots():
    site = Site(ONE)
    job = site.start("-n 4")
    boss(site, "brsvadd -N gold -n 2 -m h1 -u ann -b 0:0 -e 9:0")
    site.start("-U gold", user="ann")
    assert site.job(job).events[-1].detail == "Displaced by job 2 of ann in advance reservation gold."
