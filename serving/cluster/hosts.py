"""The coordinator's table of hosts."""

import logging
import secrets
import socket
import time
from collections.abc import Callable
from typing import Any

from meshserve.model.checkpoints.folder import ModelFolder
from meshserve.serving.cluster.fingerprint import differences, fingerprint_of
from meshserve.serving.cluster.process_manager import ProcessManager
from meshserve.serving.cluster.rendezvous import RemoteHost, RendezvousServer
from meshserve.serving.config.engine import EngineConfig
from meshserve.serving.config.environment import shared_secret
from meshserve.serving.protocol.cluster_messages import NO_RANK, Assignment, Failure, Heartbeat
from meshserve.serving.protocol.engine_messages import EngineError

logger = logging.getLogger(__name__)

# For the other hosts to hear that they must stop.
_CLOSE_SECONDS = 2


class Hosts:
    """The hosts of a job: this one, and the others as they join. It delivers a message to a rank on any of them."""

    def __init__(
        self,
        config: EngineConfig,
        folder: ModelFolder | None,
        receive: Callable[[int, Any], None],
        on_arrival: Callable[[RemoteHost], None],
    ) -> None:
        self._layout = config.layout
        self._receive = receive
        self._ray = None
        self._has_started = False
        self._processes = ProcessManager(config, folder, receive)
        self._hosts: dict[int, ProcessManager | RemoteHost] = {}
        self._rendezvous: RendezvousServer | None = None
        if config.uses_ray:
            from meshserve.serving.cluster.ray_hosts import RayHosts, own_address

            secret = secrets.token_hex()
            address = own_address()
            self._rendezvous = RendezvousServer(address, 0, secret, on_arrival)
            self._ray = RayHosts(config, (address, self._rendezvous.port), secret, has_model=folder is not None)
        else:
            self._hosts[0] = self._processes
            if config.nnodes > 1:
                self._rendezvous = RendezvousServer(config.master_addr, config.master_port, shared_secret(), on_arrival)
                logger.info("Waiting for %d more host(s) on port %d.", config.nnodes - 1, self._rendezvous.port)
        self._fingerprint = fingerprint_of(config, folder) if self._rendezvous else {}

    def missing(self) -> list[int]:
        """The hosts that have not joined yet. Raises EngineError if one never can."""
        if self._ray:
            self._ray.check()
        return [number for number in range(self._layout.hosts) if number not in self._hosts]

    def admit(self, host: RemoteHost) -> None:
        """Takes a host into the job, or back into it. Until all have joined, one that differs raises EngineError."""
        number, name, fingerprint = host.hello
        different = differences(fingerprint, self._fingerprint)
        if (is_taken := self._is_present(number)) or (self._has_started and different):
            refusal = "another host has that node_rank" if is_taken else f"refused while joining: {different}"
            logger.warning("Turned %r away as rank %d: %s.", name, number, refusal)
            host.stop(f"rank {number} ({name}): {refusal}")
            return
        if isinstance(lost := self._hosts.get(number), RemoteHost):
            lost.stop(None)
            lost.close(0)
        self._hosts[number] = host
        host.start(self._receive, lambda cause: self._fail_ranks(number, cause))
        if different:
            raise EngineError(f"rank {number} ({name}): refused while joining: {different}")
        logger.info("Host %d has joined: %r, at %s.", number, name, host.channel.peer_address)

    def start(self, ranks: range, job: str) -> None:
        """Has the hosts start a replica's ranks."""
        self._has_started = True
        # With one replica, no host can come back, since the job ends with it.
        if self._rendezvous and self._layout.replicas == 1:
            self._rendezvous.close()
        secret = secrets.token_hex()
        for rank in ranks:
            self.send(rank, Assignment(job, self._address(rank), self._address(ranks[0]), secret))

    def are_present(self, ranks: range) -> bool:
        """Whether the hosts of these ranks are connected."""
        return all(self._is_present(self._layout.host_of(rank)) for rank in ranks)

    def disconnect(self, number: int) -> None:
        """Gives up on a host that does not answer, so that it can join again."""
        if isinstance(host := self._hosts[number], RemoteHost):
            host.channel.close()

    def name(self, *ranks: int) -> str:
        return " and ".join(f"rank {rank} ({self._host_name(self._layout.host_of(rank))})" for rank in ranks)

    def send(self, rank: int, message: Any) -> None:
        if host := self._hosts.get(self._layout.host_of(rank)):
            host.send(rank, message)

    def send_heartbeat(self, heartbeat: Heartbeat) -> None:
        for host in self._remote():
            host.send(NO_RANK, heartbeat)

    def close(self, reason: str | None) -> None:
        if self._rendezvous:
            self._rendezvous.close()
        # The others hear first, or they would report the loss of this host's ranks.
        for host in self._remote():
            host.stop(reason)
        deadline = time.monotonic() + _CLOSE_SECONDS
        for host in self._remote():
            host.close(deadline)
        self._processes.close()
        if self._ray:
            self._ray.close()

    def _fail_ranks(self, number: int, cause: str) -> None:
        for rank in self._layout.ranks:
            if self._layout.host_of(rank) == number:
                self._receive(rank, Failure(cause, says_where=False, has_exited=True))

    def _is_present(self, number: int) -> bool:
        host = self._hosts.get(number)
        return host is not None and not (isinstance(host, RemoteHost) and host.is_lost)

    def _remote(self) -> list[RemoteHost]:
        return [host for host in self._hosts.values() if isinstance(host, RemoteHost)]

    def _host_name(self, number: int) -> str:
        host = self._hosts[number]
        return host.hello.name if isinstance(host, RemoteHost) else socket.gethostname()

    def _address(self, rank: int) -> str:
        """The address of a rank's host, taken from a connection that is known to work."""
        host = self._hosts[self._layout.host_of(rank)]
        if isinstance(host, RemoteHost):
            return host.channel.peer_address
        return next((other.channel.own_address for other in self._remote()), "127.0.0.1")
