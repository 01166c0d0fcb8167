"""Advance reservations and their policies come over from LSF."""

import tomllib
from datetime import datetime

import pytest

from tests.fast.core.scheduler.site import Site
from tests.fast.import_lsf.test_import import section
from xce.import_lsf import import_lsf
from xce.model.errors import XceError

BRSVS = """\
RSVID        TYPE      USER       NCPUS          RSV_HOSTS     TIME_WINDOW
ann#0        user       ann      0 / 10     h1:0 / 8      2031/11/12/6/0-2031/11/12/8/0
                        bob                 h2:0 / 2
Reservation Status: Inactive
Description: user group trial: #2
Creator: boss
Reservation Type: OPEN

RSVID        TYPE      USER       NCPUS          RSV_HOSTS     TIME_WINDOW
system#0      sys    system          16     h1:0/8        5:18:0-5:20:0 *
                                            h2:0/8
far#0        user       eve         -/4     far:-/4       12:0-14:0 *
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "lsb.hosts").write_text(section("Host", "HOST_NAME MXJ", "h1 8", "h2 8"))
    (tmp_path / "lsf.cluster.demo").write_text(section("Host", "HOSTNAME", "h1", "h2"))
    return tmp_path


def convert(folder, text):
    (folder / "brsvs.txt").write_bytes(text.encode())
    return import_lsf(folder, brsvs=folder / "brsvs.txt")


@pytest.mark.parametrize("text", [BRSVS, "\ufeff" + BRSVS.replace("\n", "\r\n").rstrip()])
def test_saved_brsvs_output_becomes_tables(folder, text):
    imported = convert(folder, text)
    tables = tomllib.loads(imported.toml)["advance_reservations"]
    assert all(len(table.pop("hosts")) for table in tables.values())
    assert tables == {
        "ann#0": {
            "begin": datetime(2031, 11, 12, 6),
            "end": datetime(2031, 11, 12, 8),
            "users": ["ann", "bob"],
            "slots": {"h2": 2},
            "open": True,
            "description": "user group trial: #2",
        },
        "system#0": {"windows": ["5:18:0-5:20:0"]},
    }
    dropped = [(note.line, note.reason) for note in imported.notes if note.file == "brsvs.txt" and not note.carried]
    assert dropped == [(12, "none of its hosts is left")]
    site = Site(imported.toml)
    assert site.states(site.start("-W 200:00"), site.start("-W 100:00")) == "PEND RUN"
    assert convert(folder, site.do("brsvs -l -w")).toml == imported.toml


def test_another_file_is_rejected(folder):
    with pytest.raises(XceError, match="not the output of brsvs"):
        convert(folder, "HOST_NAME type\n")


def test_a_policy_is_imported_whole_or_not_at_all(folder):
    policies = [
        section("ResourceReservation", "NAME = day", "USERS = all ~eve", "HOSTS = h1", "TIME_WINDOW = 8:00-18:00"),
        section("ResourceReservation", "NAME = bad", "TIME_WINDOW = noon"),
    ]
    (folder / "lsb.resources").write_text("".join(policies))
    tables = tomllib.loads(import_lsf(folder).toml)["advance_reservation_policies"]
    assert tables == {"day": {"except_users": ["eve"], "hosts": ["h1"], "windows": ["8:00-18:00"]}}
