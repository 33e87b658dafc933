"""The summary of an engine that a notebook shows for an `LLM`."""

from meshserve.serving.config.engine import EngineConfig
from meshserve.serving.protocol.engine_messages import EngineInfo, EngineLoad

_GIB = 1 << 30


def engine_summary(config: EngineConfig, info: EngineInfo, load: EngineLoad) -> dict[str, str]:
    layout = config.layout
    rows = {
        "Model": f"{config.model}, in {info.dtype}, with a context of {info.max_model_len:,} tokens",
        "Mesh": f"{layout.devices} x {info.device_kind} on {layout.hosts} host(s): "
        f"tensor {layout.tensor}, pipeline {layout.stages}, data {layout.replicas}",
        "Memory": f"{info.weight_bytes / _GIB:.2f} GiB of weights and {info.cache_bytes / _GIB:.2f} GiB of KV cache "
        "on each device",
        "KV cache": f"{info.num_pages:,} pages of {info.page_size} tokens, {load.pages_in_use:,} in use",
        "Attention": info.attention,
    }
    if config.enable_lora:
        rows["Adapters"] = f"{config.max_loras} in a step, of rank up to {config.max_lora_rank}"
    return rows
