"""Several `meshserve` processes as the hosts of one job: on loopback, or in network namespaces joined by a cable."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from meshserve import Client
from meshserve.serving.transport.channel import unused_port
from tests.servers import MESHSERVE, ROOT, Server
from tests.waiting import wait_for

SECRET = {"MESHSERVE_CLUSTER_SECRET": "known to every host"}
# The fewest programs.
ONE_ROW = "--max-num-seqs", 1, "--max-num-batched-tokens", 32


class Job(contextlib.ExitStack):
    """Leaving it kills whatever is left."""

    def __init__(self, model, *flags, hosts=2, address="127.0.0.1", program=MESHSERVE):
        super().__init__()
        self.port = unused_port()
        self._model = model
        self._program = program
        self.hosts = {}
        self._flags = "--nnodes", hosts, "--master-addr", address, "--master-port", self.port, *flags

    def start(self, rank, *flags, fault=None, model=None, env=SECRET, prefix=()):
        program = [sys.executable, "-m", "tests.faults", fault] if fault else self._program
        flags = *self._flags, "--node-rank", rank, *flags
        self.hosts[rank] = host = Server(model or self._model, *flags, env=env, program=[*prefix, *program])
        self.push(host)
        return host

    def client(self):
        """Once the job is ready."""
        leader = self.hosts[0].__enter__()
        wait_for(lambda: "Ready:" in leader.log or leader.process.poll() is not None, seconds=200)
        assert "Ready:" in leader.log, "\n".join(host.log for host in self.hosts.values())
        return self.enter_context(Client(leader.address))

    def assert_all_fail_with(self, pattern, ranks=None):
        for rank in ranks or self.hosts:
            host = self.hosts[rank]
            # The log closes only when every process that shares it has gone.
            assert host.wait_for_exit() == 1, host.log
            assert re.search(f"^meshserve: error: {pattern}", host.log.splitlines()[-1]), host.log


def worker_pids(host):
    tasks = Path(f"/proc/{host.process.pid}/task").glob("*/children")
    return sorted(int(pid) for task in tasks for pid in task.read_text().split())


def _can_make_namespaces():
    return (
        os.geteuid() == 0
        and subprocess.run("unshare --net ip link set lo up", shell=True, capture_output=True).returncode == 0
    )


needs_namespaces = pytest.mark.skipif(not _can_make_namespaces(), reason="needs root, and iproute2's ip")


class Cable(contextlib.ExitStack):
    """Two namespaces, host-a and host-b, that can reach each other and nothing else."""

    ADDRESSES = "10.77.0.1", "10.77.0.2"

    def __enter__(self):
        self._names = [f"meshserve-{os.getpid()}-{side}" for side in "ab"]
        for name in self._names:
            _ip("netns", "add", name)
            self.callback(_ip, "netns", "delete", name)
        _ip("-n", self._names[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", self._names[1])
        for name, address in zip(self._names, self.ADDRESSES, strict=True):
            _ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for device in ("lo", "wire"):
                _ip("-n", name, "link", "set", device, "up")
        return self

    def prefix(self, side):
        named = "unshare", "--uts", "sh", "-c", f'hostname host-{"ab"[side]} && exec "$@"', "sh"
        return "ip", "netns", "exec", self._names[side], *named

    def post(self, url, body):
        """A process on host-a that prints the status of a completion."""
        script = f"from tests.servers import fetch; print(fetch({url + '/v1/completions'!r}, {body!r})[0])"
        return subprocess.Popen(
            [*self.prefix(0), sys.executable, "-c", script], cwd=ROOT, stdout=subprocess.PIPE, text=True
        )

    def cut(self):
        _ip("-n", self._names[1], "link", "set", "wire", "down")


def _ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, timeout=20)
