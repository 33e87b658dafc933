"""The text families, by the `model_type` of config.json. Each has a `read_config` and a `stored_name`."""

from meshserve.model.text import gemma2, llama, mistral, mixtral, phi3, qwen2, qwen3, qwen3_moe

TEXT_FAMILIES = {
    "llama": llama,
    "gemma2": gemma2,
    "mistral": mistral,
    "mixtral": mixtral,
    "phi3": phi3,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_moe": qwen3_moe,
}
