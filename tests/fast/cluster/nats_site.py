"""A NATS server with the configuration that XCE writes, and no controller behind it."""

import shutil
import subprocess
from signal import SIGHUP

from tests.slow.cluster.harness import free_port, require_nats
from tests.waiting import until
from xce.cluster.admin.authority import Authority
from xce.cluster.admin.nats import config
from xce.cluster.admin.nats.server import Users
from xce.cluster.admin.plan import Member, Plan
from xce.cluster.node import Node

A, B = Member.new("a.example.org", ["host"]), Member.new("b", ["host"])


class Site:
    def __init__(self, folder, servers=1):
        self.folder = folder / 'a "quoted" $földer'
        self.folder.mkdir()
        words = [f"s{number}=127.0.0.1:{free_port()}" for number in range(servers)]
        self.plan = Plan.make("test", words, (), (), jobs=True)
        self.authority = Authority.create(self.folder, self.plan, None)
        self.head, self.a, self.b = map(self.node, (self.plan.first_controller, A, B))
        self.users = Users(self.head.folder, self.plan)
        self.users.follow([A, B])
        self.start(config.server(self.plan, "s0", self.head.folder))

    def start(self, configuration):
        path, self.log = self.head.folder / "nats.conf", self.folder / "log"
        path.write_text(configuration)
        with self.log.open("w") as log:
            self.server = subprocess.Popen([require_nats(), "-c", path], stderr=log)
        until(lambda: self.server.poll() is not None or "Server is ready" in self.log.read_text())
        assert self.server.poll() is None, self.log.read_text()

    def node(self, member):
        folder = self.folder / member.token
        folder.mkdir()
        for name, content in self.authority.issue(member).items():
            (folder / name).write_bytes(content)
        return Node.read(folder)

    def follow(self, roster):
        assert self.users.follow(roster)
        self._reload()

    def host(self, keys, advice):
        """Become a site's own server, whose administrator merges in what `xce cluster init --nats` printed."""
        self.close()
        own, trusted = self.head.folder, keys / "clients-ca.pem"
        trusted.write_bytes(self.head.ca.read_bytes() + (keys / "ca.pem").read_bytes())
        shutil.copy(keys / config.ACCOUNT_FILE, own)
        snippet = advice[advice.index("jetstream {") : advice.rindex("}") + 1].replace(trusted.name, str(trusted))
        snippet = snippet.replace("tls {", f"tls {{\ncert_file: '{own}/server.pem'\nkey_file: '{own}/server.key'")
        snippet = snippet.replace("jetstream {", f"jetstream {{\nstore_dir: '{own}'")
        self.start(f'listen: "{self.plan.servers["s0"]}"\n{snippet}')

    def take_account(self, keys):
        shutil.copy(keys / config.ACCOUNT_FILE, self.head.folder)
        self._reload()

    def _reload(self):
        before = self.log.read_text().count("Reloaded server configuration")
        self.server.send_signal(SIGHUP)
        until(lambda: self.log.read_text().count("Reloaded server configuration") > before)

    def close(self):
        self.server.kill()
        self.server.wait()
