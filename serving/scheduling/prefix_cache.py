import hashlib
from array import array

from meshserve.serving.scheduling.page_pool import PagePool
from meshserve.serving.scheduling.sequence import Sequence


class PrefixCache:
    """Finds full pages by a hash of all the tokens up to their end."""

    def __init__(self, pool: PagePool, page_size: int) -> None:
        self._pool, self._page_size = pool, page_size

    def match(self, sequence: Sequence) -> list[int]:
        """The pages that hold the longest usable start of the sequence."""
        # A token must run through the model to give logits: the last one always, and any that is to be scored.
        usable = sequence.unscored.start if sequence.unscored else len(sequence.token_ids) - 1
        pages = []
        for number in range(usable // self._page_size):
            if (page := self._pool.find(self._key(sequence, number))) is None:
                break
            pages.append(page)
        return pages

    def publish(self, sequence: Sequence) -> None:
        """Offers the sequence's full pages, even those that the step being planned will fill.

        That is safe because steps run in order, and each layer writes its cache before it attends.
        """
        full_pages = min(sequence.computed, len(sequence.token_ids)) // self._page_size
        for number in range(sequence.published_pages, full_pages):
            self._pool.publish(sequence.pages[number], self._key(sequence, number))
        sequence.published_pages = full_pages

    def _key(self, sequence: Sequence, number: int) -> bytes:
        keys = sequence.page_keys
        while len(keys) <= number:
            start = len(keys) * self._page_size
            tokens = array("i", sequence.token_ids[start : start + self._page_size])
            # A collision would show one user another's context, so the hash is cryptographic.
            keys.append(hashlib.sha256((keys[-1] if keys else sequence.request.cache_salt) + tokens.tobytes()).digest())
        return keys[number]
