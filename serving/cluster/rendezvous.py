"""The coordinator's end of the connections from the other hosts: accepting them, and talking over them."""

import contextlib
import ipaddress
import logging
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from meshserve.serving.config.environment import SECRET_VARIABLE
from meshserve.serving.protocol.cluster_messages import NO_RANK, Hello, Routed, Stop
from meshserve.serving.transport.channel import Channel, ChannelServer, MalformedMessage, Outbox
from meshserve.serving.transport.tls import cluster_context

logger = logging.getLogger(__name__)


class RemoteHost:
    """A host that has joined. It takes messages for its ranks as this host's `ProcessManager` does."""

    def __init__(self, channel: Channel, hello: Hello) -> None:
        self.channel = channel
        self.hello = hello
        self._outbox = Outbox(channel.send, channel.close)
        self._reader: threading.Thread | None = None
        self.is_lost = False

    def start(self, receive: Callable[[int, Any], None], on_loss: Callable[[str], None]) -> None:
        """From a thread, gives `receive` each rank and its message, and at the end gives `on_loss` the cause."""

        def read() -> None:
            cause = "its connection closed"
            try:
                while True:
                    receive(*self.channel.recv())
            except MalformedMessage as error:
                cause = str(error)
            except OSError:
                pass
            finally:
                self.is_lost = True
                on_loss(cause)

        self._reader = threading.Thread(target=read, name="meshserve-host", daemon=True)
        self._reader.start()

    def send(self, rank: int, message: Any) -> None:
        self._outbox.put(Routed(rank, message))

    def stop(self, reason: str | None) -> None:
        """Tells the host to exit, with an error if there is a reason."""
        self.send(NO_RANK, Stop(reason))
        self._outbox.close(0)

    def close(self, deadline: float) -> None:
        """Closes the connection once the host has, or at the deadline. Closing first could lose unread bytes."""
        if self._reader:
            self._reader.join(max(deadline - time.monotonic(), 0))
        self.channel.close()


class RendezvousServer:
    """Listens on the master port, and calls `admit` with each host that knows the secret and has sent its `Hello`."""

    def __init__(self, address: str, port: int, secret: str, admit: Callable[[RemoteHost], None]) -> None:
        self._admit = admit
        # So that bad certificates fail now, and not as each host joins.
        cluster_context(accepted=True)
        try:
            self._server = ChannelServer(bound := _bound_address(address), port, secret, self._greet)
        except OSError as error:
            raise ValueError(
                f"rank 0 cannot listen on {address} port {port}: {os.strerror(error.errno or 0)}; "
                "master_addr must be this host's, and master_port free"
            ) from None
        self.port = self._server.port
        if not secret and not ipaddress.ip_address(bound).is_loopback:
            logger.warning(
                "%s is not set, so whatever can reach port %d can join as a rank.", SECRET_VARIABLE, self.port
            )

    def close(self) -> None:
        self._server.close()

    def _greet(self, channel: Channel) -> None:
        if isinstance(hello := channel.recv(), Hello):
            self._admit(RemoteHost(channel, hello))


def _bound_address(address: str) -> str:
    """The address to listen on. On its own host a name often resolves to loopback, so a name means every address."""
    with contextlib.suppress(ValueError):
        return str(ipaddress.ip_address(address))
    return "127.0.0.1" if address == "localhost" else os.environ.get("VLLM_HOST_IP") or "0.0.0.0"
