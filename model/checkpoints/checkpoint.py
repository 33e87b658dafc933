"""Finds a model's tensors in whichever format its folder holds, reading only indexes and headers."""

import struct
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from meshserve.model.checkpoints.folder import ModelFolder
from meshserve.model.checkpoints.manifest import MANIFEST
from meshserve.model.checkpoints.orbax_files import ChunkedTensor
from meshserve.model.checkpoints.readers import Readers
from meshserve.model.checkpoints.safetensors_files import list_safetensors
from meshserve.model.checkpoints.tensors import RawTensor, StoredTensor, whole
from meshserve.model.checkpoints.torch_files import list_torch_tensors
from meshserve.model.checkpoints.torch_pickle import ForbiddenPickle


@dataclass(frozen=True)
class _Format:
    single: str
    list_tensors: Callable[[Path], dict[str, RawTensor]]

    @property
    def index(self) -> str:
        return f"{self.single}.index.json"


# By `load_format`, in order of preference.
_FORMATS = {
    "safetensors": _Format("model.safetensors", list_safetensors),
    "pt": _Format("pytorch_model.bin", list_torch_tensors),
}
# What parsing bytes that are not what they claim to be can raise.
_MALFORMED = (
    *(ValueError, TypeError, LookupError, AttributeError, OverflowError, RuntimeError, EOFError),
    *(struct.error, zipfile.BadZipFile),
)


@dataclass(frozen=True)
class Checkpoint:
    # The file that says which tensors there are.
    listing: Path
    tensors: Mapping[str, StoredTensor]
    # Where an index says that each tensor is.
    indexed_files: Mapping[str, Path] = field(default_factory=dict)

    def find(self, *names: str) -> str:
        """The first of these names that is stored."""
        if found := next((name for name in names if name in self.tensors), None):
            return found
        raise ValueError(
            f"{self.indexed_files.get(names[0], self.listing)} has no tensor {names[0]}, which config.json calls for; "
            "fetch the config and the weights from the same release"
        )


def open_checkpoint(folder: ModelFolder, load_format: str, readers: Readers) -> Checkpoint:
    if folder.manifest and load_format in ("auto", "orbax"):
        return _open_converted(folder, readers)
    formats = [format for name, format in _FORMATS.items() if load_format in ("auto", name)]
    # What is here comes first, so that a model in the hub's cache loads offline.
    present = [format for format in formats if all(map(folder.has, _file_names(folder, format)))]
    for format in present or formats:
        folder.fetch(_file_names(folder, format), readers)
        if folder.has(format.index) or folder.has(format.single):
            return _open_files(folder, format, readers)
    wanted = " or ".join(format.single for format in formats) or MANIFEST
    raise ValueError(
        f"{folder.path} has no weights: there is no {wanted}; fetch the model in Hugging Face's layout, "
        "or set load_format to dummy"
    )


def _file_names(folder: ModelFolder, format: _Format) -> list[str]:
    return sorted(set(_read_index(folder, format.index).values())) if folder.has(format.index) else [format.single]


def _open_files(folder: ModelFolder, format: _Format, readers: Readers) -> Checkpoint:
    names = _file_names(folder, format)
    listed = readers.map(lambda file: _list(format, file), [folder.path / name for name in names])
    if not folder.has(format.index):
        return Checkpoint(folder.path / format.single, listed[0])
    by_file, index = dict(zip(names, listed, strict=True)), _read_index(folder, format.index)
    tensors = {name: by_file[file][name] for name, file in index.items() if name in by_file[file]}
    return Checkpoint(folder.path / format.index, tensors, {name: folder.path / file for name, file in index.items()})


def _read_index(folder: ModelFolder, name: str) -> dict[str, str]:
    index = folder.read_json(name).get("weight_map")
    if not isinstance(index, dict) or not all(isinstance(file, str) for file in index.values()):
        raise ValueError(f"{folder.path / name} has no weight_map from tensors to files; fetch it again")
    for file in set(index.values()):
        _require_inside(folder.path / name, file)
    return index


def _require_inside(listing: Path, name: str) -> None:
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise ValueError(f"{listing} names {name!r}, which is outside its folder; fetch it again")


def _list(format: _Format, file: Path) -> dict[str, RawTensor]:
    if not file.is_file():
        raise ValueError(f"{file} is missing, though the index names it; fetch it")
    with open(file, "rb") as opened:
        if opened.read(23) == b"version https://git-lfs":
            raise ValueError(f"{file} is a Git LFS pointer, not the weights; run `git lfs pull`")
    try:
        return format.list_tensors(file)
    except ForbiddenPickle as error:
        raise ValueError(
            f"{file} asks for {error}, and only tensors are read from a pickle; use the model's safetensors release"
        ) from None
    except _MALFORMED as error:
        cause = " ".join(str(error).split())[:200]
        raise ValueError(f"{file} is damaged or cut short ({cause}); fetch it again") from None


def _open_converted(folder: ModelFolder, readers: Readers) -> Checkpoint:
    assert folder.manifest
    tensors = {name: ChunkedTensor(folder.path, name, entry) for name, entry in folder.manifest.tensors.items()}
    for name in tensors:
        _require_inside(folder.path / MANIFEST, name)
    files = [piece.file for tensor in tensors.values() for piece in tensor.pieces(whole(tensor.shape))]
    folder.fetch([file.relative_to(folder.path).as_posix() for file in files], readers)
    readers.map(lambda file: tensors[file.name].check_chunks(readers), [tensor.file for tensor in tensors.values()])
    return Checkpoint(folder.path / MANIFEST, tensors)
