"""An EAGLE-3 head in torch, made of transformers' Llama blocks, with the tensor names of the published ones.

`train_eagle3.py` trains it, and the tests' stored drafts come from it. It shares no code with the engine.
"""

from typing import Any

import torch
from torch import nn
from transformers import LlamaConfig
from transformers.models.llama import modeling_llama as llama


class Eagle3(nn.Module):
    """The head, for a config in either of the published forms."""

    def __init__(self, stored: dict[str, Any]) -> None:
        super().__init__()
        self.stored = stored
        config = LlamaConfig(**stored.get("transformer_layer_config", stored))
        config._attn_implementation = "sdpa"
        hidden = config.hidden_size
        features = [stored.get("target_hidden_size", hidden)] * len(
            stored.get("eagle_aux_hidden_state_layer_ids", range(3))
        )

        def norm(size: int) -> nn.Module:
            return llama.LlamaRMSNorm(size, config.rms_norm_eps)

        self.input_norm = norm(sum(features)) if stored.get("norm_before_fc") else nn.Identity()
        self.fc_norm = nn.ModuleList(norm(size) if stored.get("fc_norm") else nn.Identity() for size in features)
        self.fc = nn.Linear(sum(features), hidden, bias=False)
        self.midlayer = llama.LlamaDecoderLayer(config, 0)
        self.midlayer.hidden_norm = norm(hidden)
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(self.midlayer.self_attn, name).out_features
            setattr(self.midlayer.self_attn, name, nn.Linear(2 * hidden, outputs, bias=False))
        self.norm = norm(hidden)
        self.lm_head = nn.Linear(hidden, stored["draft_vocab_size"], bias=False)
        self.rope = llama.LlamaRotaryEmbedding(config)
        self.register_buffer("d2t", torch.zeros(stored["draft_vocab_size"], dtype=torch.int64))

    def merge(self, hidden_states: list[torch.Tensor]) -> torch.Tensor:
        """Takes the model's `hidden_states`: each layer's input, and then its last state."""
        depth = len(hidden_states) - 1
        layers = self.stored.get("eagle_aux_hidden_state_layer_ids", [2, depth // 2, depth - 3])
        parts = [norm(hidden_states[layer]) for norm, layer in zip(self.fc_norm, layers, strict=True)]
        return self.fc(self.input_norm(torch.cat(parts, -1)))

    def forward(self, embedded: torch.Tensor, states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the next states and the logits, for whole sequences."""
        layer = self.midlayer
        normed = layer.hidden_norm(states)
        rotation = self.rope(states, torch.arange(states.shape[1])[None])
        x = layer.self_attn(torch.cat([layer.input_layernorm(embedded), normed], -1), rotation, None)[0]
        x = x + (
            normed if self.stored.get("norm_before_residual", "transformer_layer_config" in self.stored) else states
        )
        x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.norm(x) if self.stored.get("norm_output") else x, self.lm_head(self.norm(x))
