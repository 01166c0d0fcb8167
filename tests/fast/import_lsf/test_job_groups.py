"""Job groups from lsb.events, and DEFAULT_JOBGROUP."""

import pytest

from xce.config import read_config
from xce.import_lsf.convert import import_lsf


def record(kind, path, limit=-1, user="ann", how=1, sla=""):
    return f'"{kind}" "10.1" 1700000000 1285 1700000000 0 "{path}" "" "{user}" "" "" 2 0 "{sla}" {limit} {how}'


EVENTS = [
    "#80",
    '"JOB_NEW" "10.1" 1700000000 7 "GRP_ADD" "/not/one"',
    record("GRP_ADD", "/chip", user="lead", how=2),
    record("GRP_ADD", "/chip/regress", 20),
    record("GRP_MOD", "/chip/regress", 5, user="root"),
    record("GRP_ADD", "/passing", how=2),
    record("JGRP_ADD", "/free", 3, sla="gold"),
    record("JGRP_MOD", "/free"),
    '"GRP_ADD" "10.1" 1700000000 1285 1700000000 "bob" "" "" "/other/order" 0 0 "" 0 1',
    record("GRP_ADD", "/old/one", 1),
    '"GRP_CTRL" "10.1" 1700000000 1285 "ann" "/old" 0 3',
    '"GRP_ADD" "10.1" 1700000000 1285 1700000000 0 "/cut',
]


@pytest.mark.parametrize("place", ["top/conf", "top/work/farm/logdir", "share/farm/logdir"])
@pytest.mark.parametrize(("line_end", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig")])
def test_the_event_log_gives_the_groups_that_exist_at_its_end(tmp_path, place, line_end, encoding):
    files = {
        "top/conf/lsf.conf": f"LSF_UNIT_FOR_LIMITS=MB\nLSB_SHAREDIR={tmp_path}/share",
        "top/conf/lsf.cluster.farm": "Begin Host\nHOSTNAME\nh1\nEnd Host",
        "top/conf/lsb.params": "Begin Parameters\nDEFAULT_JOBGROUP = /all/%u\nJOB_GROUP_CLEAN = Y\nEnd Parameters",
        f"{place}/lsb.events": line_end.join(EVENTS),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text.encode(encoding))
    imported = import_lsf(tmp_path / "top")
    config = read_config(imported.toml.encode(), "xce.toml")
    assert config.default_job_group == "/all/%u"
    assert {path: (group.owner, group.limit) for path, group in config.job_groups.items()} == {
        "/chip": ("lead", None),
        "/chip/regress": ("ann", 5),
        "/free": ("ann", None),
        "/other/order": ("bob", 0),
    }
    notes = [(note.line, note.value, note.carried) for note in imported.notes if note.file.startswith("lsb.")]
    assert notes == [(7, "/free", True), (12, "/cut", False)]
