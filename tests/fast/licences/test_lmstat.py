"""Reading lmstat's output, and running its command."""

import asyncio
import time

import pytest

from tests.fast.licences.farm import HEADING, checkout, lmstat, usage
from tests.waiting import until
from xce.client.stop import is_running
from xce.model.licences import UNCOUNTED
from xce.server.licences.lmstat import read_lmstat
from xce.server.licences.poller import poll

UNREACHABLE = 'Cannot connect to license server system. (-15,570:115 "Operation now in progress")'
VENDOR_DOWN = "The desired vendor daemon is down. (-97,121)"


def read(text):
    return read_lmstat(text, ["sim"])["sim"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("ann n1 /dev/tty (v2.0) (lic1/27000 101), start Fri 10/20 9:05, 5 licenses", ("ann", "n1", 5, False, 0)),
        ("ann n1 (v2.0) (lic1/27000 101), start Fri 10/20 9:05, PID: 77 ", ("ann", "n1", 1, False, 0)),
        ("ann n1 n1:0.0 x_1 2029.01 (v2) (lic1/27000 1), start Fri 10/20 9:05, 1 license", ("ann", "n1", 1, False, 0)),
        ("ann n1 |)8<(v1)=, 9 licenses (v2.0) (lic1/27000 1), start Mon 6/11 11:01", ("ann", "n1", 1, False, 0)),
        ("Ann Lee pc7 pc7 (v2.0) (lic1/27000 1), start Fri 10/20 9:05", ("Ann Lee", "pc7", 1, False, 0)),
        ("ann n1 x (v2) (lic1/27000 1), start Wed 5/23 5:59, 16 licenses  (linger: 5 / 90)", ("ann", "n1", 16, 0, 90)),
        ("ann n1 x (v2.0) (lic1/27000 1), start Wed 5/23 5:59 (linger: 300)", ("ann", "n1", 1, False, 300)),
        ("ann n1 /dev/pts/3 (v2.0) (lic1/27000 1) queued for 2 licenses", ("ann", "n1", 2, True, 0)),
    ],
)
def test_checkouts(line, expected):
    (found,) = read(lmstat(20, 1, f"    {line}\n")).checkouts
    assert (found.user, found.host, found.tokens, found.is_queued, found.linger) == expected


def test_a_checkout_keeps_its_id_while_its_amount_and_linger_time_change():
    lines = checkout("ann", "n1", 1), checkout("ann", "n1", 1, 3, " (linger: 5 / 90)"), checkout("ann", "n1", 2)
    first, grown, other = (each.id for each in read(lmstat(9, 5, *lines)).checkouts)
    assert first == grown != other


def test_vendors_and_servers_add_up_but_a_server_that_is_listed_twice_does_not():
    first = lmstat(4, 3, "\t2 RESERVATIONs for GROUP dv (lic1/27000)\n", checkout("ann", "n1", 1))
    first += usage(2, 0, vendor="other") + usage(50, 1, checkout("eve", "n1", 9)).replace("of sim", "of sim2")
    second = lmstat(1, 1, checkout("bob", "n2", 1)).replace("lic1", "lic2").replace("1 licenses", "1 license")
    use = read(first + second + first)
    assert (use.issued, use.in_use, use.servers, use.warning) == (7, 4, ("27000@lic1", "27000@lic2"), "")
    assert ([each.user for each in use.checkouts], use.reservations) == (["ann", "bob"], (("GROUP dv", 2),))


def test_an_uncounted_feature_has_no_limit():
    use = read(HEADING + "Users of sim:  (Uncounted, node-locked)\n" + checkout("ann", "n1", 1))
    assert (use.issued, use.in_use) == (UNCOUNTED, 1)


@pytest.mark.parametrize("line", [f"lic3: {UNREACHABLE}", f"otherd: {VENDOR_DOWN}"])
def test_the_loss_of_a_redundant_server_or_another_vendor_is_only_a_warning(line):
    use = read(HEADING + line + "\n" + usage(4, 0))
    assert use.issued == 4 and line in use.warning


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (f"lmutil - Copyright\nError getting status: {UNREACHABLE}\n", "is down"),
        (f"License server status: 1@lic1\nlic1: {UNREACHABLE}\n", "is down"),
        (lmstat(4, 0).replace("server UP (MASTER)", "server DOWN"), "is down"),
        (lmstat(4, 0).replace("acmed: UP v11.16", f"otherd: UP v11\n acmed: {VENDOR_DOWN}"), "vendor daemon is down"),
        (HEADING, "lists no feature sim"),
        (HEADING + "Users of sim:  (Error: 1 licenses, unsupported by licensed server)\n", "unsupported by"),
        (lmstat(4, 2)[: len(HEADING) + 60], "no total"),
        (lmstat("9" * 5000, 0), "no total"),
        ("\n", "printed nothing"),
        ("<html>\x1b[2J", r'printed "<html>\x1b[2J", which is not'),
    ],
)
def test_output_without_usable_numbers_says_why(text, problem):
    assert problem in read(text)


def polled(command, folder, time_limit=60):
    return asyncio.run(poll(command, ["sim"], time_limit, folder))["sim"]


def test_output_saved_on_windows(tmp_path):
    text = lmstat(4, 2, checkout("ann", "n1", 1, 2))
    (tmp_path / "out").write_bytes(text.replace("\n", "\r\n").rstrip().encode("utf-8-sig"))
    assert polled("cat out", tmp_path) == read(text)


def test_a_failed_command_counts_only_if_a_server_that_is_down_explains_it(tmp_path):
    (tmp_path / "up").write_text(lmstat(4, 0))
    (tmp_path / "partly").write_text(f"{lmstat(4, 0)}License server status: 1@lic2\nlic2: {UNREACHABLE}\n")
    assert "ended with code 3" in polled("cat up; exit 3", tmp_path)
    assert polled("cat partly; exit 241", tmp_path).issued == 4
    assert "no-such-lmutil" in polled("no-such-lmutil lmstat", tmp_path)
    assert "could not be run" in polled("true", tmp_path / "missing")


def test_a_command_that_hangs_or_floods_is_killed(tmp_path):
    assert "printed more than 32 MB" in polled("yes", tmp_path)
    began = time.monotonic()
    assert "did not finish in 1 s" in polled("sleep 600 & echo $! > pid; wait", tmp_path, 1)
    assert time.monotonic() - began < 60
    until(lambda: not is_running(int((tmp_path / "pid").read_text())))
