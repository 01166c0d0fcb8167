"""Making and unpacking bundles. No node is started."""

import os
import shutil
import stat
import subprocess
import tempfile
import zipfile
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.slow.cluster.harness import attempt, run
from xce.admin import create_cluster
from xce.admin.doctor.machine import VERSION
from xce.admin.doctor.node import check_certificates, check_members, check_open_to_users, check_routes
from xce.cluster.admin import bundle, service
from xce.cluster.admin import join as joining
from xce.cluster.admin.nats import binary
from xce.cluster.admin.nats.status import Survey
from xce.cluster.admin.plan import Address, Member, Plan
from xce.cluster.node import Node
from xce.model.errors import XceError


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def init(folder=Path(), **options):
    """The controllers c1 and c2 run no server, so they join without one."""
    folder.mkdir(exist_ok=True)
    plan = Plan.make("lab", ["head"], (), ["c1", "c2"], jobs=True)
    return create_cluster.init(
        plan, folder / "keys", folder, **{"config": None, "source": None, "site_ca": None, **options}
    )


def join(name="c1", folder="node"):
    return joining.install(Path(f"{name}.bundle"), Path(folder).absolute())


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def test_init_writes_a_private_bundle_for_each_founder():
    words = ["--server", "a.example.org", "--server", "b=192.0.2.2:5000", "--server", "c=[2001:db8::3]"]
    said = run("xce", "cluster", "init", "lab", "--authority", "keys", *words, "--controller", "b", "--no-jobs")
    assert "xce join b.bundle    # controller, server\n" in said
    assert {mode(path) for path in [*Path().glob("*.bundle"), *Path("keys").iterdir()]} == {0o600}
    for name in ("a.example.org", "b", "c"):
        held = zipfile.ZipFile(f"{name}.bundle").namelist()
        assert ("seed/roster.json" in held) == (name == "b")
        assert not {"ca.key", "route-ca.key"} & set(held)
    with bundle.unpacked(Path("c.bundle"), Path()) as node:
        assert node.settings.servers == ("tls://a.example.org:4222", "tls://192.0.2.2:5000", "tls://[2001:db8::3]:4222")
        assert (node.roles, node.settings.replicas) == (("server",), 3)


def test_init_for_a_sites_nats_prints_what_to_add():
    init(Path("site"))
    words = ["xce", "cluster", "init", "lab", "--authority", "keys", "--nats", "nats://mq:4222", "--controller", "c"]
    assert "--nats-ca" in attempt(*words).stderr
    assert "sync_interval: always" in run(*words, "--nats-ca", "site/keys/ca.pem")
    node = join("c")
    assert node.token in Path("keys/xce-account.conf").read_text()
    assert node.ca.read_bytes() == Path("site/keys/ca.pem").read_bytes()


@pytest.mark.parametrize(
    ("name", "servers", "cause"),
    [
        ("a.b", ["h"], "not a valid cluster name"),
        ("lab", ["a", "b"], "You named 2"),
        ("lab", ["a", "b", "a"], "the name a is taken"),
        ("lab", ["a=h:4222", "b=h:6222", "c"], "the address h:6222 is taken"),
        ("lab", ["../a=h"], "not a valid host name"),
        ("lab", ["192.0.2.1"], "head=192.0.2.1"),
        ("lab", ["localhost"], "name of its own"),
        ("lab", ["a=h:65000"], "port"),
        ("lab", ['a=h"x'], "not an address"),
        ("lab", ["a="], "not an address"),
    ],
)
def test_a_wrong_plan_is_refused_with_its_cause(name, servers, cause):
    with pytest.raises(XceError, match=cause):
        Plan.make(name, servers, (), (), jobs=True)


def test_only_a_loopback_address_narrows_what_a_server_listens_on():
    listeners = [str(Address.parse(text).listener) for text in ("head", "192.0.2.1:1", "127.0.0.1", "[2001:db8::1]")]
    assert listeners == ["0.0.0.0:4222", "0.0.0.0:1", "127.0.0.1:4222", "[::]:4222"]


def test_a_failed_init_leaves_nothing_and_a_second_one_keeps_the_keys():
    Path("xce.toml").write_text("[queues.a]\npriorty = 1\n")
    with pytest.raises(XceError, match="priority"):
        init(config=Path("xce.toml"))
    assert [path.name for path in Path().iterdir()] == ["xce.toml"]
    init()
    key = Path("keys/ca.key").read_bytes()
    with pytest.raises(XceError, match="not empty"):
        init()
    assert Path("keys/ca.key").read_bytes() == key


def test_joining_again_takes_new_keys_and_keeps_the_rest():
    authority = init()
    node = join()
    assert (mode(node.key), mode(node.seed), mode(node.ca)) == (0o600, 0o700, 0o644)
    old_key = node.key.read_bytes()
    shutil.rmtree(node.seed)  # as the controller does once it has made the stream
    with (node.folder / "node.toml").open("a") as file:
        file.write('report_script = "licences"\n')
    join()
    assert not node.seed.exists()

    Path("c1.bundle").unlink()
    list(create_cluster.renew(None, authority, ["c1"], Path()))
    renewed = join()
    assert renewed.key.read_bytes() != old_key
    assert (renewed.token, renewed.settings.report_script) == (node.token, "licences")


def test_a_node_is_not_overwritten_by_anothers_bundle():
    init()
    init(Path("other"))
    key = join().key.read_bytes()
    for name, cause in (("c2", "the bundle is for c2"), ("other/c1", "another cluster")):
        with pytest.raises(XceError, match=cause):
            join(name)
    assert Path("node/node.key").read_bytes() == key
    with pytest.raises(XceError, match="neither empty"):
        join(folder="other")


