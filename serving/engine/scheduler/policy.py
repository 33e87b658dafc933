"""Scheduling policies: the order of the waiting sequences, and which running ones give way to them."""

import itertools
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator, Reversible

from meshserve.serving.engine.scheduler.sequence import Sequence

# A group that holds more than this part of the slots gives them up to one that holds less.
_SHARES = 8


class Fcfs:
    """First come, first served, but for a request with many samples or prompts, which cannot keep the others out.

    The sequences of one request are a group. They wait in their own order, and only the first of each is a candidate.
    """

    def __init__(self, slots: int) -> None:
        self._share = max(slots // _SHARES, 1)
        # By priority and then by group, oldest first.
        self._queues: dict[int, OrderedDict[int, deque[Sequence]]] = {}
        self._running = Counter[int]()
        self._lookahead = 4 * slots

    def priority(self, sequence: Sequence) -> int:
        """Lower goes first."""
        return 0

    def push(self, sequence: Sequence, *, to_front: bool = False) -> None:
        groups = self._queues.setdefault(self.priority(sequence), OrderedDict())
        queue = groups.setdefault(sequence.group, deque())
        if to_front:
            queue.appendleft(sequence)
            groups.move_to_end(sequence.group, last=False)
        else:
            queue.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        groups = self._queues[self.priority(sequence)]
        groups[sequence.group].remove(sequence)
        if not groups[sequence.group]:
            del groups[sequence.group]
        if not groups:
            del self._queues[self.priority(sequence)]

    def candidates(self) -> Iterator[Sequence]:
        """The first of each group near the front, in the order to admit them, unless it waits for KV pages."""
        for _, groups in sorted(self._queues.items()):
            over_share = []
            for queue in itertools.islice(groups.values(), self._lookahead):
                if queue[0].is_loading:
                    continue
                if self.is_under_share(queue[0]):
                    yield queue[0]
                else:
                    over_share.append(queue[0])
            yield from over_share

    def near_front(self) -> Iterator[Sequence]:
        """The same sequences, each followed by the rest of its group."""
        queues = (self._queues[self.priority(first)][first.group] for first in self.candidates())
        near = itertools.islice(itertools.chain.from_iterable(queues), self._lookahead)
        return (sequence for sequence in near if not sequence.is_loading)

    def is_under_share(self, sequence: Sequence) -> bool:
        return self._running[sequence.group] < self._share

    def count_running(self, sequence: Sequence, change: int) -> None:
        self._running[sequence.group] += change
        if not self._running[sequence.group]:
            del self._running[sequence.group]

    def victim(self, running: Reversible[Sequence], waiting: Sequence) -> Sequence | None:
        """The sequence that is to give way to a waiting one, if any. `running` is by priority, oldest first."""
        priority = self.priority(waiting)
        is_under_share = self.is_under_share(waiting)
        has_large_group = max(self._running.values(), default=0) > self._share
        for sequence in reversed(running):
            if self.priority(sequence) != priority:
                return sequence if self.priority(sequence) > priority else None
            if not (is_under_share and has_large_group):
                return None
            if self._running[sequence.group] > self._share:
                return sequence
        return None


class Priority(Fcfs):
    """The same within each `priority`. A lower number goes first, and preempts a higher one."""

    def priority(self, sequence: Sequence) -> int:
        return sequence.request.priority


POLICIES = {"fcfs": Fcfs, "priority": Priority}
