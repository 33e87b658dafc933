"""Fetches images by URL, without letting a request make the server reach into its own network."""

import base64
import contextlib
import http.client
import ipaddress
import reprlib
import socket
import ssl
import threading
import time
from collections.abc import Iterator, Sequence
from urllib.parse import SplitResult, quote, unquote_to_bytes, urljoin, urlsplit

import meshserve
from meshserve.serving.config import environment
from meshserve.serving.protocol.errors import RequestError

MAX_BYTES = 64 << 20
# For all the URLs of one prompt.
MAX_SECONDS = 30.0
MAX_REDIRECTS = 5
_REDIRECTS = 301, 302, 303, 307, 308
# IPv6 ranges whose last 32 bits are an IPv4 address that the packets go on to.
_WRAPPING_IPV4 = tuple(map(ipaddress.IPv6Network, ("::ffff:0:0/96", "::ffff:0:0:0/96", "64:ff9b::/96", "::/96")))
_HEADERS = {"User-Agent": f"meshserve/{meshserve.__version__}", "Accept": "image/*"}


class ImageFetcher:
    """Fetches one prompt's images, within one time limit for them all.

    The hosts that are named may be private, and * or an empty list stands for every public one.
    """

    def __init__(self, allowed_hosts: Sequence[str], seconds: float = MAX_SECONDS) -> None:
        self._allowed = {host.lower().strip("[]") for host in allowed_hosts} or {"*"}
        self._seconds = environment.lowered(seconds, "VLLM_IMAGE_FETCH_TIMEOUT")
        self._seconds_left = self._seconds

    def fetch(self, url: str) -> bytes:
        if is_inline(url := url.strip()):
            return _inline(url)
        deadline = time.monotonic() + self._seconds_left
        try:
            return self._download(url, deadline)
        except (OSError, http.client.HTTPException, UnicodeError) as error:
            if time.monotonic() >= deadline:
                raise RequestError(f"it did not arrive within the limit of {self._seconds:g} s") from None
            raise RequestError(f"it could not be fetched: {type(error).__name__}: {str(error)[:200]!r}") from None
        finally:
            self._seconds_left = deadline - time.monotonic()

    def _download(self, url: str, deadline: float) -> bytes:
        for _ in range(1 + MAX_REDIRECTS):
            with self._get(urlsplit(url), deadline) as response:
                if response.status not in _REDIRECTS or not (location := response.getheader("Location")):
                    return _body(response, deadline)
            if environment.is_off("VLLM_MEDIA_URL_ALLOW_REDIRECTS"):
                raise RequestError("its URL redirects, and this server follows no redirects")
            url = urljoin(url, location)
        raise RequestError(f"its URL redirects more than {MAX_REDIRECTS} times")

    @contextlib.contextmanager
    def _get(self, url: SplitResult, deadline: float) -> Iterator[http.client.HTTPResponse]:
        if url.scheme not in ("http", "https") or not url.hostname:
            raise RequestError(
                f"its URL must start with data:, http:// or https://, unlike {reprlib.repr(url.geturl())}"
            )
        secure = url.scheme == "https"
        kind = http.client.HTTPSConnection if secure else http.client.HTTPConnection
        connection = kind(url.hostname, url.port or kind.default_port)
        # Connected here, to the very address that was checked: a second look-up could give another.
        with (
            self._connect(url.hostname, connection.port, deadline) as plain,
            _cut_at(plain, deadline),
            contextlib.closing(connection),
        ):
            connection.sock = plain.dup()
            if secure:
                context = ssl.create_default_context()
                connection.sock = context.wrap_socket(connection.sock, server_hostname=url.hostname)
            target = (url.path or "/") + (f"?{url.query}" if url.query else "")
            connection.request("GET", quote(target, safe="%/:?=&~+!$,;'@()*[]"), headers=_HEADERS)
            with connection.getresponse() as response:
                yield response

    def _connect(self, host: str, port: int, deadline: float) -> socket.socket:
        *others, last = self.addresses(host, port)
        for address in others:
            with contextlib.suppress(OSError):
                connection = socket.create_connection((address, port), _time_left(deadline) / 3)
                connection.settimeout(_time_left(deadline))
                return connection
        return socket.create_connection((last, port), _time_left(deadline))

    def addresses(self, host: str, port: int) -> list[str]:
        """Resolves a host. Raises RequestError unless it may be reached."""
        named = host != "*" and host in self._allowed
        if not named and "*" not in self._allowed:
            raise RequestError(f"its host {reprlib.repr(host)} is not in allowed_media_domains")
        found = [str(info[4][0]) for info in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
        if not named and not all(map(is_public, found)):
            raise RequestError(f"its host {reprlib.repr(host)} is not public, nor in allowed_media_domains")
        return found


def is_inline(url: str) -> bool:
    return url[:5].lower() == "data:"


def is_public(text: str) -> bool:
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        if any(address in network for network in _WRAPPING_IPV4):
            return is_public(str(ipaddress.IPv4Address(address.packed[-4:])))
        if address.is_site_local or address.sixtofour or address.teredo:
            return False
    return address.is_global and not (address.is_multicast or address.is_reserved)


def _inline(url: str) -> bytes:
    header, _, payload = url.partition(",")
    data = unquote_to_bytes(payload)
    if not header.lower().endswith(";base64"):
        return data
    try:
        # Takes both alphabets, line breaks, and missing padding.
        return base64.urlsafe_b64decode(data + b"==")
    except ValueError:
        raise RequestError("its data: URL is not valid base64") from None


def _body(response: http.client.HTTPResponse, deadline: float) -> bytes:
    if response.status != 200:
        raise RequestError(f"its URL answered with status {response.status}")
    most = int(environment.lowered(MAX_BYTES, "VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB", 1 << 20))
    if (response.length or 0) > most or len(data := response.read(most + 1)) > most:
        raise RequestError(f"it is larger than the limit of {most >> 20} MiB")
    # A socket that was cut reads like one that has ended.
    _time_left(deadline)
    return data


def _time_left(deadline: float) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return left


@contextlib.contextmanager
def _cut_at(connection: socket.socket, deadline: float) -> Iterator[None]:
    """Shuts a socket down at a deadline. Its own timeout starts again with each byte, so a slow host never meets it."""

    def cut() -> None:
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)

    timer = threading.Timer(_time_left(deadline), cut)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
