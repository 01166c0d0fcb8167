import socket
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest

from tests.fast.server.helpers import attempt, run
from tests.fast.web.helpers import dashboard, fetch, stopped
from tests.fast.web.stage import staged
from tests.waiting import until
from xce.api.connection import Unreachable
from xce.client.requests import request
from xce.model.errors import WrongState
from xce.web import figures, filters
from xce.web.connection import TimeoutConnection


def test_who_is_let_in(address):
    parts = urlsplit(address)
    root = f"http://{parts.netloc}/"
    for path in ("", "jobs", "metrics", "static/base.css", "wrong/jobs", f"{parts.path[1:-2]}/", "%C3%BC/"):
        status, text, _ = fetch(root + path)
        assert status == 403 and parts.path[1:-1] not in text
    assert [fetch(address, Host=host)[0] for host in ("example.test", "localhost.example.test")] == [421, 421]
    assert fetch(address, Host="localhost:9000")[0] == fetch(address.rstrip("/"))[0] == 200
    assert fetch(address + "jobs", "POST", Origin=root.rstrip("/"))[0] == 405
    assert fetch(address + "static/%2e%2e/server.py")[0] == 404
    assert "default-src 'none'" in fetch(address)[2]["content-security-policy"]
    assert "xce_up 1.0" in fetch(address + "metrics")[1]
    listening = (each.laddr for each in psutil.net_connections("tcp") if each.status == "LISTEN")
    assert [each.ip for each in listening if each.port == parts.port] == ["127.0.0.1"]


def test_odd_addresses_get_a_page_that_says_so(client, address):
    client.submit("true", hold=True)
    for path, status in {
        "jobs/99": 404,
        "jobs/1[2]": 404,
        "nowhere": 404,
        "jobs/on": 400,
        "parts/trace/on": 400,
        "parts/output/1": 400,
        f"jobs/{'9' * 30}": 400,
        "?period=never": 200,
        "jobs?before=x&state=x&q=%00%ff'%25&queue=%22&host=%5C": 200,
        f"jobs?q={'9' * 18}&before={'9' * 18}.0": 200,
        "hosts?from=999999&q=(&state=x": 200,
        "hosts?from=-1": 200,
    }.items():
        assert (path, fetch(address + path)[0]) == (path, status)
    run("xce", "down")
    status, text, _ = fetch(address)
    assert status == 503 and "xce up" in text
    assert "xce_up 0.0" in fetch(address + "metrics")[1]


def test_the_token_file_and_the_port(client):
    with dashboard("--token-file", "token") as address:
        assert address.endswith(f"/{Path('token').read_text().strip()}/")
    assert Path("token").stat().st_mode & 0o777 == 0o600
    Path("token").write_bytes(b"\xef\xbb\xbf" + b"a" * 20 + b"\r\n")
    with dashboard("--token-file", "token") as address:
        assert address.endswith(f"/{'a' * 20}/")
    Path("token").chmod(0o644)
    assert "chmod" in attempt("xce", "web", "--token-file", "token").stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in attempt("xce", "web", "--port", str(taken.getsockname()[1])).stderr


def test_it_shows_only_what_its_user_may_see(tmp_path):
    with (
        staged(tmp_path, lambda cluster: cluster.run("user1", "bsub", "-o", "secret.out", "unlock secret")) as sockets,
        dashboard(server=sockets["user2"]) as address,
    ):
        assert "No jobs yet" in fetch(address + "jobs")[1]
        for path in ("jobs?user=all", "jobs/1", "parts/why/1", "parts/trace/1", "parts/output/1", "", "shares"):
            status, text, _ = fetch(address + path)
            assert status == (403 if "output" in path else 200)
            assert not any(word in text for word in ("secret", "/home/", "converged"))


def test_an_unnamed_array_goes_by_its_command_and_a_kill_is_no_failure(client, address):
    client.submit("./solve", array=3, hold=True)
    client.kill(client.submit("true", hold=True))
    text = fetch(address + "jobs")[1]
    assert ">./solve <" in text and ">Killed<" in text


def test_an_array_is_killed_only_if_none_of_its_elements_failed(client, address):
    killed = client.submit("sleep 600", array=200)
    until(lambda: "RUN" in client.job(killed).elements)
    client.kill(killed)
    assert client.wait(killed).term == "TERM_OWNER"
    assert "200 killed" in fetch(f"{address}jobs/{killed}")[1]
    failed = client.submit("false", array=3, hold=True)
    run("bresume", f"{failed}[1]")
    client.wait(f"{failed}[1]")
    client.kill(failed)
    assert client.wait(failed).term is None
    assert "3 failed" in fetch(f"{address}jobs/{failed}")[1]


def test_a_job_that_is_killed_after_a_requeue_has_started(client):
    job = client.wait(client.submit("false")).id
    run("brequeue", "-e", "-H", str(job))
    client.kill(job)
    assert "started once, was requeued" in client.why(job).summary
    with pytest.raises(WrongState, match="was requeued"):
        client.output(job)


def test_a_job_on_a_silent_host_is_not_shown_as_running(tmp_path):
    def lose_host(stage):
        stage.run("user1", "bsub", "-m", "cpu001", "sleep 600")
        stage.cluster.controller.set_unavailable("cpu001", "it has not been heard for 1 h", for_long=True)

    with staged(tmp_path, lose_host) as sockets, dashboard(server=sockets["user1"]) as address:
        assert all(">Unknown</span>" in fetch(address + path)[1] for path in ("jobs", "jobs/1"))


def test_a_silent_daemon_does_not_hold_the_server(client):
    link, pid = TimeoutConnection(timeout=0.2), request("status")["pid"]
    with stopped(pid), pytest.raises(Unreachable, match="has not answered"):
        link.ask("cluster")


def test_a_cluster_without_hosts(tmp_path):
    with staged(tmp_path, lambda _: None, config="") as sockets, dashboard(server=sockets["user1"]) as address:
        assert [fetch(address + path)[0] for path in ("", "jobs", "shares", "metrics")] == [200] * 4
        assert "No hosts yet" in fetch(address + "hosts")[1]


def test_a_large_cluster_fits_the_map_and_trouble_still_shows():
    hosts = [(f"n{number}", "unavailable" if number == 4321 else "open", 8, 8) for number in range(10_000)]
    drawn = figures.host_map(hosts)
    assert len(drawn.cells) <= figures.MAP_CELLS
    assert [cell.title for cell in drawn.cells if cell.look != "use4"] == [
        "n4320 to n4339: 160 of 160 slots in use, 1 unavailable"
    ]


@pytest.mark.parametrize(
    ("output", "shown"), [(b"\x1b[1;31mred\x1b[0m\r\n", "red\n"), (b"10%\r99%\r", "99%"), (b"\xff\0\t", "\ufffd\t")]
)
def test_output_is_shown_as_a_terminal_would_leave_it(output, shown):
    assert filters.screen(output) == shown
