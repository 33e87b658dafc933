"""Qwen2.5-VL, Qwen3-VL and Qwen3.5: the image at about its own size, with a token for each square of it."""

import math
from dataclasses import dataclass

from meshserve.helpers import cdiv
from meshserve.model.checkpoints.folder import StoredConfig
from meshserve.model.vision.config import PatchTowerConfig, VisionConfig, renamed
from meshserve.model.vision.tiling import CLIP_MEAN_STD, WholeImage

_PREFIXES = {
    "model.": ["model.language_model.", "model."],
    "lm_head.": ["lm_head."],
    "vision.": ["model.visual.", "visual."],
}
_QWEN2_5_PARTS = {"merger.norm.": "merger.ln_q.", ".projector.fc1.": ".mlp.0.", ".projector.fc2.": ".mlp.2."}
_QWEN3_PARTS = {".projector.fc": ".linear_fc", ".mlp.fc": ".mlp.linear_fc"}
_QWEN2_5_TOWER = {"depth": 32, "hidden_size": 3584, "intermediate_size": 3420, "patch_size": 14, "hidden_act": "silu"}
_QWEN3_TOWER = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "patch_size": 16,
    "hidden_act": "gelu_pytorch_tanh",
}
_LARGEST_ASPECT_RATIO = 200


@dataclass(frozen=True)
class QwenTowerConfig(PatchTowerConfig):
    """The sizes and options of Qwen's vision transformers."""

    # An image stands for this many equal frames of a video.
    frames: int
    # Qwen2.5's blocks have RMS norms and gated MLPs, and most attend within windows of this many patches on a side.
    window: int | None
    full_attention_blocks: tuple[int, ...]
    # Qwen3's have a square table of positions, with this many on a side, that is stretched over the image.
    table_side: int | None
    # The blocks whose outputs are also added to the first text layers' (DeepStack).
    deepstack_blocks: tuple[int, ...]


class NativeResolution(WholeImage):
    """Qwen's tiling: the sides are rounded to whole squares, and scaled if the area is out of bounds."""

    marker = "<|image_pad|>"
    end_of_turn = "<|im_end|>"

    def __init__(self, processor: StoredConfig, token_id: int, square: int) -> None:
        super().__init__(processor, token_id, square, CLIP_MEAN_STD)
        size = processor.section("size")
        self._least_pixels = processor.size("min_pixels", default=size.get("shortest_edge", 56 * 56))
        self._most_pixels = processor.size("max_pixels", default=size.get("longest_edge", 1280 * 28 * 28))
        # Scaling up rounds both sides up, and a thin image keeps one row whatever its area.
        least, most = (cdiv(pixels, square**2) for pixels in (self._least_pixels, self._most_pixels))
        rounded = least + 2 * math.isqrt(_LARGEST_ASPECT_RATIO * least) + 2
        self.max_tiles = cdiv(max(most, rounded, math.isqrt(_LARGEST_ASPECT_RATIO * most)), self.tile_features)

    def grid_for(self, width: int, height: int) -> tuple[int, int]:
        if max(width, height) > _LARGEST_ASPECT_RATIO * min(width, height):
            raise ValueError(
                f"it is {width} x {height}, and one side may be at most {_LARGEST_ASPECT_RATIO} times the other"
            )
        rows, columns = (round(side / self.square) for side in (height, width))
        if rows * columns * self.square**2 > self._most_pixels:
            shrink = math.sqrt(height * width / self._most_pixels)
            rows, columns = (max(math.floor(side / shrink / self.square), 1) for side in (height, width))
        elif rows * columns * self.square**2 < self._least_pixels:
            grow = math.sqrt(self._least_pixels / (height * width))
            rows, columns = (math.ceil(side * grow / self.square) for side in (height, width))
        return rows, columns


def read_config(stored: StoredConfig, processor: StoredConfig) -> VisionConfig:
    kind = stored["model_type"]
    is_qwen2_5 = kind == "qwen2_5_vl"
    is_qwen3_5 = kind.startswith("qwen3_5")
    vision = stored.section("vision_config", **(_QWEN2_5_TOWER if is_qwen2_5 else _QWEN3_TOWER))
    vision.require("in_channels", 3)
    merge = vision.size("spatial_merge_size", default=2)
    patch_size = vision.size("patch_size")
    token_id = stored.size("image_token_id", default=248056 if is_qwen3_5 else 151655)
    tiling = NativeResolution(processor, token_id, merge * patch_size)
    tower = QwenTowerConfig(
        hidden_size=vision.size("hidden_size"),
        mlp_size=vision.size("intermediate_size"),
        heads=vision.size("num_heads", default=16),
        layers=vision.size("depth"),
        patch_size=patch_size,
        activation=vision["hidden_act"],
        rope_theta=float(vision.section("rope_parameters").get("rope_theta", 1e4)),
        tokens=tiling.tile_features * merge**2,
        frames=vision.size("temporal_patch_size", default=2),
        window=vision.size("window_size", default=112) // tiling.square * merge if is_qwen2_5 else None,
        full_attention_blocks=tuple(vision.get("fullatt_block_indexes", (7, 15, 23, 31))),
        table_side=None if is_qwen2_5 else math.isqrt(vision.size("num_position_embeddings", default=2304)),
        deepstack_blocks=() if is_qwen2_5 or is_qwen3_5 else tuple(vision.get("deepstack_visual_indexes", (8, 16, 24))),
    )
    # Qwen2.5-VL's published configs have the text model's settings at the top.
    text = StoredConfig((stored.section("text_config") or stored) | {"model_type": f"{kind}_text"})
    text["tie_word_embeddings"] = stored.get("tie_word_embeddings") or text.get("tie_word_embeddings", False)

    def stored_names(name: str) -> list[str]:
        if name.startswith("vision."):
            for ours, theirs in (_QWEN2_5_PARTS if is_qwen2_5 else _QWEN3_PARTS).items():
                name = name.replace(ours, theirs)
        return renamed(name, _PREFIXES)

    return VisionConfig(
        tower, tiling, text, stored_names, ignored_tensors=None, text_module="model.language_model", merge=merge
    )
