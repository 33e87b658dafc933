"""The allocator of KV cache pages, and of the slots of recurrent states."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator


class PagePool:
    """A pool of reference-counted pages. A free page keeps its key, and so its contents, until it is reused."""

    def __init__(self, num_pages: int, before_eviction: Callable[["PagePool"], None] | None = None) -> None:
        """`before_eviction` is called when the first of `eviction_order` is about to be reused."""
        self._before_eviction = before_eviction
        self._references = [0] * num_pages
        # In the order they will be handed out: those without a key, then the least recently used.
        self._free = OrderedDict.fromkeys(range(num_pages))
        self._page_by_key: dict[Hashable, int] = {}
        self._key_by_page: dict[int, Hashable] = {}

    @property
    def free_count(self) -> int:
        return len(self._free)

    @property
    def used_count(self) -> int:
        return len(self._references) - len(self._free)

    def is_free(self, page: int) -> bool:
        return page in self._free

    def allocate(self) -> int:
        if self._before_eviction and next(iter(self._free)) in self._key_by_page:
            self._before_eviction(self)
        page, _ = self._free.popitem(last=False)
        if page in self._key_by_page:
            del self._page_by_key[self._key_by_page.pop(page)]
        self._references[page] = 1
        return page

    def eviction_order(self) -> Iterator[tuple[Hashable, int]]:
        """The keys and numbers of the free pages that have contents, least recently used first."""
        return ((self._key_by_page[page], page) for page in self._free if page in self._key_by_page)

    def share(self, page: int) -> None:
        self._free.pop(page, None)
        self._references[page] += 1

    def release(self, page: int) -> None:
        self._references[page] -= 1
        if self._references[page] == 0:
            self._free[page] = None
            self._free.move_to_end(page, last=page in self._key_by_page)

    def find(self, key: Hashable) -> int | None:
        return self._page_by_key.get(key)

    def __getitem__(self, key: Hashable) -> int:
        return self._page_by_key[key]

    def publish(self, page: int, key: Hashable) -> None:
        """Makes a full page findable, unless another already holds the same tokens."""
        if key not in self._page_by_key:
            self._page_by_key[key] = page
            self._key_by_page[page] = key

    def has_key(self, page: int) -> bool:
        return page in self._key_by_page

    def forget(self, key: Hashable) -> None:
        """Gives up the contents under this key, if there are any, so that their page is the next to be reused."""
        if (page := self._page_by_key.pop(key, None)) is not None:
            del self._key_by_page[page]
            if page in self._free:
                self._free.move_to_end(page, last=False)

    def forget_keys(self) -> None:
        self._page_by_key.clear()
        self._key_by_page.clear()
