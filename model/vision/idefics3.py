"""Idefics3, SmolVLM and SmolVLM2: the image stretched over a grid of named tiles, and then an overview."""

from dataclasses import replace

import numpy as np
from PIL import Image

from meshserve.helpers import cdiv
from meshserve.model.checkpoints.folder import StoredConfig
from meshserve.model.vision.config import TowerConfig, VisionConfig, nested_text_config, renamed
from meshserve.model.vision.tiling import STANDARD_MEAN_STD, TiledImage, Tiling

_PREFIXES = {
    "model.": ["model.text_model."],
    "lm_head.": ["lm_head."],
    "vision.tower.": ["model.vision_model."],
    "vision.projector.": ["model.connector.modality_projection.proj."],
}
_BORDER = "<fake_token_around_image>"


class NamedTiles(Tiling):
    """Idefics3's tiling: a grid of tiles, each after a token that names its row and column, then an overview."""

    def __init__(self, processor: StoredConfig, token_id: int, size: int, side: int) -> None:
        super().__init__(
            StoredConfig({"resample": Image.Resampling.LANCZOS} | processor), token_id, size, side, STANDARD_MEAN_STD
        )
        if (asked := processor.section("max_image_size").size("longest_edge", default=size)) != size:
            raise ValueError(f"the processor cuts tiles of {asked} pixels, but the vision tower takes {size}")
        self._longest_edge = min(processor.section("size").size("longest_edge", default=4 * size), 4096)
        self._splits = processor.get("do_image_splitting", True)
        self.max_tiles = 1 + self._tiles_across(self._longest_edge) ** 2 if self._splits else 1

    def cut(self, image: Image.Image) -> TiledImage:
        shorter = self._shorter_side(image, self._longest_edge)
        image = self._resized(image, self._longest_edge, max(shorter + shorter % 2, 1))
        tiles = []
        text = ""
        run = self.marker * self.tile_features
        if self._splits and self._longest_edge > self.size:
            longer = self._tiles_across(self._longest_edge) * self.size
            image = self._resized(image, longer, self._tiles_across(self._shorter_side(image, longer)) * self.size)
            tiles = self._squares(image)
            columns = range(1, 1 + image.width // self.size)
            for row in range(1, 1 + image.height // self.size):
                text += "".join(f"{_BORDER}<row_{row}_col_{column}>{run}" for column in columns) + "\n"
            text += "\n"
        tiles.append(np.asarray(image.resize((self.size, self.size), self.resample)))
        features = np.arange(len(tiles) * self.tile_features)
        return TiledImage(tiles, features, f"{text}{_BORDER}<global-img>{run}{_BORDER}")

    def _tiles_across(self, pixels: int) -> int:
        return max(cdiv(pixels, self.size), 1)

    def _resized(self, image: Image.Image, longer: int, shorter: int) -> Image.Image:
        return image.resize((longer, shorter) if image.width >= image.height else (shorter, longer), self.resample)

    @staticmethod
    def _shorter_side(image: Image.Image, longer: int) -> int:
        aspect = image.width / image.height
        return int(longer / aspect if aspect >= 1 else longer * aspect)


def read_config(stored: StoredConfig, processor: StoredConfig) -> VisionConfig:
    tower = TowerConfig.read(StoredConfig(stored.section("vision_config") | {"model_type": "idefics3_vision"}))
    merge = stored.size("scale_factor", default=2)
    return VisionConfig(
        replace(tower, final_norm=True),
        NamedTiles(processor, stored.size("image_token_id", default=128257), tower.image_size, tower.side // merge),
        StoredConfig(nested_text_config(stored) | {"tie_word_embeddings": stored.get("tie_word_embeddings", False)}),
        lambda name: renamed(name, _PREFIXES),
        ignored_tensors=r"\.position_ids$",
        text_module="model.text_model",
        merge=merge,
        projector_activation=None,
        projector_bias=False,
    )
