"""KV pages beyond the devices: a cache of evicted ones in host memory, and those that other replicas have computed.

Pages are known everywhere by their keys in the prefix cache. The engine's thread only dispatches copies, and other
threads wait for them, so no step does.
"""

import functools
import itertools
import logging
import threading
import uuid
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from meshserve.helpers import one_line
from meshserve.serving.engine.interface import PageCopier, PageFormat
from meshserve.serving.engine.scheduler.capacity import COPIES_IN_FLIGHT, Capacity
from meshserve.serving.engine.scheduler.page_pool import PagePool
from meshserve.serving.engine.scheduler.sequence import Sequence
from meshserve.serving.protocol.engine_messages import KVSource
from meshserve.serving.protocol.kv_messages import Block
from meshserve.serving.transport.kv_pages import PageServer, fetch_pages

logger = logging.getLogger(__name__)

# A load from a replica that has gone holds one for a while.
_LOADING_THREADS = 32


class BetweenSteps(NamedTuple):
    """A command by which another thread has the engine's run a function, which is given the pool of pages."""

    function: Callable[[PagePool], object]


class HostConnector:
    """The `KVConnector` that moves pages by way of the host. `post` sends a command to the engine."""

    def __init__(
        self,
        copier: PageCopier,
        page_format: PageFormat,
        capacity: Capacity,
        host_pages: int,
        post: Callable[[BetweenSteps], None],
    ) -> None:
        self._copier = copier
        self._format = page_format
        self._capacity = capacity
        self._host_pages = host_pages
        self._post = post
        # Least recently used first. The newest may still be on their way from the devices.
        self._saved: OrderedDict[Hashable, Future[Block]] = OrderedDict()
        self._reads = threading.Semaphore(COPIES_IN_FLIGHT)
        self._writes = threading.Semaphore(COPIES_IN_FLIGHT)
        self._reader = ThreadPoolExecutor(1, "meshserve-kv-reads")
        self._loaders = ThreadPoolExecutor(_LOADING_THREADS, "meshserve-kv-loads")
        self._server: PageServer | None = None
        self._resets = 0
        self._closed = threading.Event()
        self.loads = 0

    @property
    def source(self) -> KVSource | None:
        return self._server.source if self._server else None

    def serve(self, host: str, port: int) -> None:
        """Starts to give out pages to other replicas."""
        self._server = PageServer(host, port, self._format.name, self._export)
        logger.info("Serving KV pages on %s port %d.", *self._server.source)

    def mark_weights_updated(self) -> None:
        """Ends all transfers, since no other replica can be known to have the same weights."""
        self._format = self._format._replace(name=f"weights that were updated ({uuid.uuid4().hex[:8]})")
        if self._server:
            self._server.page_format = self._format.name

    def close(self) -> None:
        self._closed.set()
        if self._server:
            self._server.close()
        self._reader.shutdown()
        self._loaders.shutdown(wait=False, cancel_futures=True)

    def save(self, pool: PagePool) -> None:
        if not self._host_pages:
            return
        coming = pool.eviction_order()
        key, page = next(coming)
        if key in self._saved:
            self._saved.move_to_end(key)
            return
        # A copy costs the same however few pages it has, so those that will soon follow go along.
        count = self._capacity.copied_pages
        unsaved = (each for each in itertools.islice(coming, 2 * count) if each[0] not in self._saved)
        self._saved.update(self._read({key: page, **dict(itertools.islice(unsaved, count - 1))}))
        while len(self._saved) > self._host_pages:
            self._saved.popitem(last=False)

    def has(self, sequence: Sequence, key: Hashable) -> bool:
        return key in self._saved or _source_of(sequence) is not None

    def load(
        self,
        sequence: Sequence,
        keys: list[Hashable],
        allocate: Callable[[], int],
        done: Callable[[dict[Hashable, int], list[int]], None],
    ) -> None:
        # Taken first, since allocating saves other pages, which may push these out.
        saved = {key: self._saved[key] for key in keys if key in self._saved}
        for key in reversed(saved):
            self._saved.move_to_end(key)
        pages = {key: allocate() for key in keys}
        self.loads += 1
        self._loaders.submit(self._load, self._blocks(keys, saved, _source_of(sequence)), pages, self._resets, done)

    def forget(self) -> None:
        self._saved.clear()
        self._resets += 1

    def _read(self, pages: dict[Hashable, int]) -> dict[Hashable, Future[Block]]:
        """Dispatches one copy to the host. If the host has fallen behind, it does nothing rather than wait."""
        if not self._reads.acquire(blocking=False):
            return {}
        wait = self._copier.read_pages(self._padded(pages.values(), 0))
        blocks = {key: Future[Block]() for key in pages}

        def receive() -> None:
            try:
                contents = wait()
                for number, block in enumerate(blocks.values()):
                    block.set_result([array[number].copy() for array in contents])
            except Exception as error:
                for block in (block for block in blocks.values() if not block.done()):
                    block.set_exception(error)
            finally:
                self._reads.release()

        self._reader.submit(receive)
        return blocks

    def _blocks(
        self, keys: list[Hashable], saved: dict[Hashable, Future[Block]], source: KVSource | None
    ) -> Iterator[tuple[Hashable, Block]]:
        yield from ((key, block.result()) for key, block in saved.items())
        if source and (remote := [key for key in keys if key not in saved]):
            for key, block in zip(remote, fetch_pages(source, self._format.name, remote), strict=True):
                if block:
                    yield key, [array[:, order.held] for array, order in zip(block, self._format.heads, strict=True)]

    def _load(
        self,
        blocks: Iterator[tuple[Hashable, Block]],
        pages: dict[Hashable, int],
        resets: int,
        done: Callable[[dict[Hashable, int], list[int]], None],
    ) -> None:
        written: set[Hashable] = set()
        try:
            while batch := dict(itertools.islice(blocks, self._capacity.copied_pages)):
                self._write([pages[key] for key in batch], list(batch.values()))
                written.update(batch)
        except Exception as error:
            if not self._closed.is_set():
                logger.warning("KV pages could not be loaded, so they are computed again: %s", one_line(error))

        def finish(_: PagePool) -> None:
            filled = {key: page for key, page in pages.items() if key in written and resets == self._resets}
            self.loads -= 1
            done(filled, [page for key, page in pages.items() if key not in filled])

        self._post(BetweenSteps(finish))

    def _write(self, pages: list[int], blocks: list[Block]) -> None:
        padding = [blocks[0]] * (self._capacity.copied_pages - len(blocks))
        contents = [np.stack(arrays) for arrays in zip(*blocks, *padding, strict=True)]
        self._wait_for(lambda: self._writes.acquire(timeout=1))
        try:
            staged = self._copier.stage_pages(contents)
        except BaseException:
            self._writes.release()
            raise

        def write(_: PagePool) -> None:
            self._copier.write_pages(self._padded(pages, self._capacity.num_pages), staged)
            self._writes.release()

        self._post(BetweenSteps(write))

    def _export(self, keys: list[Any]) -> Iterator[list[Block | None]]:
        """The blocks for another replica's keys. Each round takes as many as can be read between two steps."""
        while keys:
            blocks: list[Future[Block] | None] = []
            found = threading.Event()
            self._post(BetweenSteps(functools.partial(self._find, keys, blocks, found)))
            self._wait_for(functools.partial(found.wait, 1))
            keys = keys[len(blocks) :]
            for start in range(0, len(blocks), self._capacity.copied_pages):
                some = blocks[start : start + self._capacity.copied_pages]
                yield [self._as_stored(block.result()) if block else None for block in some]
            if not blocks:
                # Until the reads that are in flight have ended.
                self._reader.submit(int).result()

    def _find(
        self, keys: list[Any], blocks: list[Future[Block] | None], found: threading.Event, pool: PagePool
    ) -> None:
        for start in range(0, len(keys), self._capacity.copied_pages):
            some = keys[start : start + self._capacity.copied_pages]
            pages = {key: page for key in some if key not in self._saved and (page := pool.find(key)) is not None}
            if pages and not (read := self._read(pages)):
                break
            blocks += [read[key] if key in pages else self._saved.get(key) for key in some]
        found.set()

    def _as_stored(self, block: Block) -> Block:
        return [array[:, order.stored] for array, order in zip(block, self._format.heads, strict=True)]

    def _wait_for(self, attempt: Callable[[], bool]) -> None:
        while not attempt():
            if self._closed.is_set():
                raise ConnectionError("the engine has stopped")

    def _padded(self, pages: Iterable[int], padding: int) -> np.ndarray:
        return np.array([*pages, *[padding] * self._capacity.copied_pages][: self._capacity.copied_pages], np.int32)


def _source_of(sequence: Sequence) -> KVSource | None:
    """The replica to ask. That is only for the prompt, so not after a preemption."""
    return sequence.request.kv_source if sequence.cached_tokens is None else None
