"""Log lines and progress bars, both on standard error."""

import contextlib
import io
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from tqdm import tqdm

from meshserve.serving.util import checks

LOG_LEVELS = "DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"
_LEVEL_VARIABLE = "MESHSERVE_LOG_LEVEL"
_SECONDS_A_LINE = 5
# A transfer gets a warning if it is slower than this, and has more than that long to go.
SLOW_BYTES_PER_SECOND = 200e6
_LONG_WAIT_SECONDS = 30


def show_logs() -> None:
    """Prints meshserve's log, unless the application has set logging up itself."""
    logger = logging.getLogger("meshserve")
    if logger.hasHandlers() or os.environ.get("VLLM_CONFIGURE_LOGGING") == "0":
        return
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s meshserve: %(message)s", "%H:%M:%S"))
    logger.addHandler(handler)
    logger.propagate = False
    if logger.level == logging.NOTSET:
        names = logging.getLevelNamesMapping()
        given = (os.environ.get(variable, "").upper() for variable in (_LEVEL_VARIABLE, "VLLM_LOGGING_LEVEL"))
        logger.setLevel(next((names[name] for name in given if name in names), logging.INFO))


def set_log_level(level: str) -> None:
    """For this process, and for those that it starts."""
    checks.one_of("log_level", level := str(level).upper(), LOG_LEVELS)
    os.environ[_LEVEL_VARIABLE] = level
    logging.getLogger("meshserve").setLevel(level)


class _LoggedBar(tqdm):
    """A progress bar for a log: a line every few seconds while the work lasts, and one that sums it up."""

    total: float

    def __init__(self, **options: Any) -> None:
        self._count_shown = options.get("initial", 0)
        self._seconds_at_change = 0.0
        # The delay holds back the first drawing, which would have nothing to tell.
        super().__init__(file=io.StringIO(), mininterval=_SECONDS_A_LINE, delay=_SECONDS_A_LINE, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        # tqdm also draws as it closes.
        if self.disable or self.n >= self.total:
            return
        seconds = self.format_dict["elapsed"]
        so_far = f"{self.n / self.total:.0%}, {self._number(self.n)} of {self._amount(self.total)}"
        if self.n == self._count_shown:
            self._print(f"{so_far}, no progress for {_duration(seconds - self._seconds_at_change)}")
            return
        self._count_shown = self.n
        self._seconds_at_change = seconds
        left = seconds * (self.total - self.n) / (self.n - self.initial)
        self._print(f"{so_far}{self._rate(seconds)}, {_duration(left)} left")

    def close(self) -> None:
        if not self.disable and self.initial < self.n >= self.total:
            seconds = self.format_dict["elapsed"]
            # A bar that leaves no trace on a terminal is worth a line only if it was a wait.
            if self.leave or seconds >= _SECONDS_A_LINE:
                self._print(f"{self._amount(self.n - self.initial)} in {_duration(seconds)}{self._rate(seconds)}")
        super().close()

    def _number(self, count: float) -> str:
        return self.format_sizeof(count) if self.unit_scale and count else f"{count:,}"

    def _amount(self, count: float) -> str:
        return self._number(count) + (self.unit if self.unit_scale else f" {self.unit}{'s' * (count != 1)}")

    def _rate(self, seconds: float) -> str:
        return f", {self._amount((self.n - self.initial) / seconds)}/s" if self.unit_scale and seconds else ""

    def _print(self, text: str) -> None:
        print(f"{self.desc}: {text}" + (f", {self.postfix}" if self.postfix else ""), file=sys.stderr, flush=True)


def progress_bar(description: str, total: int, **options: Any) -> Any:
    """Returns a tqdm bar: a drawn one on a terminal or in a notebook, and otherwise one that prints log lines."""
    if sys.stderr.isatty() or "ipykernel" in sys.modules:
        from tqdm import auto  # Warns on import in a notebook without widgets, so only when a bar is shown.

        return auto.tqdm(desc=description, total=total, dynamic_ncols=True, **options)
    return _LoggedBar(desc=description, total=total, **options)


@contextlib.contextmanager
def transfer_meter(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Shows bytes, their rate and the time left, and warns once of slow storage."""
    started = time.monotonic()
    warned = False

    def show(done: int) -> None:
        nonlocal warned
        bar.update(min(done, total) - bar.n)
        elapsed = time.monotonic() - started
        if not warned and done and elapsed > _SECONDS_A_LINE:
            rate = done / elapsed
            left = elapsed * (total - done) / done
            if warned := rate < SLOW_BYTES_PER_SECOND and left > _LONG_WAIT_SECONDS:
                logging.getLogger(__name__).warning(
                    "%s is slow: at %.3g MB/s, the remaining %s will take about %s. "
                    "If the files are on network storage, a copy on a local disk will load faster.",
                    description, rate / 1e6, bar.format_sizeof(total - done, "B"), _duration(left),
                )  # fmt: skip

    # The whole transfer's rate, and a redraw even when nothing has arrived.
    with progress_bar(description, total, unit="B", unit_scale=True, smoothing=0, miniters=0) as bar:
        yield show


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.2f} s" if seconds < 1 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
