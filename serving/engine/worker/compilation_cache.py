"""JAX's persistent compilation cache: where it is, its size limit, and the removal of entries that are cut short."""

import contextlib
import logging
import os
import time
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from meshserve.serving.config import environment

logger = logging.getLogger(__name__)

_JAX_DEFAULT_SECONDS = 1.0
_SIZE_VARIABLE = "MESHSERVE_COMPILATION_CACHE_MB"
_DEFAULT_MEGABYTES = 10_000
# Its time is that of the last check, so that each entry is read once.
_CHECKED = "meshserve-checked"
# A newer entry may be one that another process is still writing.
_WRITING_SECONDS = 2


def configure() -> None:
    """Turns the cache on, unless the user has, and tidies it."""
    if jax.config.jax_compilation_cache_dir is None:
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(caches / "meshserve" / "xla"))
        # JAX decides at its first compile whether there is a cache.
        compilation_cache.reset_cache()
    if jax.config.jax_persistent_cache_min_compile_time_secs == _JAX_DEFAULT_SECONDS:
        # Most of the programs are small, and together they would be most of a warm start.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    limit = (environment.limit(_SIZE_VARIABLE) or _DEFAULT_MEGABYTES) * 10**6
    # The folder may be missing, read-only, or a bucket's URL.
    with contextlib.suppress(OSError):
        tidy(Path(jax.config.jax_compilation_cache_dir), limit)


def tidy(folder: Path, limit: int) -> None:
    """Removes the entries that were cut short, as by a full disk, and then the least recently used over `limit` bytes.

    JAX never overwrites an entry. Its own size limit takes a lock and lists the folder for every program.
    """
    started = time.time()
    marker = folder / _CHECKED
    checked = marker.stat().st_mtime if marker.exists() else 0
    entries = {}
    for file in folder.glob("*-cache"):
        # Another process may be tidying too.
        with contextlib.suppress(FileNotFoundError):
            stat = file.stat()
            is_unchecked = checked <= stat.st_mtime < started - _WRITING_SECONDS
            if not stat.st_size or (is_unchecked and not _is_whole(file)):
                logger.warning("Removing %s, which was not written whole. Is its disk full?", file)
                file.unlink()
            else:
                entries[file] = stat
    excess = sum(stat.st_size for stat in entries.values()) - limit
    for file in sorted(entries, key=lambda file: max(entries[file].st_atime, entries[file].st_mtime)):
        if excess <= 0:
            break
        excess -= entries[file].st_size
        file.unlink(missing_ok=True)
    marker.touch()
    os.utime(marker, (started, started - _WRITING_SECONDS))


def _is_whole(file: Path) -> bool:
    # Imported here, so that a JAX release that moves it cannot stop a start with nothing to check.
    from jax._src.compilation_cache import decompress_executable

    compressed = file.read_bytes()
    try:
        decompress_executable(compressed)
    except Exception:  # Which kind depends on the compressor that JAX has found.
        return False
    return True
