"""Fetches a model's files from the Hugging Face hub into its cache."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import HFValidationError, RemoteEntryNotFoundError
from tqdm import tqdm

from meshserve.model.checkpoints.readers import Readers


@dataclass(frozen=True)
class HubModel:
    name: str
    download_dir: str | None

    def snapshot(self, revision: str | None, patterns: Sequence[str]) -> Path:
        """The revision's folder in the cache, with at least the matching files in it."""
        with self._explained():
            return Path(
                huggingface_hub.snapshot_download(
                    self.name, revision=revision, cache_dir=self.download_dir, allow_patterns=list(patterns)
                )
            )

    def fetch(self, snapshot: Path, names: Sequence[str], readers: Readers) -> None:
        """Skips the files that the hub does not have."""

        class Counter(tqdm):
            def __init__(self, **options: Any) -> None:
                super().__init__(total=options.get("total"), file=io.StringIO(), mininterval=1e9)

            def update(self, n: float | None = 1) -> None:
                readers.advance(int(n or 0))

        def download(file: Path, **options: Any) -> Any:
            with self._explained(), contextlib.suppress(RemoteEntryNotFoundError):
                # A snapshot is named after its commit, so a push in between cannot mix two revisions.
                name, commit = file.relative_to(snapshot).as_posix(), snapshot.name
                return huggingface_hub.hf_hub_download(
                    self.name, name, revision=commit, cache_dir=self.download_dir, **options
                )

        absent = [snapshot / name for name in names if not (snapshot / name).is_file()]
        found = readers.map(lambda file: download(file, dry_run=True), absent)
        if sizes := {file: info.file_size for file, info in zip(absent, found, strict=True) if info}:
            with readers.showing("Downloading weights", sum(sizes.values())):
                readers.map(lambda file: download(file, tqdm_class=Counter), sizes)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except HFValidationError:
            raise ValueError(f"{self.name} is not a folder, nor a valid name of a hub model") from None
        # The library passes on the errors of its HTTP client and of Xet, which share no base class.
        except Exception as error:
            cause = " ".join(str(error).split())
            raise ValueError(f"{self.name} is not a folder, and fetching it from the hub failed: {cause}") from None
