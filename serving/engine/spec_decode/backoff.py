"""Stops drafting while it is measured to cost time, but for a small allowance with which to try again."""

# The share of its time that an engine may lose to drafts.
_ALLOWANCE = 0.02
# In plain steps. The first lets a few drafts fail at the start, and the second bounds what a good run excuses.
_FIRST_CREDIT = 4
_MOST_CREDIT = 16
# A plain step is timed this often, and again after so many steps with drafts.
_TIMINGS = 3
_STEPS_BETWEEN_TIMINGS = 256


class Backoff:
    """An account of the time that drafts have saved or lost, against plain steps of as many sequences."""

    def __init__(self) -> None:
        self._credit: float = _FIRST_CREDIT
        # By number of sequences, the seconds of the latest plain steps.
        self._plain: dict[int, list[float]] = {}
        self._drafted_steps = 0

    def allows(self, sequences: int) -> bool:
        return self._credit > 0 and len(self._plain.get(sequences, ())) == _TIMINGS

    def add_plain_step(self, sequences: int, seconds: float) -> None:
        self._plain[sequences] = [*self._plain.get(sequences, ()), seconds][-_TIMINGS:]
        self._add_credit(_ALLOWANCE)

    def add_drafted_step(self, sequences: int, accepted_tokens: int, seconds: float) -> None:
        """`seconds` include the drafting."""
        if len(timings := self._plain.get(sequences, ())) == _TIMINGS:
            self._add_credit(1 + accepted_tokens / sequences - seconds / sorted(timings)[_TIMINGS // 2])
        self._drafted_steps += 1
        if not self._drafted_steps % _STEPS_BETWEEN_TIMINGS:
            self._plain.clear()

    def _add_credit(self, steps: float) -> None:
        self._credit = min(self._credit + steps, _MOST_CREDIT)
