"""Load balancing for data parallelism, and the moving of requests from a replica that has failed."""

import dataclasses
import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator

from meshserve.model.adapters.adapter import Adapter
from meshserve.serving.cluster.journal import Journal
from meshserve.serving.protocol.engine_messages import (
    Abort,
    Command,
    EngineLoad,
    ForgetAdapter,
    StepReport,
    Submit,
    TokenRequest,
    UtilityCall,
    UtilityResult,
)

_BLOCK_TOKENS = 64
# Of `max_tokens`, which is often the whole context, no more than this counts as work.
_LIKELY_OUTPUT = 256
# A replica that holds a prompt's prefix is overloaded with this many times the work of another.
_OVERLOAD = 1.5
# Besides the running requests, so many of the next in line may have been in the step that failed.
_ALSO_SUSPECT = 32
# A suspect is cleared by giving this many tokens. The first may be one that was lost in flight.
_TOKENS_TO_CLEAR = 2

Deliveries = list[tuple[int, Command]]


@dataclasses.dataclass(slots=True, eq=False)
class _Open:
    """A sample that has not ended, with all that it takes to go on elsewhere."""

    request: TokenRequest
    # With its weights, which the engines may have forgotten by then.
    adapter: Adapter | None
    # The id of the first that was submitted with it.
    group: int
    # None while it waits here.
    replica: int | None = None
    cost: int = 0
    generated: list[int] = dataclasses.field(default_factory=list)
    # How many tokens it had when it was last moved.
    moved_at: int | None = None

    @property
    def is_unproven(self) -> bool:
        return self.moved_at is not None and len(self.generated) < self.moved_at + _TOKENS_TO_CLEAR


