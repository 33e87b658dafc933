"""Gemma 3: the image squeezed into one tile, whose tokens all see each other."""

import math
from dataclasses import replace

import numpy as np
from PIL import Image

from meshserve.model.checkpoints.folder import StoredConfig
from meshserve.model.vision.config import TowerConfig, VisionConfig, nested_text_config, renamed
from meshserve.model.vision.tiling import STANDARD_MEAN_STD, TiledImage, Tiling

# The hub's names come first, and then those that some versions of transformers save.
_PREFIXES = {
    "model.": ["language_model.model.", "model.language_model."],
    "lm_head.": ["language_model.lm_head.", "lm_head."],
    "vision.tower.": [f"{outer}vision_tower.{inner}" for outer in ("", "model.") for inner in ("vision_model.", "")],
    "vision.": ["multi_modal_projector.", "model.multi_modal_projector."],
}


class Squeezed(Tiling):
    """Gemma 3's tiling. Its marker stays in the prompt, as the token that opens the image."""

    marker = "<start_of_image>"
    end_of_turn = "<end_of_turn>"
    spacing = "\n\n"
    delimiters: tuple[int, int]

    def __init__(self, processor: StoredConfig, stored: StoredConfig, size: int, side: int) -> None:
        processor.require("do_pan_and_scan", False)
        settings = StoredConfig({"resample": Image.Resampling.BILINEAR} | processor)
        super().__init__(settings, stored.size("image_token_index", default=262144), size, side, STANDARD_MEAN_STD)
        self.delimiters = stored.size("boi_token_index", default=255999), stored.size("eoi_token_index", default=256000)

    @property
    def marker_id(self) -> int:
        return self.delimiters[0]

    def cut(self, image: Image.Image) -> TiledImage:
        tile = np.asarray(image.resize((self.size, self.size), self.resample))
        return TiledImage([tile], np.arange(self.tile_features))


def read_config(stored: StoredConfig, processor: StoredConfig) -> VisionConfig:
    tower = TowerConfig.read(stored.section("vision_config", model_type="siglip_vision_model"))
    side = math.isqrt(stored.size("mm_tokens_per_image", default=256))
    if tower.side % side:
        raise ValueError(f"{tower.side} patches on a side cannot be pooled into {side} tokens")
    text = nested_text_config(stored, "gemma3_text")
    text["use_bidirectional_attention"] = text.get("use_bidirectional_attention") or "vision"
    return VisionConfig(
        replace(tower, final_norm=True),
        Squeezed(processor, stored, tower.image_size, side),
        text,
        lambda name: renamed(name, _PREFIXES),
        ignored_tensors=r"\bvision_tower\.",
        text_module="model.language_model",
        merge=tower.side // side,
        pools=True,
    )
