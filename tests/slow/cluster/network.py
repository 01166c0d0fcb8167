"""A network of namespaces that reaches nothing else: machines on a switch, whose cables can be pulled.

No namespace has a name. Each lasts as long as a process that waits on a pipe from this one, so none can be left behind.
"""

import os
import subprocess

import pytest

from tests.waiting import until


class Network:
    def __init__(self):
        if os.geteuid() or subprocess.run(["unshare", "--net", "ip", "link"], capture_output=True).returncode:
            pytest.skip("making network namespaces needs root and iproute2")
        self._holders = {}
        self.addresses = {}

    def __enter__(self):
        self._make("switch")
        for bridge in ("mainland", "island"):
            self._ip("switch", f"link add {bridge} type bridge", f"link set {bridge} up")
        return self

    def __exit__(self, *_):
        for holder in self._holders.values():
            holder.stdin.close()
            holder.wait()

    def add(self, name):
        self._make(name)
        self.addresses[name] = address = f"10.77.0.{len(self.addresses) + 1}"
        cable = f"link add to-{name} type veth peer name eth0 netns {self._holders[name].pid}"
        self._ip("switch", cable, f"link set to-{name} master mainland up")
        self._ip(name, f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up")

    def prefix(self, name):
        """The words that run a command on a machine."""
        return ("nsenter", f"--net=/proc/{self._holders[name].pid}/ns/net")

    def cut_off(self, *names):
        """These reach each other and nobody else. No end is told: packets just vanish."""
        self._ip("switch", *(f"link set to-{name} master island" for name in names))

    def heal(self):
        self._ip("switch", *(f"link set to-{name} master mainland" for name in self.addresses))

    def _make(self, name):
        holder = self._holders[name] = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        until(lambda: os.readlink(f"/proc/{holder.pid}/ns/net") != os.readlink("/proc/self/ns/net"))

    def _ip(self, name, *commands):
        subprocess.run([*self.prefix(name), "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)
