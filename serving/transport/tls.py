"""Mutual TLS for the connections between hosts and replicas."""

import os
import socket
import ssl
import threading

_VARIABLES = "MESHSERVE_CLUSTER_CERTFILE", "MESHSERVE_CLUSTER_KEYFILE", "MESHSERVE_CLUSTER_CA_CERTS"
_CHUNK_BYTES = 1 << 18


def cluster_context(*, accepted: bool) -> ssl.SSLContext | None:
    """The TLS settings that the environment gives, if any. Raises ValueError if they cannot be used."""
    if not any(name in os.environ for name in _VARIABLES):
        return None
    certfile, keyfile, authorities = map(os.environ.get, _VARIABLES)
    if not (certfile and authorities):
        raise ValueError(f"TLS between hosts needs both {_VARIABLES[0]} and {_VARIABLES[2]}")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if accepted else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    # Peers are reached by address, and any that the job's own authority has signed may be any rank.
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    try:
        context.load_cert_chain(certfile, keyfile or None)
        context.load_verify_locations(authorities)
    except OSError as error:
        files = ", ".join(filter(None, (certfile, keyfile, authorities)))
        raise ValueError(f"TLS between hosts cannot be set up from {files}: {error}") from None
    return context


class TlsStream:
    """TLS over a socket. Unlike with an `SSLSocket`, one thread may read while another writes."""

    def __init__(self, connection: socket.socket, context: ssl.SSLContext, *, accepted: bool) -> None:
        self._socket = connection
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=accepted)
        # Never held while waiting for the socket.
        self._lock = threading.Lock()
        while not self._has_shaken_hands():
            self._receive()

    def sendall(self, data: bytes) -> None:
        view = memoryview(data)
        for start in range(0, len(view), _CHUNK_BYTES):
            with self._lock:
                self._tls.write(view[start : start + _CHUNK_BYTES])
                encrypted = self._outgoing.read()
            self._socket.sendall(encrypted)

    def read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            try:
                with self._lock:
                    more = self._tls.read(min(size - len(data), _CHUNK_BYTES))
            except ssl.SSLWantReadError:
                self._receive()
                continue
            if not more:
                break
            data += more
        return bytes(data)

    def _has_shaken_hands(self) -> bool:
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            return False
        finally:
            self._socket.sendall(self._outgoing.read())
        return True

    def _receive(self) -> None:
        if not (encrypted := self._socket.recv(_CHUNK_BYTES)):
            raise ConnectionError("the connection has closed")
        with self._lock:
            self._incoming.write(encrypted)
