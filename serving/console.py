"""Log lines and progress bars, both on standard error."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

_SECONDS_A_LINE = 5
# Slower than this, with a wait still ahead that is worth acting on.
SLOW_BYTES_PER_SECOND, _LONG_WAIT_SECONDS = 200e6, 30


def show_logs() -> None:
    """Prints meshserve's log, unless the application has set logging up itself."""
    logger = logging.getLogger("meshserve")
    if logger.hasHandlers():
        return
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s meshserve: %(message)s", "%H:%M:%S"))
    logger.addHandler(handler)
    logger.propagate = False
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)


class _Lines:
    """Turns each redraw of a bar into a line, for a log."""

    def write(self, text: str) -> None:
        if line := text.replace("\x1b[A", "").strip():
            print(line, file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass


def progress_bar(description: str, total: int, **options: Any) -> Any:
    from tqdm.auto import tqdm  # Warns on import in a notebook without widgets, so only when a bar is shown.

    if sys.stderr.isatty() or "ipykernel" in sys.modules:
        return tqdm(desc=description, total=total, dynamic_ncols=True, **options)
    line = "{desc}: {percentage:.0f}%, {n_fmt} of {total_fmt}, {rate_fmt}, {remaining} left{postfix}"
    return tqdm(desc=description, total=total, file=_Lines(), bar_format=line, mininterval=_SECONDS_A_LINE, **options)


@contextlib.contextmanager
def transfer_meter(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Shows bytes, their rate and the time left, and warns once of slow storage."""
    started, warned = time.monotonic(), False

    def show(done: int) -> None:
        nonlocal warned
        bar.update(min(done, total) - bar.n)
        elapsed = time.monotonic() - started
        if not warned and done and elapsed > _SECONDS_A_LINE:
            rate, left = done / elapsed, elapsed * (total - done) / done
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
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
