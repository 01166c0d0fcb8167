"""The connections between three servers that are known by name, each at an address of its own."""

import json
import subprocess

import pytest

from tests.slow.cluster.harness import Cluster, Machine
from tests.slow.cluster.network import Network
from tests.waiting import until
from xce.cluster.admin.plan import Plan

NAMES = ("head1", "head2", "head3")


@pytest.fixture
def network(tmp_path):
    with Network() as network:
        for name in NAMES:
            network.add(name)
        (tmp_path / "hosts").write_text("".join(f"{network.addresses[name]} {name}\n" for name in NAMES))
        yield network


@pytest.fixture
def cluster(network, tmp_path):
    own_hosts = ("unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', tmp_path / "hosts")
    machines = [Machine(name, True, True, name, (*network.prefix(name), *own_hosts), 4222) for name in NAMES]
    with Cluster(tmp_path / "cluster", machines, jobs=False, timing=None) as cluster:
        yield cluster


def routes(host):
    findings = json.loads(host.attempt(*host.prefix, "xce", "doctor", "--json").stdout)
    return [(each["status"], each["detail"]) for each in findings if each["check"] == "routes"]


def test_named_servers_connect_with_no_failed_handshake_and_doctor_sees_a_cut(cluster, network):
    head1, _, head3 = cluster.start().hosts.values()
    until(lambda: routes(head1) == [("ok", "head1, head2, head3 are connected to each other")])

    # A server learns of a peer by gossip only while it has no route to it, so keep two of them apart.
    address = network.addresses["head2"]
    head3.stop()
    subprocess.run([*network.prefix("head3"), "ip", "route", "add", "unreachable", address], check=True)
    head3.start()
    until(lambda: [status for status, _ in routes(head1)] == ["fail"])
    subprocess.run([*network.prefix("head3"), "ip", "route", "delete", "unreachable", address], check=True)
    until(lambda: [status for status, _ in routes(head1)] == ["ok"])
    for host in cluster.hosts.values():
        assert "IP SANs" not in host.log.read_text()
        assert (
            f'"advertise": "{Plan.read(host.folder).servers[host.name].route}"'
            in (host.folder / "nats.conf").read_text()
        )


def test_doctor_reports_failing_handshakes_and_a_server_that_needs_a_restart(cluster, tmp_path, network):
    head1, head2, _ = cluster.hosts.values()
    (tmp_path / "hosts").write_text(f"{network.addresses['head1']} head1\n{network.addresses['head2']} head2 head3\n")
    head1.start()
    head2.start()
    until(lambda: any(status == "warn" and "not head3" in detail for status, detail in routes(head1)))

    config = head1.folder / "nats.conf"
    config.write_text("".join(line for line in config.read_text().splitlines(True) if '"advertise"' not in line))
    assert any("from an earlier XCE" in detail for _, detail in routes(head1))
