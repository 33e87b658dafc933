"""Declares the image encoder that a config calls for. The families' own files import no JAX, and so cannot."""

from meshserve.model.layers.weight import Placement
from meshserve.model.vision.config import VisionConfig
from meshserve.model.vision.encoder import ImageEncoder, PoolingTileEncoder, TileEncoder
from meshserve.model.vision.gemma4 import Gemma4TowerConfig
from meshserve.model.vision.gemma4_encoder import Gemma4Encoder
from meshserve.model.vision.qwen_encoder import QwenEncoder
from meshserve.model.vision.qwen_vl import QwenTowerConfig


def declare_encoder(config: VisionConfig, hidden_size: int, placement: Placement) -> ImageEncoder:
    by_tower = {Gemma4TowerConfig: Gemma4Encoder, QwenTowerConfig: QwenEncoder}
    for tower, encoder in by_tower.items():
        if isinstance(config.tower, tower):
            return encoder(config, hidden_size, placement)
    return (PoolingTileEncoder if config.pools else TileEncoder)(config, hidden_size, placement)
