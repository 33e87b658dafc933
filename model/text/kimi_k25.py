"""Kimi-K2.5 and later, for text: Kimi-K2, nested beside an image encoder that is not loaded."""

from meshserve.model.checkpoints.folder import StoredConfig
from meshserve.model.layers.config import DecoderConfig
from meshserve.model.text import deepseek_v3, llama

IGNORED_TENSORS = r"^(vision_tower|mm_projector)\."


def read_config(stored: StoredConfig) -> DecoderConfig:
    text = stored.section("text_config")
    text.require("model_type", "kimi_k2", "deepseek_v3")
    return deepseek_v3.read_config(text)


def stored_name(name: str) -> str:
    return f"language_model.{llama.stored_name(name)}"
