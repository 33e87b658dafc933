"""Fetches a model's files from the Hugging Face hub into its cache."""

import contextlib
import io
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import HFValidationError, OfflineModeIsEnabled
from tqdm import tqdm

from meshserve.model.checkpoints.readers import Readers

logger = logging.getLogger(__name__)


class HubModel:
    """Where the hub cannot be reached, it has only what is in the cache."""

    def __init__(self, name: str, revision: str | None, download_dir: str | None) -> None:
        self._name, self._download_dir = name, download_dir
        with self._explained():
            options: dict[str, Any] = {"revision": revision, "cache_dir": download_dir, "tqdm_class": _Silent}
            self.snapshot = Path(huggingface_hub.snapshot_download(name, allow_patterns="config.json", **options))
        # Of the files on the hub.
        self.sizes: dict[str, int] = {}
        try:
            # A snapshot is named after its commit, so a push from here on cannot mix two revisions.
            tree = huggingface_hub.list_repo_tree(name, revision=self.snapshot.name, recursive=True)
            self.sizes = {entry.path: entry.size for entry in tree if isinstance(entry, huggingface_hub.RepoFile)}
        except OfflineModeIsEnabled:
            pass
        except Exception as error:
            logger.warning("Using the cached files of %s, as the hub cannot be asked: %s", name, _one_line(error))

    def fetch(self, names: Iterable[str], readers: Readers) -> None:
        """Skips the files that the hub does not have."""

        class Counted(_Silent):
            def update(self, n: float | None = 1) -> None:
                readers.advance(int(n or 0))

        def download(file: Path) -> None:
            with self._explained():
                options: dict[str, Any] = {"revision": self.snapshot.name, "cache_dir": self._download_dir}
                huggingface_hub.hf_hub_download(self._name, absent[file], tqdm_class=Counted, **options)

        absent = {self.snapshot / n: n for n in names if n in self.sizes and not (self.snapshot / n).is_file()}
        if absent:
            with readers.showing("Downloading weights", sum(self.sizes[name] for name in absent.values())):
                readers.map(download, absent)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except HFValidationError:
            raise ValueError(f"{self._name} is not a folder, nor a valid name of a hub model") from None
        # The library passes on the errors of its HTTP client and of Xet, which share no base class.
        except Exception as error:
            cause = _one_line(error)
            raise ValueError(f"{self._name} is not a folder, and fetching it from the hub failed: {cause}") from None


class _Silent(tqdm):
    def __init__(self, iterable: Any = None, **options: Any) -> None:
        super().__init__(iterable, total=options.get("total"), file=io.StringIO(), mininterval=1e9)


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())
