"""Adds to a checkpoint the pooler's tensors that its own files lack. A converted checkpoint has them already."""

import functools
from dataclasses import replace

import numpy as np
import tokenizers

from meshserve.helpers import one_line
from meshserve.model.checkpoints.checkpoint import Checkpoint, list_tensors
from meshserve.model.checkpoints.derived import DerivedTensor, view
from meshserve.model.checkpoints.folder import ModelFolder
from meshserve.model.checkpoints.readers import Readers
from meshserve.model.checkpoints.tensors import StoredTensor
from meshserve.model.checkpoints.text_files import read_text
from meshserve.model.pooling.config import PoolerConfig


def with_dense_modules(
    checkpoint: Checkpoint, pooler: PoolerConfig, folder: ModelFolder, readers: Readers
) -> Checkpoint:
    """Adds the weights of sentence-transformers' Dense modules, each of which has a file of its own."""
    tensors = dict(checkpoint.tensors)
    for dense in pooler.dense:
        if dense.folder and f"{dense.name}.weight" not in tensors:
            tensors |= _module_tensors(dense.folder, folder, readers)
    return replace(checkpoint, tensors=tensors)


def with_classifier_from_head(
    checkpoint: Checkpoint, pooler: PoolerConfig, head_names: list[str], token_ids: list[int]
) -> Checkpoint:
    """Adds a classifier that is made of these tokens' rows of the language model's head, if there are any."""
    if not token_ids or (name := f"{pooler.dense[0].name}.weight") in checkpoint.tensors:
        return checkpoint

    def row(token_id: int, weight: np.ndarray) -> np.ndarray:
        return weight[token_id : token_id + 1]

    def combine(*rows: np.ndarray) -> np.ndarray:
        weight = np.concatenate(rows).astype(np.float32)
        return np.diff(weight, axis=0) if pooler.subtracts_labels else weight

    head = checkpoint.tensors[checkpoint.find(*head_names)]
    rows = tuple(view(head, functools.partial(row, token_id)) for token_id in token_ids)
    weight = DerivedTensor(rows, combine, (pooler.dense[0].outputs, *head.shape[1:]), np.dtype(np.float32))
    return replace(checkpoint, tensors={**checkpoint.tensors, name: weight})


def label_token_ids(pooler: PoolerConfig, folder: ModelFolder) -> list[int]:
    """The ids of the classifier's tokens. Raises ValueError for one that the model lacks."""
    file = folder.path / "tokenizer.json"
    vocabulary: dict[str, int] = {}
    if any(isinstance(token, str) for token in pooler.label_tokens):
        try:
            vocabulary = tokenizers.Tokenizer.from_str(read_text(file)).get_vocab()
        except Exception as error:
            raise ValueError(f"classifier_from_token needs {file}, which cannot be read: {one_line(error)}") from None
    ids = [token if isinstance(token, int) else vocabulary.get(token, -1) for token in pooler.label_tokens]
    for token, token_id in zip(pooler.label_tokens, ids, strict=True):
        if not 0 <= token_id < folder.config["vocab_size"]:
            raise ValueError(f"the classifier's token {token!r} is not in the model's vocabulary")
    return ids


def _module_tensors(module: str, folder: ModelFolder, readers: Readers) -> dict[str, StoredTensor]:
    for name in (f"{module}/model.safetensors", f"{module}/pytorch_model.bin"):
        if not folder.missing_files([name], readers):
            folder.fetch([name], readers)
            (listed,) = readers.map(list_tensors, [folder.path / name])
            return {f"{module}.{own}": tensor for own, tensor in listed.items()}
    raise ValueError(f"{folder.path / module} has no model.safetensors or pytorch_model.bin; fetch it again")