class Router:
    """Sends each prompt to the replica that has its prefix, or else the least work. It merges their reports into one.

    When a replica fails, any of its running requests may be the cause. So those suspects go to the other replicas one
    at a time, and the next follows when the last has given tokens. One that a second replica fails under is to blame.
    """

    def __init__(self) -> None:
        self.journal = Journal()
        # All by the replicas that serve. The one that was chosen longest ago comes first in `_work`, and wins a tie.
        self._work: dict[int, int] = {}
        self._blocks_held: dict[int, int] = {}
        self._seen: dict[int, OrderedDict[int, None]] = {}
        self._loads: dict[int, EngineLoad] = {}
        self._on_trial: dict[int, _Open] = {}
        # Those heard from since the last failure. Any other may have failed at the same time, and must blame nobody.
        self._alive: set[int] = set()
        # The counters of the runs that have ended.
        self._past_load = EngineLoad()
        # By request id.
        self._open: dict[int, _Open] = {}
        self._suspects: list[_Open] = []
        self._unassigned: list[_Open] = []
        # By a utility call's number, the replicas that have yet to answer, and the others' errors.
        self._utility_calls: dict[int, tuple[set[int], list[str | None]]] = {}

    def __contains__(self, replica: int) -> bool:
        return replica in self._work

    def __len__(self) -> int:
        return len(self._work)

    def add(self, replica: int, cache_tokens: int) -> Deliveries:
        """Starts to use a replica, whose caches hold so many tokens. Returns what it must be told first."""
        self._work[replica] = 0
        self._alive.add(replica)
        self._blocks_held[replica] = cache_tokens // _BLOCK_TOKENS
        self._seen[replica] = OrderedDict()
        return [(replica, command) for command in self.journal.commands]

    def heard_from(self, replica: int) -> None:
        self._alive.add(replica)

    def route(self, command: Command) -> Deliveries:
        """Splits a command into each replica's part of it. While none serves, requests wait here."""
        self.journal.record(command)
        match command:
            case Submit(requests):
                adapters = self.journal.adapters
                samples = [_Open(it, it.adapter and adapters[it.adapter.digest], requests[0].id) for it in requests]
                self._open |= {sample.request.id: sample for sample in samples}
                self._unassigned += samples
                return self.release()
            case Abort(request_ids):
                parts = defaultdict(list)
                for request_id in request_ids:
                    parts[self._forget(request_id)].append(request_id)
                return [(replica, Abort(ids)) for replica, ids in parts.items() if replica is not None]
            case UtilityCall(number):
                self._utility_calls[number] = set(self._work), []
        return [(replica, command) for replica in self._work]

    def merged(self, replica: int | None, report: StepReport) -> StepReport:
        """A replica's report, with the load of all replicas, and only the utility calls that all have finished."""
        for request_id, token_id in report.fast_path_tokens.items():
            if sample := self._open.get(request_id):
                sample.generated.append(token_id)
        for update in report.updates:
            if update.finish_reason:
                self._forget(update.request_id)
            elif sample := self._open.get(update.request_id):
                sample.generated.append(update.token_id)
        for request_id in report.failures:
            self._forget(request_id)
        if replica is not None:
            self.heard_from(replica)
            self._loads[replica] = report.load
            for number, error in report.utility_results:
                if call := self._utility_calls.get(number):
                    call[0].discard(replica)
                    call[1].append(error)
        held = EngineLoad(waiting=len(self._suspects) + len(self._unassigned))
        load = EngineLoad.total([self._past_load, held, *self._loads.values()])
        return report._replace(load=load, utility_results=tuple(self._finished_calls()))

    def drop(self, replica: int) -> list[int]:
        """Stops using a replica, whose requests `release` then moves. Returns those that must fail instead."""
        load = self._loads.pop(replica, EngineLoad())
        self._past_load = EngineLoad.total([self._past_load, load._replace(running=0, waiting=0, pages_in_use=0)])
        for awaited, _ in self._utility_calls.values():
            awaited.discard(replica)
        on_trial = self._on_trial.pop(replica, None)
        guilty = on_trial.request.prompt if on_trial and self._is_on_trial(on_trial) else None
        # The other samples of its prompt would do the same.
        blamed = [number for number, sample in self._open.items() if sample.request.prompt is guilty]
        self._alive.clear()
        for request_id in blamed:
            self._forget(request_id)
        lost = [sample for sample in self._open.values() if sample.replica == replica]
        lost.sort(key=lambda sample: (not sample.generated, sample.request.priority))
        for number, sample in enumerate(lost):
            is_suspect = number < load.running + _ALSO_SUSPECT or sample.is_unproven
            (self._suspects if is_suspect else self._unassigned).append(sample)
            sample.replica = None
            sample.moved_at = len(sample.generated)
        del self._work[replica], self._seen[replica]
        return blamed

    def release(self) -> Deliveries:
        """Sends on the requests that wait here, as far as there are replicas to take them."""
        deliveries: Deliveries = []
        if not (self._work and (self._suspects or self._unassigned)):
            return deliveries
        for replica in self._alive & self._work.keys():
            if not self._is_on_trial(self._on_trial.get(replica)) and (suspect := self._next_suspect()):
                self._on_trial[replica] = suspect
                self._charge(replica, [suspect], len(suspect.request.prompt))
                deliveries += self._submission(replica, [suspect], resumes=True)
        waiting = [sample for sample in self._unassigned if sample.request.id in self._open]
        self._unassigned = []
        parts: dict[tuple[int, int], list[_Open]] = defaultdict(list)
        # The samples of one prompt stay together, to share its pages.
        for _, together in itertools.groupby(waiting, lambda sample: id(sample.request.prompt)):
            samples = list(together)
            parts[self._assign(samples), samples[0].group] += samples
        for (replica, _), samples in parts.items():
            deliveries += self._submission(replica, samples, resumes=False)
        return deliveries

    def _next_suspect(self) -> _Open | None:
        """Takes the first that has no fellow on trial. One request could otherwise end several replicas at once."""
        trying = {sample.group for sample in self._on_trial.values() if self._is_on_trial(sample)}
        self._suspects = [sample for sample in self._suspects if sample.request.id in self._open]
        if suspect := next((sample for sample in self._suspects if sample.group not in trying), None):
            self._suspects.remove(suspect)
        return suspect

    def _is_on_trial(self, sample: _Open | None) -> bool:
        return sample is not None and sample.is_unproven and sample.request.id in self._open

    def _submission(self, replica: int, samples: list[_Open], *, resumes: bool) -> Deliveries:
        """With `resumes`, they go to the front of the replica's queue even if they have no token yet."""
        requests = [
            dataclasses.replace(each.request, generated=[*each.generated], group=each.group)
            if resumes or each.generated
            else each.request
            for each in samples
        ]
        adapters = {each.adapter.digest: each.adapter for each in samples if each.adapter}
        forgotten = [adapter for digest, adapter in adapters.items() if digest not in self.journal.adapters]
        commands: list[Command] = [*forgotten, Submit(requests), *(ForgetAdapter(it.digest) for it in forgotten)]
        return [(replica, command) for command in commands]

    def _assign(self, samples: list[_Open]) -> int:
        request = samples[0].request
        blocks = list(_block_hashes(request))
        work = self._work
        uncached = {
            replica: len(request.prompt) - _BLOCK_TOKENS * len([*itertools.takewhile(seen.__contains__, blocks)])
            for replica, seen in self._seen.items()
        }
        lightest = min(work, key=lambda replica: work[replica] + uncached[replica])
        holder = min(work, key=lambda replica: (uncached[replica], work[replica]))
        saved = uncached[lightest] - uncached[holder]
        replica = holder if saved and work[holder] <= _OVERLOAD * work[lightest] + saved else lightest
        self._charge(replica, samples, uncached[replica])
        work[replica] = work.pop(replica)

        seen = self._seen[replica]
        for block in reversed(blocks):
            seen[block] = None
            seen.move_to_end(block)
        while len(seen) > self._blocks_held[replica]:
            seen.popitem(last=False)
        return replica

    def _charge(self, replica: int, samples: list[_Open], prompt_tokens: int) -> None:
        for sample in samples:
            sample.replica = replica
            sample.cost = min(sample.request.max_tokens, _LIKELY_OUTPUT)
        samples[0].cost += prompt_tokens
        self._work[replica] += sum(sample.cost for sample in samples)

    def _forget(self, request_id: int) -> int | None:
        """Returns the replica that had the request, if any."""
        if not (sample := self._open.pop(request_id, None)) or sample.replica is None:
            return None
        self._work[sample.replica] -= sample.cost
        return sample.replica

    def _finished_calls(self) -> Iterable[UtilityResult]:
        for number in [number for number, (awaited, _) in self._utility_calls.items() if not awaited]:
            _, errors = self._utility_calls.pop(number)
            result = UtilityResult(number, next(filter(None, errors), None) if errors else "no replica is serving")
            self.journal.record_result(result)
            yield result


def _block_hashes(request: TokenRequest) -> Iterator[int]:
    """Hashes each prefix of whole blocks. A collision costs only a poor choice, so Python's own hash will do."""
    so_far = hash(request.cache_salt)
    for end in range(_BLOCK_TOKENS, len(request.prompt) + 1, _BLOCK_TOKENS):
        images = (image.digest for image in request.images if end - _BLOCK_TOKENS <= image.positions[0] < end)
        yield (so_far := hash((so_far, *request.prompt[end - _BLOCK_TOKENS : end], *images)))
