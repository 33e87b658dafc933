"""Checks on values that users pass. Each returns a plain Python value, or raises a ValueError that names it."""

import contextlib
import math
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral, Real
from typing import Any

_NEXT_PROBLEM = "\n  and "


def integer(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ValueError(f"{name} must be an integer, not {reprlib.repr(value)}")
    _require_within(name, int(value), low, high)
    return int(value)


def number(name: str, value: Any, low: float, high: float, *, above_low: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise ValueError(f"{name} must be a number, not {reprlib.repr(value)}")
    if above_low and not low < float(value) <= high:
        limit = "" if high == math.inf else f" and at most {high:,}"
        raise ValueError(f"{name} must be above {low:,}{limit}, not {value}")
    _require_within(name, float(value), low, high)
    return float(value)


def boolean(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise ValueError(f"{name} must be True or False, not {reprlib.repr(value)}")
    return bool(value)


def plain_text(text: str) -> str:
    """The same text as a plain `str`, also of an enum's member or of NumPy's string."""
    return str.__str__(text)


def items(name: str, value: Any, most: float = math.inf) -> list[Any]:
    """Any iterable but a string or a mapping, as a list of at most `most` entries."""
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise ValueError(f"{name} must be a list, not {reprlib.repr(value)}")
    listed = list(value)
    if len(listed) > most:
        raise ValueError(f"{name} has {len(listed):,} entries, but the limit is {most:,}")
    return listed


def one_of(name: str, value: Any, choices: Iterable[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}, not {reprlib.repr(value)}")


@contextlib.contextmanager
def error_context(what: str) -> Iterator[None]:
    """Raises a ValueError or OSError from the block as a ValueError that says what could not be used."""
    try:
        yield
    except (ValueError, OSError) as error:
        raise ValueError(f"{what} cannot be used: {error}") from None


class Problems(list[str]):
    """Gathers the ValueErrors of several checks, so that one run reports them all."""

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            self.extend(str(error).split(_NEXT_PROBLEM))

    def raise_any(self) -> None:
        if self:
            raise ValueError(str(self))

    def __str__(self) -> str:
        return _NEXT_PROBLEM.join(self)


def _require_within(name: str, value: float, low: float, high: float) -> None:
    # Written so that NaN fails.
    if not low <= value <= high:
        allowed = f"at least {low:,}" if high == math.inf else f"from {low:,} to {high:,}"
        raise ValueError(f"{name} must be {allowed}, not {value}")
