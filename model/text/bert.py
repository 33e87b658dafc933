"""BERT, and XLM-RoBERTa, which differs only in how it numbers positions."""

import re

from meshserve.kernels_pallas.attention.interface import AttentionParams
from meshserve.model.checkpoints.folder import StoredConfig
from meshserve.model.layers.attention import AttentionConfig
from meshserve.model.layers.config import LayerConfig
from meshserve.model.layers.rope import Rope
from meshserve.model.text.encoder import EncoderConfig

# The heads that an embedder leaves out, and the buffers that older releases of transformers saved.
IGNORED_TENSORS = r"^(cls|lm_head)\.|\bpooler\.|\.(position|token_type)_ids$"
_RENAMED = {
    "embed_tokens": "embeddings.word_embeddings",
    "embeddings.positions": "embeddings.position_embeddings.weight",
    "embeddings.token_types": "embeddings.token_type_embeddings.weight",
    "embeddings.norm": "embeddings.LayerNorm",
    "layers": "encoder.layer",
    "self_attn.q_proj": "attention.self.query",
    "self_attn.k_proj": "attention.self.key",
    "self_attn.v_proj": "attention.self.value",
    "self_attn.o_proj": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "feed_forward.fc1": "intermediate.dense",
    "feed_forward.fc2": "output.dense",
    "output_norm": "output.LayerNorm",
}


def read_config(stored: StoredConfig, padding_id: int | None = None) -> EncoderConfig:
    stored.require("position_embedding_type", "absolute")
    stored.require("is_decoder", False)
    stored.require("add_cross_attention", False)
    if stored.get("pruned_heads"):
        raise ValueError("pruned_heads is not supported")
    hidden = stored.size("hidden_size")
    heads = stored.size("num_attention_heads")
    if hidden % heads:
        raise ValueError(f"hidden_size of {hidden} cannot be shared among {heads} attention heads")
    head_dim = hidden // heads
    rows = stored.size("max_position_embeddings", default=512)
    # It turns nothing, and lets the kernels that fuse rope with the cache's writes serve here too.
    rope = Rope((0.0,) * (head_dim // 2), max_positions=rows if padding_id is None else rows - padding_id - 1)
    params = AttentionParams(scale=head_dim**-0.5, bidirectional_images=True)
    attention = AttentionConfig(heads, heads, head_dim, params, rope, qkv_bias=True, output_bias=True)
    return EncoderConfig(
        vocab_size=stored.size("vocab_size"),
        hidden_size=hidden,
        layers=(LayerConfig(attention, stored.size("intermediate_size")),) * stored.size("num_hidden_layers"),
        norm_eps=float(stored.get("layer_norm_eps", 1e-12)),
        tied_head=False,
        activation=stored.get("hidden_act", "gelu"),
        position_rows=rows,
        token_types=stored.size("type_vocab_size", default=2),
        padding_id=padding_id,
    )


def read_roberta_config(stored: StoredConfig) -> EncoderConfig:
    return read_config(stored, padding_id=int(stored.get("pad_token_id", 1)))


def stored_name(name: str) -> str:
    return re.sub("|".join(map(re.escape, _RENAMED)), lambda part: _RENAMED[part[0]], name)


def spellings(name: str) -> list[str]:
    """A tensor's name in a bare model and under a head, also with TensorFlow's words for a norm's parts."""
    old = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
    return [prefix + each for each in dict.fromkeys((name, old)) for prefix in ("", "bert.", "roberta.")]
