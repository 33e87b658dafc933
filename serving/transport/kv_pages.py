"""Sends KV pages from a replica that has computed a prompt to the one that is to decode it."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

from meshserve.serving.config.environment import shared_secret
from meshserve.serving.protocol.engine_messages import KVSource
from meshserve.serving.protocol.kv_messages import Block, Pages, PagesRefused, PagesWanted
from meshserve.serving.transport.channel import Channel, ChannelServer, Refused

# The pages are read between two steps, and a CPU's step can take this long.
_TIMEOUT_SECONDS = 30
_MOST_TRANSFERS = 8


class PageServer:
    """Answers each `PagesWanted` on a thread of its own. `read` gives the blocks for some keys, a few at a time."""

    def __init__(
        self, host: str, port: int, page_format: str, read: Callable[[list[Any]], Iterator[list[Block | None]]]
    ) -> None:
        self.page_format = page_format
        self._read = read
        self._transfers = threading.Semaphore(_MOST_TRANSFERS)
        try:
            self._server = ChannelServer(host, port, shared_secret(), self._answer, _TIMEOUT_SECONDS)
        except OSError as error:
            raise ValueError(
                f"KV pages cannot be served on {host} port {port}: {os.strerror(error.errno or 0)}; "
                "kv_ip must be this host's, and kv_port free"
            ) from None
        self.source = KVSource(host, self._server.port)

    def close(self) -> None:
        self._server.close()

    def _answer(self, channel: Channel) -> None:
        with contextlib.closing(channel), self._transfers:
            wanted = channel.recv()
            if not isinstance(wanted, PagesWanted) or wanted.page_format != self.page_format:
                channel.send(PagesRefused(f"its pages are for {self.page_format}"))
                return
            for blocks in self._read(wanted.keys):
                channel.send(Pages(blocks))


def fetch_pages(source: KVSource, page_format: str, keys: list[Any]) -> Iterator[Block | None]:
    """Yields the block for each key, or None if the source lacks it. Raises OSError if the transfer is lost."""
    with contextlib.closing(Channel.connect(source, shared_secret(), _TIMEOUT_SECONDS)) as channel:
        channel.send(PagesWanted(page_format, keys))
        received = 0
        while received < len(keys):
            if isinstance(answer := channel.recv(), PagesRefused):
                raise Refused(f"{answer.reason}, and this replica's for {page_format}")
            received += len(answer.blocks)
            yield from answer.blocks
