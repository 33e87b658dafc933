"""A cursor over text that is still arriving."""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

Result = TypeVar("Result")
# A generator that yields whenever it has to wait for more text.
Reading = Generator[None, None, Result]
Emit = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class Reader:
    """Each method waits until more text could not change its result, so none depends on how the text was cut.

    To go back, set `position` to an earlier value.
    """

    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.ended = False

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self.position == len(self.text) and not self.ended:
            yield
        return self.text[self.position : self.position + 1]

    def take(self, *options: str) -> Reading[str | None]:
        """Passes the first of the options that comes next, and returns it."""
        for option in options:
            while (ahead := self.text[self.position : self.position + len(option)]) != option:
                if self.ended or not option.startswith(ahead):
                    break
                yield
            else:
                self.position += len(option)
                return option
        return None

    def take_after_space(self, *options: str) -> Reading[str | None]:
        """`take`, after any white space, which is passed only if an option follows."""
        start = self.position
        yield from self.span()
        if not (option := (yield from self.take(*options))):
            self.position = start
        return option

    def span(self, characters: re.Pattern[str] = _SPACE) -> Reading[str]:
        """Passes and returns a run of characters of one class, by default white space."""
        start = self.position
        while True:
            run = characters.match(self.text, self.position)
            assert run
            self.position = run.end()
            if self.position < len(self.text) or self.ended:
                return self.text[start : self.position]
            yield

    def until(self, *markers: str, emit: Emit) -> Reading[str | None]:
        """Emits the text up to the first marker, and passes and returns that. None means that the text has ended.

        No marker may hold another, except at its end.
        """
        whole, unfinished, longest = _patterns(markers)
        while not (found := whole.search(self.text, self.position)):
            held = None if self.ended else unfinished.search(self.text, max(self.position, len(self.text) - longest))
            self._emit_to(held.start() if held else len(self.text), emit)
            if self.ended:
                return None
            yield
        self._emit_to(found.start(), emit)
        self.position = found.end()
        return found[0]

    def read_until(self, *markers: str) -> Reading[tuple[str, str | None]]:
        """The text up to the first marker, and the marker."""
        pieces: list[str] = []
        marker = yield from self.until(*markers, emit=pieces.append)
        return "".join(pieces), marker

    def _emit_to(self, end: int, emit: Emit) -> None:
        if end > self.position:
            emit(self.text[self.position : end])
            self.position = end


@functools.cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    """Patterns for any of the markers and for the start of one at the end of a text, and the longest one's length."""
    starts = [marker[:length] for marker in markers for length in range(1, len(marker))]
    whole, unfinished = ("|".join(map(re.escape, texts)) or "(?!)" for texts in (markers, starts))
    return re.compile(whole), re.compile(rf"(?:{unfinished})\Z"), max(map(len, markers), default=0)
