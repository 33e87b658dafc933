"""Writes a large JSON document in short calls. One long call would hold the GIL against the event loop."""

import json
from collections.abc import Iterator
from typing import Any

to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
# The lists of a choice, such as its logprobs, are this deep in a response. Their entries are small.
_CHOICE_DEPTH = 3


def json_pieces(value: Any) -> list[str]:
    """The document in parts. A list that several choices share, as they do a prompt's logprobs, is written once."""
    shared: dict[int, str] = {}

    def pieces(value: Any, depth: int) -> Iterator[str]:
        if isinstance(value, dict) and value and depth <= _CHOICE_DEPTH:
            for number, (key, item) in enumerate(value.items()):
                yield f"{',' if number else '{'}{to_json(str(key))}:"
                yield from pieces(item, depth + 1)
            yield "}"
        elif not (isinstance(value, list) and value and isinstance(value[-1], dict)):
            yield to_json(value)
        elif depth >= _CHOICE_DEPTH or value[0] is None:
            # A prompt's logprobs, which begin with None, are less deep in a chat.
            if id(value) not in shared:
                shared[id(value)] = f"[{','.join([to_json(item) for item in value])}]"
            yield shared[id(value)]
        else:
            for number, item in enumerate(value):
                yield "," if number else "["
                yield from pieces(item, depth + 1)
            yield "]"

    return list(pieces(value, 0))
