"""The dashboard's buttons, as HTTP requests."""

import html
import os
import re
import socket
from urllib.parse import urljoin, urlsplit

import pytest

from tests.fast.server.helpers import attempt, release, run
from tests.fast.web.helpers import dashboard, fetch
from tests.fast.web.stage import Stage, staged
from tests.waiting import until
from xce.web.peers import peer_uid

NOBODY = 65534


def buttons(address, path):
    """The address of each of a page's actions, by its command."""
    found = re.findall(r'data-action="([^"]*)"[^>]* data-command="([^"]*)"', fetch(address + path)[1])
    return {html.unescape(command): urljoin(address, action) for action, command in found}


def press(action, **headers):
    return fetch(action, "POST", **{"Origin": f"http://{urlsplit(action).netloc}", **headers})[:2]


@pytest.fixture
def address(client):
    with dashboard("--allow-actions") as printed:
        yield printed


@pytest.mark.xce_cluster(hosts=1, slots=2)
def test_each_action_on_an_array_whose_elements_differ(client, address):
    job = client.submit("[ $LSB_JOBINDEX != 1 ] || [ -e fixed ] || exit 3; exec sleep 600", array=5)
    page = f"jobs/{job}"
    until(lambda: client.job(job).elements == {"EXIT": 1, "RUN": 2, "PEND": 2})
    run("bstop", f"{job}[5]")
    offered = buttons(address, page)
    assert list(offered) == ["bstop 1", "bresume 1", "xce rerun 1", "bkill 1"]
    assert press(offered["bstop 1"]) == (200, "Ran bstop 1")
    assert client.job(job).elements == {"EXIT": 1, "USUSP": 2, "PSUSP": 2}
    assert press(offered["bstop 1"])[0] == 409
    run("bresume", f"{job}[2]")
    assert press(offered["bresume 1"])[0] == 200
    release("fixed")
    assert press(offered["xce rerun 1"])[0] == 200
    until(lambda: client.job(job).elements == {"RUN": 2, "PEND": 3})
    assert press(offered["bkill 1"])[0] == 200
    assert client.wait(job).term == "TERM_OWNER"


@pytest.mark.xce_cluster(hosts=1, slots=2)
def test_advice_is_applied_only_while_it_holds(client, address):
    client.submit("sleep 600")
    job = client.submit("true", tasks=2)
    action = buttons(address, f"parts/why/{job}")[f"bmod -n 1 {job}"]
    run("badmin", "hclose", "host1")
    assert press(action)[0] == 409
    run("badmin", "hopen", "host1")
    assert press(action)[0] == 200
    assert client.wait(job).tasks == 1


def test_what_is_refused(client, address):
    job, other = client.submit("true", hold=True), client.submit("true", hold=True)
    action = buttons(address, f"jobs/{job}")[f"bkill {job}"]
    assert fetch(action)[0] == 405
    assert fetch(action, "POST")[0] == 403
    for origin in ("null", "http://example.test", "http://127.0.0.1:1", "http://127.0.0.1"):
        assert press(action, Origin=origin)[0] == 403
    assert press(action, Host="example.test", Origin="http://example.test")[0] == 421
    assert press(action.replace(urlsplit(address).path, "/wrong/"))[0] == 403
    for wrong in (action.replace(f"/jobs/{job}/", f"/jobs/{other}/"), f"{address}jobs/{job}/actions/bkill%C3%BC"):
        assert press(wrong)[0] == 409
    headers = fetch(address)[2]
    assert "frame-ancestors 'none'" in headers["content-security-policy"] and headers["x-frame-options"] == "DENY"
    with dashboard() as read_only:
        assert not buttons(read_only, f"jobs/{job}") and not buttons(read_only, f"parts/why/{job}")
        status, text = press(action.replace(address, read_only))
        assert status == 403 and "--allow-actions" in text
    assert [client.job(each).state for each in (job, other)] == ["PSUSP", "PSUSP"]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root to open a socket as another user")
