"""Authenticated TCP connections that carry messages, and the helpers for their sockets."""

import contextlib
import functools
import hmac
import logging
import secrets
import socket
import ssl
import struct
import threading
from collections.abc import Callable
from queue import SimpleQueue
from types import ModuleType
from typing import Any

from meshserve.serving.config.environment import SECRET_VARIABLE
from meshserve.serving.transport.tls import TlsStream, cluster_context

logger = logging.getLogger(__name__)

# Both of one length.
_GREETING = b"meshserve control\n"
_TLS_GREETING = b"meshserve ctl+tls\n"
_NONCE_BYTES = 32
_HANDSHAKE_SECONDS = 10
# Of a message, and of the blob of its arrays. Like the handshake, this must stay as it is for `Hello` to be read.
_SIZES = struct.Struct("!IQ")


class Refused(ConnectionError):
    """The peer is meshserve, but the two do not trust each other. Trying again will not help."""


class WrongSecret(Refused):
    """The peer has another secret."""


class MalformedMessage(ConnectionError):
    """The peer knows the secret, but has sent what this version cannot decode."""


class Channel:
    """A TCP connection between two processes that have each proved that they know a secret.

    It is encrypted only if the environment names certificates.
    """

    def __init__(self, connection: socket.socket, secret: str, *, accepted: bool, timeout: float | None = None) -> None:
        """Without a `timeout` for each wait, a watchdog must bound them."""
        self._socket = connection
        self._file = connection.makefile("rb")
        self._sendall: Callable[[bytes], None] = connection.sendall
        self._read_up_to: Callable[[int], bytes] = self._file.read
        try:
            self.own_address = connection.getsockname()[0]
            self.peer_address = connection.getpeername()[0]
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.settimeout(_HANDSHAKE_SECONDS)
            self._shake_hands(secret.encode(errors="surrogateescape"), accepted)
            connection.settimeout(timeout)
        except ssl.SSLError as error:
            self.close()
            raise Refused(f"TLS failed: {getattr(error, 'verify_message', None) or error.reason}") from None
        except OSError:
            self.close()
            raise

    @classmethod
    def connect(cls, address: tuple[str, int], secret: str, timeout: float | None = None) -> "Channel":
        return cls(socket.create_connection(address, _HANDSHAKE_SECONDS), secret, accepted=False, timeout=timeout)

    def send(self, message: Any) -> None:
        """Sends a message. Only one thread at a time may send."""
        self.send_frame(frame(message))

    def send_frame(self, data: bytes) -> None:
        self._sendall(data)

    def recv(self) -> Any:
        """Waits for the next message. Raises ConnectionError if there can be none."""
        data, blob = map(self._read, _SIZES.unpack(self._read(_SIZES.size)))
        try:
            return _codec().decode(data, blob)
        except ValueError as error:
            raise MalformedMessage(str(error)) from None

    def close(self) -> None:
        """Closes the connection, which wakes any thread that is reading or writing."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._file.close()
        self._socket.close()

    def _shake_hands(self, secret: bytes, accepted: bool) -> None:
        context = cluster_context(accepted=accepted)
        greeting = _TLS_GREETING if context else _GREETING
        self._sendall(greeting)
        # Unbuffered, since TLS may begin straight after it.
        their_greeting = b""
        while len(their_greeting) < len(greeting) and (more := self._socket.recv(len(greeting) - len(their_greeting))):
            their_greeting += more
        if their_greeting not in (_GREETING, _TLS_GREETING):
            raise ConnectionError("it is not meshserve's control port")
        if their_greeting != greeting:
            raise Refused("only one of the two ends has MESHSERVE_CLUSTER_CERTFILE set")
        if context:
            stream = TlsStream(self._socket, context, accepted=accepted)
            self._sendall = stream.sendall
            self._read_up_to = stream.read
        self._sendall(own := secrets.token_bytes(_NONCE_BYTES))
        theirs = self._read(_NONCE_BYTES)
        # With the side in it, a proof cannot be sent back as the other's.
        self._sendall(hmac.digest(secret, bytes([accepted]) + theirs + own, "sha256"))
        expected = hmac.digest(secret, bytes([not accepted]) + own + theirs, "sha256")
        if not hmac.compare_digest(self._read(len(expected)), expected):
            raise WrongSecret(f"its {SECRET_VARIABLE} is not this host's")

    def _read(self, size: int) -> bytes:
        with contextlib.suppress(ValueError):
            if len(data := self._read_up_to(size)) == size:
                return data
        raise ConnectionError("the connection has closed")


class ChannelServer:
    """Listens on a port, and calls `handle`, on a thread of its own, with each channel whose peer is trusted."""

    def __init__(
        self, address: str, port: int, secret: str, handle: Callable[[Channel], None], timeout: float | None = None
    ) -> None:
        self._listener = listen(address, port)
        self.port: int = self._listener.getsockname()[1]
        self._secret = secret
        self._handle = handle
        self._timeout = timeout
        threading.Thread(target=self._accept, name="meshserve-listener", daemon=True).start()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept(), daemon=True).start()

    def _serve(self, connection: socket.socket, peer: tuple[Any, ...]) -> None:
        try:
            self._handle(Channel(connection, self._secret, accepted=True, timeout=self._timeout))
        except (Refused, ValueError) as error:
            connection.close()
            logger.warning("Turned %s away: %s.", peer[0], error)
        except OSError:
            connection.close()


def frame(message: Any) -> bytes:
    """A message as it is sent, so that one encoding can go to many channels."""
    data, blob_parts = _codec().encode(message)
    return b"".join([_SIZES.pack(len(data), sum(map(len, blob_parts))), data, *blob_parts])


@functools.cache
def _codec() -> ModuleType:
    # Imported at the first message, so that a process with no peers runs without msgspec.
    from meshserve.serving.transport import codec

    return codec


class Outbox:
    """A queue of messages that a thread sends, so that a peer that has stopped reading holds up nobody."""

    def __init__(self, send: Callable[[Any], None], on_failure: Callable[[], None]) -> None:
        self._queue: SimpleQueue[Any] = SimpleQueue()
        self.put = self._queue.put
        self._thread = threading.Thread(
            target=self._write, args=(send, on_failure), name="meshserve-outbox", daemon=True
        )
        self._thread.start()

    def close(self, seconds: float) -> None:
        """Ends the thread after the queued messages, and waits at most this long for them to be sent."""
        self._queue.put(None)
        self._thread.join(seconds)

    def _write(self, send: Callable[[Any], None], on_failure: Callable[[], None]) -> None:
        try:
            while (message := self._queue.get()) is not None:
                send(message)
                del message
        except OSError:
            pass  # The peer has gone, and whoever reads from it is about to say so.
        except BaseException:
            on_failure()
            raise


def listen(address: str, port: int) -> socket.socket:
    return socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)


def unused_port(address: str = "127.0.0.1") -> int:
    """A port that is free now, for a listener that cannot choose its own."""
    with listen(address, 0) as probe:
        return probe.getsockname()[1]
