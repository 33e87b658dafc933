"""Puts images into a prompt: each placeholder becomes as many tokens as its image has features."""

import hashlib
import re
from typing import Any

import numpy as np

from meshserve.model.vision.tiling import TiledImage, Tiling
from meshserve.serving.config.engine import EngineConfig
from meshserve.serving.frontend.inputs.conversation import ImageUrl
from meshserve.serving.frontend.inputs.image_urls import ImageFetcher
from meshserve.serving.frontend.inputs.images import decoded
from meshserve.serving.frontend.inputs.tokenizer import Tokenizer
from meshserve.serving.protocol.engine_messages import EngineInfo, PromptImage
from meshserve.serving.protocol.errors import CONTEXT_LENGTH_EXCEEDED, RequestError


class ImagePrompts:
    """A vision model's image processor: it reads and tiles a prompt's images, and expands their placeholders."""

    def __init__(self, tiling: Tiling, tokenizer: Tokenizer | None, config: EngineConfig, info: EngineInfo) -> None:
        self.tiling = tiling
        self._tokenizer = tokenizer
        self._config = config
        self._longest = info.max_model_len
        self.numbered = "{}" in tiling.marker
        self._marker_pattern = re.compile(re.escape(tiling.marker).replace(r"\{\}", r"(\d{1,9})"))
        # The tokenizer's id comes first: llava-v1.6-34b's config names another.
        known = tokenizer.backend.token_to_id(tiling.marker) if tokenizer else None
        self._marker_id = tiling.marker_id if known is None else known
        own_id = self._marker_id if tiling.marker_id == tiling.token_id else tiling.token_id
        # Features replace its embedding, so any id in the vocabulary would do.
        self._image_token_id = min(own_id, info.vocab_size - 1)

    def require_no_marker(self, text: str) -> None:
        self._require_counts(len(self._marker_pattern.findall(text)), 0)

    def spaced(self, text: str) -> str:
        """The text with what the family puts around each placeholder, which may join the tokens beside it."""
        marker = self.tiling.marker
        return text.replace(marker, self.tiling.spacing + marker + self.tiling.spacing)

    def encode_numbered(
        self, text: str, sources: list[Any], *, add_special_tokens: bool
    ) -> tuple[list[int], list[Any]]:
        """Tokenizes a text with numbered placeholders, one token for each, and puts the images in their order."""
        assert self._tokenizer
        first, *rest = self._marker_pattern.split(text)
        numbers = [int(number) for number in rest[::2]]
        self._require_counts(len(set(numbers)), len(sources))
        if max(numbers) != len(sources) or min(numbers) != 1:
            raise RequestError(
                f"the prompt's images must be numbered from {self.tiling.marker.format(1)}, without gaps", "prompt"
            )
        token_ids = self._tokenizer.encode(first, self._longest, add_special_tokens=add_special_tokens)
        # As the model was trained: a BOS follows each image.
        for piece in rest[1::2]:
            token_ids += [self._marker_id, *self._tokenizer.encode(piece, self._longest, add_special_tokens=True)]
        return token_ids, [sources[number - 1] for number in numbers]

    def expand(self, token_ids: list[int], sources: list[Any]) -> tuple[list[int], tuple[PromptImage, ...]]:
        """Reads the images, and replaces each one's placeholder token with its own tokens."""
        if len(sources) > (most := self._config.max_images):
            raise RequestError(
                f"the prompt has {len(sources):,} images, but limit_mm_per_prompt allows {most:,}", "prompt"
            )
        markers = [position for position, token_id in enumerate(token_ids) if token_id == self._marker_id]
        self._require_counts(len(markers), len(sources))
        fetcher = ImageFetcher(self._config.allowed_media_domains)
        images = []
        expanded = token_ids[: markers[0]]
        for number, (source, marker, end) in enumerate(zip(sources, markers, [*markers[1:], None], strict=True)):
            if len(expanded) > self._longest:
                raise RequestError(
                    f"the prompt passes max_model_len of {self._longest:,} tokens before image {number + 1}",
                    "prompt",
                    CONTEXT_LENGTH_EXCEEDED,
                )
            try:
                tiled = self._tiled(fetcher.fetch(source.url) if isinstance(source, ImageUrl) else source)
            except ValueError as error:
                raise RequestError(f"image {number + 1}: {error}") from None
            own_ids = self._token_ids(tiled)
            positions = np.flatnonzero(own_ids == self._marker_id)
            own_ids[positions] = self._image_token_id
            delimiters = self.tiling.delimiters or ()
            expanded += delimiters[:1]
            positions += len(expanded)
            images.append(PromptImage(_digest(tiled), tiled.tiles, positions, tiled.features, tiled.grid))
            expanded += [*own_ids.tolist(), *delimiters[1:], *token_ids[marker + 1 : end]]
        return expanded, tuple(images)

    def _tiled(self, source: Any) -> TiledImage:
        with decoded(source) as image:
            return self.tiling.cut(image)

    def _token_ids(self, tiled: TiledImage) -> np.ndarray:
        if tiled.text is None:
            return np.full(len(tiled.features), self._marker_id)
        if self._tokenizer is None:
            raise RequestError("this model's images need a tokenizer, and none is loaded")
        token_ids = np.array(self._tokenizer.encode(tiled.text, None, add_special_tokens=False))
        if np.count_nonzero(token_ids == self._marker_id) != len(tiled.features):
            raise RequestError(f"the tokenizer has no token for {self.tiling.marker}; use the model's own")
        return token_ids

    def _require_counts(self, markers: int, images: int) -> None:
        if markers != images:
            marker = self.tiling.marker.format("N")
            remedy = (
                f"mark each image's place with {marker}" if markers < images else f"every {marker} in the text is one"
            )
            raise RequestError(f"the prompt has {markers:,} placeholder(s) for {images:,} image(s); {remedy}", "prompt")


def _digest(tiled: TiledImage) -> bytes:
    digest = hashlib.sha256(len(tiled.tiles).to_bytes(4) + tiled.features.tobytes() + bytes(np.array(tiled.grid or ())))
    for tile in tiled.tiles:
        digest.update(tile.data)
    return digest.digest()
