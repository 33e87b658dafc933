"""Lets stop strings and parsers see special tokens that the text leaves out."""

import functools
from typing import NamedTuple

from meshserve.serving.frontend.inputs.tokenizer import Tokenizer

# No decoded text has a lone surrogate, so one can stand for a token without being mistaken or cut in two.
_SURROGATES = range(0xD800, 0xE000)


class Placeholders(NamedTuple):
    """A character for each special token that must be seen, and the tables for `str.translate` that undo them."""

    by_token_id: dict[int, str]
    hiding: dict[int, None]
    showing: dict[int, str]
    # From each stop string, as it is and with its special tokens' characters, to the stop string.
    stops: dict[str, str]


@functools.lru_cache(64)
def placeholders(tokenizer: Tokenizer | None, stops: tuple[str, ...], markers: tuple[str, ...]) -> Placeholders:
    """For the special tokens that are in one of the stop strings, or are one of a parser's markers."""
    all_stops = "\0".join(stops)
    specials = tokenizer.special_tokens if tokenizer and (stops or markers) else {}
    seen = sorted((text for text in specials if text in markers or text in all_stops), key=len, reverse=True)
    showing = dict(zip(_SURROGATES, seen, strict=False))
    spellings = {stop: stop for stop in stops}
    for stop in stops:
        replaced = functools.reduce(lambda text, code: text.replace(showing[code], chr(code)), showing, stop)
        spellings[replaced] = stop
    by_token_id = {specials[text]: chr(code) for code, text in showing.items()}
    return Placeholders(by_token_id, dict.fromkeys(showing), showing, spellings)
