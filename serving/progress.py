"""What an engine is doing, kept where a watchdog on another thread can read it."""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from meshserve.serving.console import transfer_meter

STARTING, LOADING, COMPILING, WAITING = "starting", "loading the model", "compiling", "waiting for the other ranks"
IDLE = "idle"
# These have no progress to count, but the processor's time.
_COMPUTING = STARTING, COMPILING


class Status(NamedTuple):
    phase: str = STARTING
    in_step: bool = False
    # Changes whenever anything gets done.
    work: int = 0
    # Orders that it has started on. Of ranks that hang together, the one with the fewest is keeping the others.
    orders: int = 0

    @property
    def where(self) -> str:
        return f"in {self.phase}" if self.in_step else f"while {self.phase}"


class Abandoned(Exception):
    """Nobody waits for this start any more."""


class Progress:
    def __init__(self) -> None:
        self.abandoned = False
        self._phase: str | None = STARTING
        # Dispatched and not finished, oldest first.
        self._steps: deque[str] = deque()
        self._dispatching: str | None = None
        self._work = self._orders = 0

    @property
    def status(self) -> Status:
        phase, steps = self._phase, self._steps.copy()
        busy_seconds = int(sum(os.times()[:4])) if phase in _COMPUTING else 0
        if phase is None and steps:
            return Status(self._dispatching or steps[0], True, self._work, self._orders)
        return Status(phase or IDLE, False, self._work + busy_seconds, self._orders)

    def enter(self, phase: str | None) -> None:
        """None once it serves."""
        if self.abandoned:
            raise Abandoned
        self._phase, self._work = phase, self._work + 1

    @contextlib.contextmanager
    def during(self, phase: str) -> Iterator[None]:
        """A failure leaves the phase as it is, to be named."""
        before = self._phase
        self.enter(phase)
        yield
        self.enter(before)

    @contextlib.contextmanager
    def order(self, new_step: str | None = None) -> Iterator[None]:
        """The first order of a step names it."""
        if new_step:
            self._steps.append(new_step)
        self._dispatching, self._orders, self._work = self._steps[-1], self._orders + 1, self._work + 1
        yield
        self._dispatching = None

    def finish_step(self) -> None:
        self._steps.popleft()
        self._work += 1

    @contextlib.contextmanager
    def meter(self, description: str, total: int) -> Iterator[Callable[[int], None]]:
        before = self._work
        with transfer_meter(description, total) as show:

            def count(done: int) -> None:
                if self.abandoned:
                    raise Abandoned
                self._work = before + done
                show(done)

            yield count