def test_another_local_user_with_the_whole_address_changes_nothing(client, address):
    job = client.submit("true", hold=True)
    action = urlsplit(buttons(address, f"jobs/{job}")[f"bkill {job}"])
    request = f"POST {action.path} HTTP/1.0\r\nHost: {action.netloc}\r\nOrigin: http://{action.netloc}\r\n\r\n"
    for uid, status, state in ((NOBODY, b"403", "PSUSP"), (0, b"200", "EXIT")):
        with socket.socket() as connection:
            os.fchown(connection.fileno(), uid, -1)
            connection.connect((action.hostname, action.port))
            connection.sendall(request.encode())
            assert connection.recv(100).split()[1] == status
        assert client.job(job).state == state


def test_a_closed_socket_has_no_user():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
        ends = client.getsockname(), server.getsockname()
        assert peer_uid(*ends) == os.geteuid()
        client.close()
        assert peer_uid(*ends) is None


def test_an_administrator_gets_no_action_on_another_users_job(tmp_path):
    def submit(stage):
        stage.run("user1", "bsub", "-H", "sleep 600")
        stage.run("user1", "bsub", "sleep 600")
        stage.run("user1", "bkill", "2")
        stage.run("admin", "bsub", "-w", "done(2)", "sleep 600")

    with staged(tmp_path, submit) as sockets, dashboard("--allow-actions", server=sockets["admin"]) as address:
        assert "bresume 1" in fetch(address + "parts/why/1")[1]
        assert not buttons(address, "jobs/1") and not buttons(address, "parts/why/1")
        assert "xce rerun 2" in fetch(address + "parts/why/3")[1]
        assert list(buttons(address, "parts/why/3")) == ["bmod -wn 3"]
        status, text = press(buttons(address, "jobs/3")["bkill 3"].replace("/jobs/3/", "/jobs/1/"))
        assert status == 403 and "belongs to user1" in text


def test_the_next_step_reruns_a_failed_dependency(client, address):
    parent = client.wait(client.submit("[ -e fixed ] || { echo '<b>no input' >&2; exit 3; }", array=2)).id
    child = client.submit("true", extra_args=["-w", f"done({parent})"])
    text = fetch(f"{address}parts/why/{parent}")[1]
    assert "Failures by cause" in text and "&lt;b&gt;no input" in text
    release("fixed")
    assert press(buttons(address, f"parts/why/{child}")[f"xce rerun {parent}"])[0] == 200
    assert client.wait(child).state == "DONE"


def test_a_sweep_is_rerun_as_a_new_job(client, address):
    attempt("xce", "map", "test", "{}", "=", "2", input="1\n2\n3\n")
    status, text = press(buttons(address, "jobs/1")["xce rerun 1"])
    assert status == 200, text
    assert client.wait(2).items["total"] == 2


def test_a_prediction_and_a_better_memory_request(tmp_path, monkeypatch):
    monkeypatch.setattr(Stage, "_result", lambda *_: (0, 2**30))

    def learn(stage):
        for options in [["-J", "align"]] * 12 + [["-H", "-J", "align[1-9]"]]:
            stage.run("user1", "bsub", *options, "-R", "rusage[mem=64G]", "sleep 600")
            stage.cluster.advance(700)

    with staged(tmp_path, learn, hours=3) as sockets, dashboard("--allow-actions", server=sockets["user1"]) as address:
        assert re.search(r'id="prediction">About 1\d min', fetch(address + "parts/why/13")[1])
        assert "<code>rusage[mem=" in fetch(address + "parts/usage")[1]
        ((command, action),) = (each for each in buttons(address, "parts/why/13").items() if "bmod" in each[0])
        assert press(buttons(address, "jobs/13[1]")["bkill '13[1]'"])[0] == 200
        assert press(action) == (200, f"Ran {command.replace('[1-9]', '[2-9]')}")
        page = fetch(address + "jobs/13[9]")[1]
        assert re.search(r"rusage\[mem=\w+\]", command)[0] in page and "mem=64G" not in page
