"""Log lines and progress bars, both on standard error."""

import logging
import sys
from typing import Any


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


def progress_bar(description: str, total: int, **options: Any) -> Any:
    from tqdm.auto import tqdm  # Warns on import in a notebook without widgets, so only when a bar is shown.

    redraws = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(desc=description, total=total, dynamic_ncols=True, mininterval=0.1 if redraws else 5, **options)