def test_a_damaged_bundle_changes_nothing():
    init()
    whole = Path("c1.bundle").read_bytes()
    with zipfile.ZipFile("c1.bundle", "a") as archive:
        archive.writestr("../outside", "x")
    stray = Path("c1.bundle").read_bytes()
    for content in (b"", b"text", whole[:-200], whole[:60] + bytes(20) + whole[80:], stray):
        Path("c1.bundle").write_bytes(content)
        with pytest.raises(XceError, match="not a bundle"):
            join()
        assert not list(Path("node").iterdir())


def test_a_server_that_is_too_old_is_refused(monkeypatch):
    Path("old").write_text("#!/bin/sh\necho nats-server: v2.9.10\n")
    Path("old").chmod(0o755)
    monkeypatch.setenv(binary.VARIABLE, "./old")
    init()
    with pytest.raises(XceError, match=r"version 2\.9\.10, older than 2\.10\.27"):
        join("head")


def test_the_unit_quotes_its_folder_and_spares_jobs():
    init()
    unit = join(folder='50% "of" $it').folder / service.UNIT
    assert '50%% \\"of\\" $$it"\n' in unit.read_text()
    assert "KillMode=process\n" in unit.read_text()
    if shutil.which("systemd-analyze"):
        subprocess.run(["systemd-analyze", "verify", shutil.copy(unit, Path.cwd())], check=True)


def test_the_usual_folder_makes_it_the_machines_own_node(monkeypatch):
    here = Path.cwd()
    for module in (joining, service):
        monkeypatch.setattr(module, "DEFAULT_FOLDER", here / "node")
    monkeypatch.setattr(joining.wire, "SITE_FILE", str(here / "etc/xce/server"))
    monkeypatch.setattr(service, "SYSTEM_UNITS", here)
    monkeypatch.setattr(service, "_SYSTEMD_MARK", here)
    Path("systemctl").write_text('#!/bin/sh\necho "$@" >> calls\n')
    Path("systemctl").chmod(0o755)
    monkeypatch.setenv("PATH", str(here), prepend=":")
    init()
    join("c2", "elsewhere")
    assert not Path("calls").exists()
    assert not Path("etc").exists()

    node = join()
    service.stop(node)
    assert Path("calls").read_text().splitlines() == ["daemon-reload", "enable xce.service", "stop xce.service"]
    assert str(node.folder) in Path("xce.service").read_text()
    assert (Path("etc/xce/server").read_text(), mode("etc/xce/server")) == (f"{node.socket}\n", 0o644)


def test_doctor_tells_of_certificates_that_will_not_do():
    init()
    node, now = join(), datetime.now(UTC)
    end = now + timedelta(days=5 * 365)
    for moment, status, words in (
        (now, "ok", f"{end:%Y-%m}"),
        (end - timedelta(days=30), "warn", "xce cluster renew c1"),
        (end + timedelta(days=1), "fail", "expired"),
        (now - timedelta(days=2), "fail", "clock is behind"),
    ):
        finding = check_certificates(node, moment)
        assert (finding.status, words in f"{finding.detail} {finding.fix}") == (status, True)
    node.key.chmod(0o644)
    assert "chmod 600" in check_certificates(node, now).fix
    shutil.copy(join("c2", "second").key, node.key)
    assert "is not the key of" in check_certificates(node, now).detail


@pytest.mark.skipif(os.geteuid() != 0, reason="only root's node serves other users")
def test_a_folder_that_keeps_users_from_the_node_is_named():
    init()
    with tempfile.TemporaryDirectory(dir="/tmp") as closed:
        said = run("xce", "join", "c1.bundle", "--dir", f"{closed}/node", "--no-start")
        assert f"{closed} keeps other users from the node" in said
        os.chmod(closed, 0o711)
        assert not any("the node" in each.detail for each in check_open_to_users(Node.read(Path(closed, "node"))))


def test_doctor_names_the_hosts_that_are_out_of_step():
    init()
    join()
    well = {"revoked": False, "status": "ok", "version": VERSION, "clock_offset": 0.3, "problem": None}
    oddities = {
        "c1": {},
        "late": {"clock_offset": -40},
        "old": {"version": "0.0.1"},
        "off": {"status": "unavail", "clock_offset": 90},
        "gone": {"status": "revoked", "revoked": True},
    }
    roster = {"leader": "c2", "now": 1000, "members": [{**well, "name": name, **odd} for name, odd in oddities.items()]}
    findings = {each.check: each for each in check_members(Node.read(Path("node")), roster, 1010, 1011)}
    assert findings["clocks"].detail.endswith(": c1 (+10 s), late (-40 s)")
    assert findings["version"].detail.endswith(f"0.0.1 runs on old; {VERSION} runs on c1, late")
    assert findings["hosts"].detail.endswith(": off")


def test_doctor_says_what_is_left_of_a_move_to_three_servers():
    node = SimpleNamespace(name="a")
    two = Plan.make("lab", ["a"], (), (), jobs=True).with_server("b", ())
    for plan, first_step in ((two, "Add a third"), (two.with_server("c", ()), "Join the new servers, and a last")):
        (finding,) = check_routes(node, plan, Survey())
        assert "unfinished" in finding.detail
        assert finding.fix.startswith(first_step)


def test_a_token_is_one_word_of_a_subject_and_never_repeats():
    tokens = {Member.new("n1.rack-2.example.org", ()).token for _ in range(2)}
    assert {token[:-8] for token in tokens} == {"n1-rack-2-example-org-"}
    assert len(tokens) == 2
