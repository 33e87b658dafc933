"""The messages by which one replica fetches KV pages from another."""

from typing import NamedTuple

import numpy as np

# One page's contents: the model's layers stacked in one array, and a speculation head's in another.
Block = list[np.ndarray]


class PagesWanted(NamedTuple):
    """Asks for pages by their keys in the prefix cache."""

    # What the contents depend on besides the keys. The two ends must agree on it.
    page_format: str
    keys: list[tuple[int, bytes]]


class Pages(NamedTuple):
    """The next few of them, with every KV head once. None stands for a page that the replica no longer has."""

    blocks: list[Block | None]


class PagesRefused(NamedTuple):
    """Says why no page will come."""

    reason: str
