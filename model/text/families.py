"""The text families, by the `model_type` of config.json."""

from collections.abc import Callable
from dataclasses import dataclass

from meshserve.model.checkpoints.folder import StoredConfig
from meshserve.model.layers.config import DecoderConfig
from meshserve.model.text import (
    bert,
    deepseek_v3,
    gemma2,
    gemma3,
    gemma4,
    glm4_moe,
    gpt_oss,
    kimi_k25,
    llama,
    mistral,
    mixtral,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen_vl,
)
from meshserve.model.text.decoder import Decoder
from meshserve.model.text.encoder import Encoder


@dataclass(frozen=True)
class Family:
    """How to read one kind of model's config, name its tensors and declare it."""

    read_config: Callable[[StoredConfig], DecoderConfig]
    # From a weight's path in the model to its name in a checkpoint of the text model.
    stored_name: Callable[[str], str] = llama.stored_name
    # Takes `Decoder`'s arguments.
    build: Callable[..., Decoder] = Decoder
    # Matches what its checkpoints hold as a matter of course, and the model does not read.
    ignored_tensors: str | None = None
    # The names that a pooling model's checkpoint may have for a tensor. One that is saved with no head has no prefix.
    spellings: Callable[[str], list[str]] = lambda name: list(dict.fromkeys((name, name.removeprefix("model."))))


TEXT_FAMILIES = {
    "llama": Family(llama.read_config),
    "bert": Family(bert.read_config, bert.stored_name, Encoder, bert.IGNORED_TENSORS, bert.spellings),
    "deepseek_v3": Family(deepseek_v3.read_config),
    "gemma2": Family(gemma2.read_config, gemma2.stored_name),
    "gemma3_text": Family(gemma3.read_config, gemma2.stored_name),
    "gemma4_text": Family(gemma4.read_config, gemma4.stored_name, gemma4.Gemma4, gemma4.IGNORED_TENSORS),
    "glm4_moe": Family(glm4_moe.read_config),
    "gpt_oss": Family(gpt_oss.read_config, gpt_oss.stored_name),
    "kimi_k2": Family(deepseek_v3.read_config),
    "kimi_k25": Family(kimi_k25.read_config, kimi_k25.stored_name, ignored_tensors=kimi_k25.IGNORED_TENSORS),
    "mistral": Family(mistral.read_config),
    "mixtral": Family(mixtral.read_config, mixtral.stored_name),
    "phi3": Family(phi3.read_config),
    "qwen2": Family(qwen2.read_config),
    "qwen2_5_vl_text": Family(qwen_vl.read_qwen2_5_config),
    "qwen3": Family(qwen3.read_config),
    "qwen3_5_moe_text": Family(qwen3_5.read_moe_config, qwen3_5.stored_name, ignored_tensors=qwen3_5.IGNORED_TENSORS),
    "qwen3_5_text": Family(qwen3_5.read_config, ignored_tensors=qwen3_5.IGNORED_TENSORS),
    "qwen3_moe": Family(qwen3_moe.read_config),
    "qwen3_vl_moe_text": Family(qwen_vl.read_qwen3_moe_config),
    "qwen3_vl_text": Family(qwen_vl.read_qwen3_config),
    "xlm-roberta": Family(bert.read_roberta_config, bert.stored_name, Encoder, bert.IGNORED_TENSORS, bert.spellings),
}
