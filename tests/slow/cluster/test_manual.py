"""The manual's steps to a cluster, as they are written, on machines that are namespaces.

XCE_TEST_HOSTS=20 joins as many hosts as the manual does.
"""

import json
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.slow.cluster.harness import end_processes, require_nats, run
from tests.slow.cluster.network import Network
from tests.waiting import until

PAGE = Path(__file__).parents[3] / "docs/admin/cluster.md"
HEADS = ["head1", "head2", "head3"]
*HOSTS, LATE = [f"n{number:02}" for number in range(1, int(os.environ.get("XCE_TEST_HOSTS", "3")) + 1)]

# Its own name, /etc/xce and /var/lib, and no systemd. It lasts until its input ends.
_BOOT = """
mkdir etc real-etc lib home && mount --rbind /etc real-etc && ln -s "$PWD"/real-etc/* etc && rm -f etc/xce etc/hosts &&
cp ../hosts etc && mount --bind etc /etc && mount --bind lib /var/lib && echo "$0" > /proc/sys/kernel/hostname &&
{ [ ! -d /run/systemd ] || mount -t tmpfs none /run/systemd; } && echo up && exec cat
"""


class Machines:
    def __init__(self, folder, network):
        self.folder, self._holders = folder, {}
        for name in (*HEADS, *HOSTS, LATE):
            network.add(name)
        (folder / "hosts").write_text("".join(f"{address} {name}\n" for name, address in network.addresses.items()))
        for name in network.addresses:
            (folder / name).mkdir()
            words = [*network.prefix(name), "unshare", "--mount", "--uts", "sh", "-c", _BOOT, name]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._holders[name] = holder = subprocess.Popen(words, cwd=folder / name, **pipes)
            assert holder.stdout.readline() == b"up\n"

    def run(self, name, line):
        home = self.folder / name / "home"
        if copy := re.fullmatch(r"scp (\S+) (\w+):", line):
            return shutil.copy(home / copy[1], self.folder / copy[2] / "home")
        enter = ("nsenter", "--target", self._holders[name].pid, "--net", "--mount", "--uts")
        return run(*enter, "sh", "-c", f'cd "$0" && {line}', home, timeout=300)

    def close(self):
        holders = {holder.pid for holder in self._holders.values()}
        own = {os.readlink(f"/proc/{pid}/ns/uts") for pid in holders}

        def is_inside(pid):
            with suppress(OSError):
                return os.readlink(f"/proc/{pid}/ns/uts") in own

        end_processes(
            lambda: [each for each in psutil.process_iter() if each.pid not in holders and is_inside(each.pid)]
        )
        for holder in self._holders.values():
            holder.communicate()


@pytest.fixture
def machines(tmp_path):
    require_nats()
    with Network() as network:
        machines = Machines(tmp_path, network)
        yield machines
        machines.close()


def steps():
    """Each line of the manual's first listing, with the comment that says where it runs."""
    where = ""
    for line in re.search(r"(?s)## Set it up.*?```sh\n(.*?)```", PAGE.read_text())[1].splitlines():
        if line.startswith("# On "):
            where = line.removeprefix("# On ")
        else:
            yield where, line


def test_six_commands_make_a_cluster_whose_token_outlasts_its_leader(machines):
    assert len({re.match(r"xce cluster \w+|xce \w+|\S+", line)[0] for _, line in steps()}) <= 6
    *on_heads, (_, example) = list(steps())[2:]  # the first two install what this test runs with
    line = [machines.run(where, line) for where, line in on_heads][-1].strip()
    assert re.fullmatch(re.escape(example).replace("SECRET", r"[\w-]+"), line)
    with ThreadPoolExecutor(len(HOSTS)) as pool:
        said = list(pool.map(lambda name: machines.run(name, line), HOSTS))
    assert [text.splitlines()[-1] for text in said] == [f"{name} is up in the cluster lab" for name in HOSTS]

    def listed():
        return json.loads(machines.run(HOSTS[0], "xce cluster hosts --json"))

    machines.run(leader := next(row["name"] for row in listed() if row["leader"]), "xce cluster stop")
    assert machines.run(LATE, line).endswith(f"{LATE} is up in the cluster lab\n")
    until(lambda: {row["name"] for row in listed() if row["status"] == "ok"} == {*HEADS, *HOSTS, LATE} - {leader})
    (token,) = json.loads(machines.run(LATE, "xce cluster tokens --json"))
    assert token["joined"] == len(HOSTS) + 1
    assert machines.run(LATE, "badmin hhist").count(f"with token {token['id']}, from 10.77.0.") == token["joined"]
