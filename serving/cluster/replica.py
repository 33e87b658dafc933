"""The coordinator's record of one replica, from its start to its failure and its next start."""

from dataclasses import dataclass, field

from meshserve.serving.cluster.watchdog import Watchdog
from meshserve.serving.protocol.engine_messages import EngineInfo, NewWeights

_FIRST_DELAY_SECONDS = 1
_LONGEST_DELAY_SECONDS = 60
# One that fails sooner than this after it began to serve waits longer for its next start.
_STEADY_SECONDS = 10


@dataclass
class Fault:
    """A replica's failure, held until `due` for a better cause or for its ranks' stacks."""

    reason: str
    secondary: bool
    due: float
    stacks_awaited: set[int]


@dataclass(eq=False)
class Replica:
    """It is down without a watchdog, loading without `info`, and catching up with the others until it serves."""

    ranks: range
    watchdog: Watchdog | None = None
    info: EngineInfo | None = None
    serving_since: float | None = None
    fault: Fault | None = None
    # The newer weights that it has been sent, and whether it is still reading them.
    weights: NewWeights | None = None
    is_updating: bool = False
    # The ranks whose processes have not been heard to end. Until they have, the devices are theirs.
    live_ranks: set[int] = field(default_factory=set)
    stopped_at: float = 0.0
    delay: float = 0.0
    # In a row.
    failed_starts: int = 0

    @property
    def leader(self) -> int:
        return self.ranks[0]

    def start(self, watchdog: Watchdog) -> None:
        self.watchdog = watchdog
        self.live_ranks = set(self.ranks)

    def stop(self, now: float, *, has_failed: bool) -> None:
        """Forgets its run, and sets how long it must wait for the next."""
        was_steady = self.serving_since is not None and now - self.serving_since >= _STEADY_SECONDS
        longer = min(max(2 * self.delay, _FIRST_DELAY_SECONDS), _LONGEST_DELAY_SECONDS)
        self.delay = (_FIRST_DELAY_SECONDS if was_steady else longer) if has_failed else 0
        self.failed_starts = self.failed_starts + 1 if has_failed and self.serving_since is None else 0
        self.stopped_at = now
        self.watchdog = None
        self.info = None
        self.serving_since = None
        self.fault = None
        self.weights = None
        self.is_updating = False

    def is_due(self, now: float) -> bool:
        """Whether it is down, and may be started."""
        return not (self.watchdog or self.live_ranks) and now >= self.stopped_at + self.delay
