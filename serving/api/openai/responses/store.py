"""Keeps the latest responses in memory, for `previous_response_id` and for references to their items."""

import json
import reprlib
import threading
from collections import OrderedDict
from typing import NamedTuple

from meshserve.serving.api.openai.handler import Json, to_json
from meshserve.serving.protocol.errors import NotFound


class _Stored(NamedTuple):
    # Both as JSON. The first is the whole conversation, so that a response outlives those before it.
    input_items: str
    response: str
    item_ids: list[str]

    @property
    def size(self) -> int:
        return len(self.input_items) + len(self.response)


class ResponseStore:
    """Holds up to `max_bytes` of responses, and drops those that were used longest ago. Threads may share it."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._lock = threading.Lock()
        self._stored: OrderedDict[str, _Stored] = OrderedDict()
        self._response_by_item: dict[str, str] = {}
        self._bytes = 0

    def add(self, response: Json, input_items: str) -> None:
        stored = _Stored(input_items, to_json(response), [item["id"] for item in response["output"]])
        if stored.size > self.max_bytes:
            return
        with self._lock:
            self._stored[response["id"]] = stored
            self._response_by_item |= dict.fromkeys(stored.item_ids, str(response["id"]))
            self._bytes += stored.size
            while self._bytes > self.max_bytes:
                self._drop(next(iter(self._stored)))

    def response(self, response_id: str) -> Json:
        return json.loads(self._find(response_id).response)

    def conversation(self, response_id: str) -> list[Json]:
        """All the items up to and with this response's."""
        stored = self._find(response_id, "previous_response_id")
        return json.loads(stored.input_items) + json.loads(stored.response)["output"]

    def item(self, item_id: str) -> Json:
        stored = self._find(self._response_by_item.get(item_id, item_id), "input")
        for item in json.loads(stored.response)["output"]:
            if item["id"] == item_id:
                return item
        raise NotFound(f"{reprlib.repr(item_id)} is the id of a response, not of an item", "input")

    def delete(self, response_id: str) -> None:
        self._find(response_id)
        with self._lock:
            self._drop(response_id)

    def _find(self, response_id: str, param: str | None = None) -> _Stored:
        with self._lock:
            if response_id in self._stored:
                self._stored.move_to_end(response_id)
                return self._stored[response_id]
        kept = "only its latest responses, until it stops" if self.max_bytes else "no responses"
        message = f"{reprlib.repr(response_id)} was not found: this server keeps {kept}; send the whole conversation"
        raise NotFound(message, param, "previous_response_not_found" if param == "previous_response_id" else None)

    def _drop(self, response_id: str) -> None:
        if stored := self._stored.pop(response_id, None):
            self._bytes -= stored.size
            for item_id in stored.item_ids:
                del self._response_by_item[item_id]
