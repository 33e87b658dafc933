"""New weights for a model that is serving. All is checked and read before the first old weight is given up."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from meshserve.model.checkpoints.checkpoint import Checkpoint
from meshserve.model.checkpoints.readers import Readers
from meshserve.model.layers.rope import Rope
from meshserve.model.loader.architecture import Architecture, read_architecture
from meshserve.model.loader.loading import read_weights
from meshserve.model.loader.sources import Source, find_sources, untie_if_different, unused_tensors
from meshserve.model.text.decoder import Decoder
from meshserve.serving.config.engine import EngineConfig
from meshserve.serving.protocol.engine_messages import NewWeights
from meshserve.serving.util.progress import Progress

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class WeightUpdates:
    """Checks a new checkpoint against the model that is serving, and reads it."""

    config: EngineConfig
    architecture: Architecture
    # The stages that are on this process's devices.
    declared: list[Decoder]

    def read(self, new: NewWeights, progress: Progress) -> list[Iterator[dict[str, jax.Array]]]:
        """Reads the weights into host memory. Each stage's, by path, reach the devices as they are iterated."""
        with Readers(self.config.load_timeout, progress.meter) as readers:
            source = new.source
            checkpoint = (
                self._open(source, readers)
                if isinstance(source, str)
                else self.architecture.unpack(Checkpoint.of_arrays(source))
            )
            declared = list(map(_without_draft_head, self.declared))
            sources = [find_sources(model, self.architecture, checkpoint, warn=False) for model in declared]
            if untie_if_different(self.architecture, checkpoint, readers, warn=False) is not self.architecture:
                raise ValueError("the new lm_head differs from the embedding, and the model that is serving ties them")
            for name in unused_tensors(self.declared[0], sources[0], self.architecture, checkpoint):
                raise ValueError(f"the model that is serving has no place for {name!r}")
            sources = [list(map(self._widened, own)) for own in sources]
            if any(map(self._would_be_rounded, sources[0])):
                logger.warning(
                    "The new weights are rounded to bfloat16, as the old were stored. dtype=float32 keeps them."
                )
            return [read_weights(own, readers) for own in sources]

    def _would_be_rounded(self, source: Source) -> bool:
        """Whether a weight that a CPU keeps in its stored 16 bits now comes in another type."""
        narrow = self.declared[0].placement.narrow_dtype
        is_narrow = narrow is not None and source.declared.dtype == narrow
        return is_narrow and any(stored.tensor.dtype != narrow for stored in source.slices)

    def _widened(self, source: Source) -> Source:
        """Declares a weight as float32 rather than round it. Dense bfloat16 weights keep their type and speed."""
        is_dense_bfloat16 = source.declared.dtype == jnp.bfloat16 and ".experts." not in source.slices[0].name
        if is_dense_bfloat16 or not self._would_be_rounded(source):
            return source
        return replace(source, declared=source.declared.update(dtype=jnp.float32))

    def _open(self, model: str, readers: Readers) -> Checkpoint:
        folder = replace(self.config, model=model, revision=None).open_folder()
        theirs = read_architecture(folder, self.config.quantization)
        ours = self.architecture
        differing = [name for name in _differences(theirs.config, ours.config) if name != "tied_head"]
        differing += ["quantization"] * (theirs.quantization != ours.quantization)
        if differing:
            raise ValueError(
                f"{folder.path / 'config.json'} describes another model, with other {', '.join(differing)}"
            )
        return ours.with_draft_head(None).open_checkpoint(folder, "auto", readers)


def _without_draft_head(model: Decoder) -> Decoder:
    """A speculation head keeps its weights. At worst, fewer of its drafts are then accepted."""
    copy = jax.tree.map(lambda leaf: leaf, model)
    copy.draft_head = None
    return copy


def _differences(theirs: Any, ours: Any, name: str = "architecture") -> dict[str, None]:
    """The names of the innermost settings in which two configs differ, each once."""
    if theirs == ours:
        return {}
    if isinstance(ours, Rope) or type(theirs) is not type(ours):
        return {name: None}
    if is_dataclass(ours):
        parts = [
            (getattr(theirs, each.name), getattr(ours, each.name), each.name) for each in fields(ours) if each.compare
        ]
    elif name == "layers" and len(theirs) == len(ours):
        parts = [(*pair, name) for pair in zip(theirs, ours, strict=True)]
    else:
        return {name: None}
    return {inner: None for part in parts for inner in _differences(*part)}
