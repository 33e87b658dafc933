"""Load balancing for data parallelism."""

import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from typing import Any

from meshserve.serving.protocol.engine_messages import (
    Abort,
    Command,
    EngineLoad,
    StepReport,
    Submit,
    TokenRequest,
    UtilityCall,
    UtilityResult,
)

_BLOCK_TOKENS = 64
# Of `max_tokens`, which is often the whole context, no more than this counts as work.
_LIKELY_OUTPUT = 256


class Router:
    """Sends each prompt to the replica with the least work, counting the prefixes that each has probably cached.

    It also merges the replicas' reports, so that the front end sees one engine.
    """

    def __init__(self, cache_tokens: dict[int, int]) -> None:
        """Takes the size of each replica's cache, by its number."""
        self._blocks_held = {replica: tokens // _BLOCK_TOKENS for replica, tokens in cache_tokens.items()}
        # All by replica. The one that was chosen longest ago comes first in `_work`, and wins a tie.
        self._work = dict.fromkeys(cache_tokens, 0)
        self._seen: dict[int, OrderedDict[int, None]] = {replica: OrderedDict() for replica in cache_tokens}
        self._loads = dict.fromkeys(cache_tokens, EngineLoad())
        # By request id, its replica and its tokens of work.
        self._open: dict[int, tuple[int, int]] = {}
        # By a utility call's number, the error or None from each replica that has run it.
        self._utility_calls: dict[int, dict[int, str | None]] = {}

    def route(self, command: Command) -> dict[int, Command]:
        """Splits a command into each replica's part of it."""
        parts: dict[Any, list[Any]] = defaultdict(list)
        if isinstance(command, Submit) and self._work:
            # The samples of one prompt stay together, to share its pages.
            for _, samples in itertools.groupby(command.requests, lambda request: id(request.prompt)):
                requests = list(samples)
                parts[self._assign(requests)] += requests
            return {replica: Submit(requests) for replica, requests in parts.items()}
        if isinstance(command, Abort):
            for request_id in command.request_ids:
                parts[self._forget(request_id)].append(request_id)
            return {replica: Abort(ids) for replica, ids in parts.items() if replica is not None}
        if isinstance(command, UtilityCall):
            self._utility_calls[command.number] = {}
        return dict.fromkeys(self._work, command)

    def merged(self, replica: int, report: StepReport) -> StepReport:
        """A replica's report, with the load of all replicas, and only the utility calls that all have finished."""
        for request_id in [*report.failures, *(update.request_id for update in report.updates if update.finish_reason)]:
            self._forget(request_id)
        if replica in self._work:
            self._loads[replica] = report.load
        for number, error in report.utility_results:
            self._utility_calls.get(number, {})[replica] = error
        finished = [number for number, errors in self._utility_calls.items() if errors.keys() >= self._work.keys()]
        utility_results = tuple(
            UtilityResult(n, next(filter(None, self._utility_calls.pop(n).values()), None)) for n in finished
        )
        return report._replace(load=EngineLoad.total(self._loads.values()), utility_results=utility_results)

    def drop(self, replica: int) -> list[int]:
        """Stops using a replica, and returns the ids of the requests that are lost with it."""
        lost = [request_id for request_id, (owner, _) in self._open.items() if owner == replica]
        for request_id in lost:
            self._forget(request_id)
        del self._work[replica]
        self._loads[replica] = self._loads[replica]._replace(running=0, waiting=0, pages_in_use=0)
        return lost

    def _assign(self, samples: list[TokenRequest]) -> int:
        blocks = list(_block_hashes(samples[0]))
        uncached = {
            replica: len(samples[0].prompt) - _BLOCK_TOKENS * len([*itertools.takewhile(seen.__contains__, blocks)])
            for replica, seen in self._seen.items()
        }
        replica = min(self._work, key=lambda replica: self._work[replica] + uncached[replica])
        costs = [min(request.max_tokens, _LIKELY_OUTPUT) for request in samples]
        costs[0] += uncached[replica]
        self._open |= {request.id: (replica, cost) for request, cost in zip(samples, costs, strict=True)}
        self._work[replica] = self._work.pop(replica) + sum(costs)

        seen = self._seen[replica]
        for block in reversed(blocks):
            seen[block] = None
            seen.move_to_end(block)
        while len(seen) > self._blocks_held[replica]:
            seen.popitem(last=False)
        return replica

    def _forget(self, request_id: int) -> int | None:
        if request_id not in self._open:
            return None
        replica, cost = self._open.pop(request_id)
        self._work[replica] -= cost
        return replica


def _block_hashes(request: TokenRequest) -> Iterator[int]:
    """Hashes each prefix of whole blocks. A collision costs only a poor choice, so Python's own hash will do."""
    so_far = hash(request.cache_salt)
    for end in range(_BLOCK_TOKENS, len(request.prompt) + 1, _BLOCK_TOKENS):
        images = (image.digest for image in request.images if end - _BLOCK_TOKENS <= image.positions[0] < end)
        yield (so_far := hash((so_far, *request.prompt[end - _BLOCK_TOKENS : end], *images)))
