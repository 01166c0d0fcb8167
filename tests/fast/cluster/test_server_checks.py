"""A NATS server whose disk fills, whose `max_payload` is too small, or whose version is not the tested one."""

import errno
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.fast.cluster.nats_site import Site
from xce.admin.doctor.node import check_nats
from xce.cluster.admin.nats import binary, config, full_disk
from xce.cluster.admin.nats.status import Survey, survey
from xce.cluster.node import Node, Settings


@pytest.mark.parametrize("cause", ["space", "quota"])
def test_a_full_disk_is_noticed_without_a_word_from_the_server(tmp_path, monkeypatch, cause):
    full, looks = threading.Event(), threading.Semaphore(0)
    usage, open_file = shutil.disk_usage(tmp_path), tempfile.TemporaryFile

    def temporary_file(**options):
        looks.release()
        if full.is_set() and cause == "quota":
            raise OSError(errno.EDQUOT, "in whatever words")
        return open_file(**options)

    def await_looks():
        while looks.acquire(blocking=False):
            pass
        assert all(looks.acquire(timeout=60) for _ in range(3))

    monkeypatch.setattr(full_disk, "POLL_INTERVAL", 0.01)
    monkeypatch.setattr(tempfile, "TemporaryFile", temporary_file)
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: usage._replace(free=0 if full.is_set() and cause == "space" else 2**40)
    )
    node = Node(tmp_path, Settings("test", "s", "s", ("server",), ("tls://s:4222",)))
    with ThreadPoolExecutor(1) as thread:
        recovery = thread.submit(full_disk.FullDiskWatcher(node).wait_for_recovery)
        await_looks()
        full.set()
        await_looks()
        was_early = recovery.done()
        full.clear()
    assert not was_early and recovery.result() is None


def test_a_server_with_a_small_max_payload_is_refused_and_doctor_says_what_to_set(tmp_path):
    with closing(Site(tmp_path)) as site:
        site.close()
        site.start(config.server(site.plan, "s0", site.head.folder) + "\nmax_payload: 64KB\n")
        (finding,) = check_nats(site.a, site.plan, survey(site.a, settings=False))
    assert finding.status == "fail" and "max_payload of 65,536 bytes" in finding.detail
    assert "max_payload: 1MB" in finding.fix


@pytest.mark.parametrize(("version", "is_noted"), [(binary.TESTED, False), ("9.0.1", True)])
def test_doctor_notes_a_version_that_is_not_the_tested_one(tmp_path, version, is_noted):
    node = Node(tmp_path, Settings("test", "n1", "n1", ("host",), ("tls://s:4222",)))
    (finding,) = check_nats(node, None, Survey({"tls://s:4222": binary.parse_version(version)}))
    assert finding.status == "ok" and (f"tested with {binary.TESTED}" in finding.detail) == is_noted
