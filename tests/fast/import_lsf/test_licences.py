"""Importing lsf.licensescheduler."""

from xce.config import read_config
from xce.config.schema import Flexlm
from xce.import_lsf.convert import import_lsf

SCHEDULER = """
Begin Parameters
PORT = 9581
HOSTS = n1
ADMIN = lsfadmin
LMSTAT_PATH = /opt/flex lm
LM_STAT_INTERVAL = 30
End Parameters
Begin Clusters
CLUSTERS
chip
End Clusters
Begin ServiceDomain
NAME = Lan
LIC_SERVERS = ((1700@a 1700@b 1700@c)(@d))
End ServiceDomain
Begin ServiceDomain
NAME = Wan
LIC_SERVERS = ((1800@far))
LM_STAT_INTERVAL = 10
End ServiceDomain
Begin Feature
NAME = sim
LM_LICENSE_NAME = 201-Sim
CLUSTER_MODE = Y
CLUSTER_DISTRIBUTION = Lan(chip 100)
End Feature
Begin Feature
NAME = lint
DISTRIBUTION = Wan(default 1) Lan (default 1)
End Feature
"""
QUEUES = "Begin Queue\nQUEUE_NAME = normal\nRES_REQ = rusage[sim=1]\nEnd Queue\n"
LIMITS = "Begin Limit\nNAME = each\nPER_USER = all\nRESOURCE = [sim,2]\nEnd Limit\n"


def imported(folder, text):
    for name, content in {"lsf.licensescheduler": text, "lsb.queues": QUEUES, "lsb.resources": LIMITS}.items():
        (folder / name).write_text(content)
    result = import_lsf(folder)
    return read_config(result.toml.encode(), "xce.toml"), [(note.setting, note.reason) for note in result.notes]


def test_features_become_licences_that_queues_and_limits_can_name(tmp_path):
    config, notes = imported(tmp_path, SCHEDULER)
    lmstat = "'/opt/flex lm/lmutil' lmstat -a -c"
    assert config.licences() == {
        "sim": Flexlm(f"{lmstat} 1700@a,1700@b,1700@c:@d", "201-Sim", 30),
        "lint": Flexlm(f"{lmstat} 1800@far:1700@a,1700@b,1700@c:@d", "lint", 10),
    }
    assert "sim" in config.queues["normal"].requirement and config.limits[0].amounts == {"sim": 2000}
    assert [note for note in notes if note[0] != "RES_REQ"] == []


def test_what_cannot_be_carried_over_is_reported(tmp_path):
    text = SCHEDULER.replace("NAME = Wan", "NAME = Wan\nLM_TYPE = RLM").replace("chip 100", "chip 60 other 40")
    config, notes = imported(tmp_path, text.replace("/opt/flex lm", "bin"))
    assert list(config.licences()) == ["sim"]
    assert config.licences()["sim"].command.startswith(f"{tmp_path}/bin/lmutil ")
    reasons = " ".join(reason for _, reason in notes)
    assert all(part in reasons for part in ("only FlexLM", "does not divide tokens", "unknown FlexLM service domain"))


def test_a_feature_replaces_an_elims_resource_of_its_name(tmp_path):
    (tmp_path / "lsf.shared").write_text("Begin Resource\nRESOURCENAME TYPE INTERVAL\nsim Numeric 30\nEnd Resource\n")
    config, _ = imported(tmp_path, SCHEDULER)
    assert config.resources["sim"].flexlm and not config.resources["sim"].elim
