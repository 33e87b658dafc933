"""Gemma 4: the image scaled, with its shape kept, to fill a budget of tokens. The audio tower is not loaded."""

import math
from dataclasses import dataclass

from meshserve.helpers import cdiv
from meshserve.model.checkpoints.folder import StoredConfig
from meshserve.model.vision.config import PatchTowerConfig, VisionConfig, nested_text_config, renamed
from meshserve.model.vision.tiling import WholeImage

_PREFIXES = {
    "model.": ["model.language_model."],
    "lm_head.": ["lm_head."],
    "vision.embedding_projection.": ["model.embed_vision.embedding_projection."],
    "vision.layers.": ["model.vision_tower.encoder.layers."],
    "vision.": ["model.vision_tower."],
}
_BUDGETS = 70, 140, 280, 560, 1120


@dataclass(frozen=True)
class Gemma4TowerConfig(PatchTowerConfig):
    """The sizes and options of Gemma 4's vision transformer."""

    kv_heads: int
    head_dim: int
    norm_eps: float
    # The rows and columns that have a learned embedding.
    max_side: int
    # Whether each linear layer clamps its inputs and outputs to stored bounds.
    clips: bool
    # Whether the pooled features are shifted and scaled by stored vectors.
    standardizes: bool


class WithinBudget(WholeImage):
    """Gemma 4's tiling."""

    marker = "<|image|>"
    end_of_turn = "<turn|>"

    def __init__(self, processor: StoredConfig, stored: StoredConfig, square: int) -> None:
        processor.require("max_soft_tokens", *_BUDGETS)
        settings = StoredConfig({"do_normalize": False} | processor)
        super().__init__(settings, stored.size("image_token_id", default=258880), square, ((0,), (1,)))
        self.delimiters = stored.size("boi_token_id", default=255999), stored.size("eoi_token_id", default=258882)
        self._budget = processor.size("max_soft_tokens", default=280)
        self.max_tiles = cdiv(self._budget, self.tile_features)

    def grid_for(self, width: int, height: int) -> tuple[int, int]:
        factor = math.sqrt(self._budget * self.square**2 / (width * height))
        rows, columns = (math.floor(factor * side / self.square) for side in (height, width))
        if rows and columns:
            return rows, columns
        along = min(max(width, height) // min(width, height), self._budget)
        return (along, 1) if rows else (1, along)


def read_config(stored: StoredConfig, processor: StoredConfig) -> VisionConfig:
    vision = stored.section("vision_config")
    merge = vision.size("pooling_kernel_size", default=3)
    patch_size = vision.size("patch_size", default=16)
    tiling = WithinBudget(processor, stored, merge * patch_size)
    tower = Gemma4TowerConfig(
        hidden_size=vision.size("hidden_size", default=768),
        mlp_size=vision.size("intermediate_size", default=3072),
        heads=vision.size("num_attention_heads", default=12),
        layers=vision.size("num_hidden_layers", default=16),
        patch_size=patch_size,
        activation=vision.get("hidden_activation", "gelu_pytorch_tanh"),
        rope_theta=float(vision.section("rope_parameters").get("rope_theta", 100)),
        tokens=tiling.tile_features * merge**2,
        kv_heads=vision.size("num_key_value_heads", default=12),
        head_dim=vision.size("head_dim", default=64),
        norm_eps=float(vision.get("rms_norm_eps", 1e-6)),
        max_side=vision.size("position_embedding_size", default=10240),
        clips=vision.get("use_clipped_linears", False),
        standardizes=vision.get("standardize", False),
    )
    return VisionConfig(
        tower,
        tiling,
        nested_text_config(stored, "gemma4_text"),
        lambda name: renamed(name, _PREFIXES),
        ignored_tensors=r"^model\.(audio_tower|embed_audio)\.",
        text_module="model.language_model",
        merge=merge,
    )
