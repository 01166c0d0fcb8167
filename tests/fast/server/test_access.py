import pytest

from xce.cluster.leader import requests as cluster_requests
from xce.config import read_cluster_config, read_config
from xce.model.errors import NotPermitted
from xce.server.rpc import access, requests


def test_every_request_has_its_rule():
    assert access.REQUESTS.keys() == requests.HANDLERS.keys() | cluster_requests.HANDLERS.keys()


def test_a_request_without_a_rule_is_refused_to_all():
    config = read_cluster_config(b'[cluster]\nadmins = ["boss"]', "xce.toml", {})
    access.check("down", "boss", config)
    for request, user in (("down", "ann"), ("newly_added", "boss")):
        with pytest.raises(NotPermitted):
            access.check(request, user, config)


def test_only_a_cluster_refuses_root_by_default():
    assert read_config(b"[hosts.a]\nslots = 1\nmem = 1024", "xce.toml").root_jobs
    assert not read_cluster_config(b"", "xce.toml", {}).root_jobs
