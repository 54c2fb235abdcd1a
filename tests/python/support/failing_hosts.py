"""Pretend hosts that die, freeze and come back, also to a launcher that tries to log in."""

import contextlib
import ctypes
import os
import signal
from pathlib import Path

from hosts import Hosts, address
from services import is_alive


def enter_network(descriptor):
    clone_newnet = 0x40000000
    assert ctypes.CDLL(None).setns(descriptor, clone_newnet) == 0


class FailingHosts(Hosts):
    """Within the `with` statement, this thread and its new ones have the network of host 0."""

    def __enter__(self):
        super().__enter__()
        self.undo = contextlib.ExitStack()
        self.folder = Path(self.env["HOSTS_LOGINS"])
        own = self.undo.enter_context(open("/proc/thread-self/ns/net"))
        with open(f"/proc/{self.own_pid}/ns/net") as first:
            enter_network(first.fileno())
        self.undo.callback(enter_network, own.fileno())
        return self

    def __exit__(self, *failure):
        self.undo.close()
        super().__exit__(*failure)

    def logins(self, host, words):
        """Each word is "works", "dawdles", "refuses" or "hangs"."""
        (self.folder / "next").write_text(f"{words}\n")
        (self.folder / "next").replace(self.folder / address(host))

    def next_logins(self, host):
        return (self.folder / address(host)).read_text().split()

    def signal(self, host, number):
        for pid in self.processes(host):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def kill(self, host):
        self.logins(host, "refuses")
        self.signal(host, signal.SIGKILL)

    def freeze(self, host):
        self.logins(host, "hangs")
        self.signal(host, signal.SIGSTOP)

    def revive(self, host):
        """What has been frozen stays so."""
        self.plug(host)
        self.logins(host, "works")

    def are_idle(self):
        pids = [pid for host in range(self.count) for pid in self.processes(host)]
        return not any(pid != os.getpid() and is_alive(pid) for pid in pids)
