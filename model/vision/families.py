"""The vision families, by the `model_type` of config.json."""

from meshserve.model.checkpoints.folder import ModelFolder
from meshserve.model.vision import gemma3, gemma4, idefics3, llava, llava_next, phi3_vision, qwen_vl
from meshserve.model.vision.config import VisionConfig

VISION_FAMILIES = {
    "gemma3": gemma3,
    "gemma4": gemma4,
    "idefics3": idefics3,
    "llava": llava,
    "llava_next": llava_next,
    "phi3_v": phi3_vision,
    "smolvlm": idefics3,
    **dict.fromkeys(("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), qwen_vl),
}


def read_vision_config(folder: ModelFolder) -> VisionConfig | None:
    """Reads a vision-language model's config. Returns None for any other model."""
    if not (family := VISION_FAMILIES.get(str(folder.config.get("model_type")))):
        return None
    with folder.config_error_context():
        return family.read_config(folder.config, folder.processor_config)
