"""The audit log: `badmin hist` on a real daemon, and the journal's table."""

import os
import re
import signal
import sqlite3
from contextlib import closing

import pytest

from tests.fast.core.scheduler.site import Site, hosts
from tests.fast.server.helpers import attempt, crash, run, status
from tests.waiting import until
from xce.journal import Journal, JournalDamaged, audit
from xce.journal.schema import check_journal, copy_journal
from xce.model.audit import HOST, QUEUE, AuditEvent
from xce.model.changes import Changes
from xce.model.job import Outcome, Term, Usage
from xce.model.orders import AttemptId, Ended
from xce.util.system import user_name

CONFIG = '[hosts."n[1-2]"]\nslots = 1\n[host_groups]\nboth = ["n1", "n2"]\n[queues.normal]\npriority = 30\n'
BY = f"by administrator <{user_name(os.geteuid())}>"


def events(*words):
    """The lines of a badmin subcommand, without their times."""
    lines = run("badmin", *words).splitlines()
    return [re.fullmatch(r"\w{3} \w{3} [ \d]\d \d\d:\d\d:\d\d: (.*)", line)[1] for line in lines]


def test_every_change_is_listed_with_its_author_and_comment_and_outlives_a_crash(home):
    home.mkdir(parents=True)
    (file := home / "xce.toml").write_text(CONFIG)
    run("badmin", "hclose", "-C", "new disk\nHost <n9> opened", "both")
    run("badmin", "qinact", "normal")
    assert attempt("badmin", "qclose", "nosuch").returncode
    file.write_text(CONFIG.replace("30", "40") + "[queues.short]\n")
    run("badmin", "reconfig", "-C", "ticket 12")
    file.write_text("nonsense")
    assert attempt("xce", "config", "reload").returncode
    file.write_text(CONFIG)
    os.kill(status()["pid"], signal.SIGHUP)
    until(lambda: "SIGHUP" in run("badmin", "mbdhist"))
    crash()
    file.write_text(CONFIG + "description = 'secret'\n")
    assert events("hhist", "n2") == [f"Host <n2> closed {BY} new disk;Host <n9> opened."]
    assert events("qhist") == [f"Queue <normal> inactivated {BY}."]
    assert [line.removeprefix(f"Configuration <{file}> ") for line in events("mbdhist") if "Daemon" not in line] == [
        f"loaded {BY} (added hosts.n[1-2].slots, host_groups.both, queues.normal.priority).",
        f"reloaded {BY} (changed queues.normal.priority; added queues.short) ticket 12.",
        "reloaded on SIGHUP (changed queues.normal.priority; removed queues.short).",
        f"loaded {BY} (added queues.normal.description).",
    ]
    assert len(events("hhist", "both")) == 2
    assert len(events("hist", "-t", ".-1,")) == len(events("hist")) == 9
    assert attempt("badmin", "hist", "-t", ",.-1").stderr == "No matching event found\n"


def test_the_newest_events_of_each_kind_are_kept_copied_and_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(audit, "KEPT_EVENTS", 300)
    path, copy = tmp_path / "journal.db", tmp_path / "copy.db"
    rare, frequent = AuditEvent(0, "ann", QUEUE, "q", "closed"), [AuditEvent(n, "", HOST, "h", "x") for n in range(700)]
    with closing(Journal(path)) as journal:
        assert list(journal.audit_log()) == []
        for batch in ([rare], frequent[:400], frequent[400:]):
            journal.commit(Changes(audit=batch))
        copy_journal(path, copy)
    with closing(Journal(copy)) as journal:
        assert list(journal.audit_log()) == [rare, *frequent[400:]]
    with closing(sqlite3.connect(copy, isolation_level=None)) as database:
        database.execute("UPDATE audit SET event = x'00' WHERE number = 1")
    with pytest.raises(JournalDamaged, match="table audit"):
        check_journal(copy)


def test_the_simulator_lists_changes_to_job_groups():
    log = Site().do("user ann bgadd -L 2 /a", "user ann bgmod -Ln /a", "user ann bgdel /a", "badmin hist /a")
    assert [line.partition(": Job group </a> ")[2] for line in log.splitlines()] == [
        "added by user <ann> (limit 2).",
        "modified by user <ann> (no limit).",
        "deleted by user <ann>.",
    ]


def test_a_quarantine_is_listed_without_an_author():
    site = Site(hosts(8, 8))
    for user in ("ann", "bob", "ann", "bob", "ann"):
        attempt_id = AttemptId.of(site.job(site.start("-m h1", user=user)))
        site.controller.report(Ended(attempt_id, Outcome(site.cluster.now, None, term=Term.CWD_NOTEXIST), Usage()))
    site.do("session")
    assert ": Host <h1> quarantined (5 jobs in a row failed to start; the last was 5" in site.do("badmin hhist")
