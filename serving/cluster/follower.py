"""The main loop of every host but the first."""

import contextlib
import logging
import signal
import socket
import threading
import time
from queue import Empty, SimpleQueue
from typing import Any

from meshserve.model.checkpoints.folder import ModelFolder
from meshserve.serving.cluster.fingerprint import fingerprint_of
from meshserve.serving.cluster.process_manager import ProcessManager
from meshserve.serving.cluster.watchdog import HEARTBEAT_SECONDS, Clock
from meshserve.serving.config.engine import EngineConfig
from meshserve.serving.config.environment import SECRET_VARIABLE, shared_secret
from meshserve.serving.protocol.cluster_messages import (
    NO_RANK,
    DumpStacks,
    Failure,
    Heartbeat,
    Hello,
    RequestsRejected,
    Routed,
    Stacks,
    Stop,
)
from meshserve.serving.protocol.engine_messages import EngineError
from meshserve.serving.transport.channel import (
    Channel,
    MalformedMessage,
    Outbox,
    Refused,
    WrongSecret,
)
from meshserve.serving.util.progress import Status

logger = logging.getLogger(__name__)

# The coordinator's own diagnosis says more, so it is given time to arrive.
_GRACE_SECONDS = 3
# A job's hosts are all signalled at about the same time. One then stays for as long as the first is draining.
_SIGNAL_SKEW_SECONDS = 2


def follow(config: EngineConfig, folder: ModelFolder | None) -> None:
    """Runs a `Follower` that obeys signals, for the command line. Call it on the main thread."""
    follower = Follower(config, folder, shared_secret())
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda number, _: follower.events.put(signal.Signals(number)))
    follower.run()


class Follower:
    """Joins the coordinator, runs the ranks that it assigns, relays their messages, and watches its heartbeat."""

    def __init__(self, config: EngineConfig, folder: ModelFolder | None, secret: str) -> None:
        self._config = config
        self._folder = folder
        self._secret = secret
        self._clock = Clock()
        self._ranks = [rank for rank in config.layout.ranks if config.layout.host_of(rank) == config.node_rank]
        self._name = f"rank {self._ranks[0]} ({socket.gethostname()})"
        self._leader = f"rank 0 ({config.master_addr})"
        self._status = Status("waiting for the other hosts")
        # Signals, the coordinator's messages for this host, and the error that ends the connection.
        self.events: SimpleQueue[Any] = SimpleQueue()

    def run(self) -> None:
        """Returns when the coordinator stops in good order. Raises EngineError otherwise."""
        with contextlib.closing(self._join()) as channel:
            self._outbox = Outbox(channel.send, channel.close)
            self._outbox.put(
                Hello(self._config.node_rank, socket.gethostname(), fingerprint_of(self._config, self._folder))
            )
            self._processes = ProcessManager(self._config, self._folder, self._relay_to_coordinator)
            threading.Thread(target=self._relay_to_ranks, args=(channel,), name="meshserve-host", daemon=True).start()
            with contextlib.closing(self._processes):
                self._watch()

    def _join(self) -> Channel:
        address = (self._config.master_addr, self._config.master_port)
        limit = self._config.startup_seconds
        logger.info("Joining %s on port %d.", self._leader, address[1])
        while True:
            try:
                return Channel.connect(address, self._secret)
            except WrongSecret:
                raise EngineError(f"{self._name}: refused while joining: {SECRET_VARIABLE} is not rank 0's") from None
            except Refused as error:
                raise EngineError(f"{self._name}: refused while joining: {error}") from None
            except OSError as error:
                if self._clock(at_most=None) > limit:
                    raise EngineError(
                        f"{self._leader}: no answer on port {address[1]} within {limit:g} s of start-up ({error})"
                    ) from None
            with contextlib.suppress(Empty):
                if (number := self.events.get(timeout=HEARTBEAT_SECONDS)) != signal.SIGUSR1:
                    raise EngineError(f"{self._name}: stopped by {number.name} while joining")

    def _relay_to_coordinator(self, rank: int, message: Any) -> None:
        if isinstance(message, Status):
            self._status = message
        elif isinstance(message, Stacks):
            logger.warning(
                "The stacks of rank %d, %s:\n%s", rank, self._status.where, message.text or "It did not answer."
            )
        self._outbox.put(Routed(rank, message))

    def _relay_to_ranks(self, channel: Channel) -> None:
        try:
            while True:
                rank, message = channel.recv()
                if rank == NO_RANK:
                    self.events.put(message)
                elif isinstance(message, RequestsRejected):
                    self._outbox.put(Routed(rank, message))
                else:
                    self._processes.send(rank, message)
        except Exception as error:
            self.events.put(error)

    def _watch(self) -> None:
        heartbeat = Heartbeat(self._config.startup_seconds, draining=False)
        heard_at = self._clock()
        signalled: tuple[signal.Signals, float] | None = None
        while True:
            with contextlib.suppress(Empty):
                match event := self.events.get(timeout=HEARTBEAT_SECONDS):
                    case Heartbeat():
                        heartbeat = event
                        heard_at = self._clock()
                    case Stop(None):
                        return
                    case Stop(reason):
                        raise EngineError(reason)
                    case MalformedMessage():
                        raise EngineError(f"{self._leader}: {event}; run the same version of meshserve on every host")
                    case ConnectionError():
                        raise EngineError(f"{self._leader}: its connection closed {self._status.where}")
                    case Exception():
                        raise EngineError(f"{self._name}: failed {self._status.where}: {event!r}")
                    case signal.SIGUSR1:
                        self._dump_stacks()
                    case _ if signalled:
                        self._leave(event)
                    case _:
                        signalled = event, self._clock()
            now = self._clock()
            if signalled and not heartbeat.draining and now - signalled[1] > _SIGNAL_SKEW_SECONDS:
                self._leave(signalled[0])
            if now - heard_at > heartbeat.seconds + _GRACE_SECONDS:
                self._dump_stacks()
                time.sleep(0.5)
                raise EngineError(f"{self._leader}: no answer for {heartbeat.seconds:g} s {self._status.where}")

    def _dump_stacks(self) -> None:
        for rank in self._ranks:
            self._processes.send(rank, DumpStacks(resume=False))

    def _leave(self, number: signal.Signals) -> None:
        """Tells the coordinator that a signal has stopped this host, and raises EngineError."""
        cause = f"stopped by {number.name} {self._status.where}"
        for rank in self._ranks:
            self._outbox.put(Routed(rank, Failure(cause)))
        self._outbox.close(1)
        raise EngineError(f"{self._name}: {cause}")
