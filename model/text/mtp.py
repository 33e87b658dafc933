"""The multi-token prediction (MTP) head that Qwen3.5, DeepSeek-V3 and GLM-4.5 ship in their own checkpoints."""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp

from meshserve.model.layers.batch import Batch
from meshserve.model.layers.cache_spec import LayerCache
from meshserve.model.layers.config import DecoderConfig
from meshserve.model.layers.linear import Linear
from meshserve.model.layers.rope import Rotation
from meshserve.model.layers.weight import Placement
from meshserve.model.text.decoder import DecoderLayer, Hidden, hidden_norm
from meshserve.model.text.draft_head import DraftHead
from meshserve.sharding.dims import unsplit

_AFTER_LAST_LAYER = {"embedding_norm": "enorm", "hidden_norm": "hnorm", "fc": "eh_proj", "norm": "shared_head.norm"}
_UNDER_MTP = {"embedding_norm": "pre_fc_norm_embedding", "hidden_norm": "pre_fc_norm_hidden", "layer": "layers.0"}


@dataclass(frozen=True)
class MtpConfig:
    """A `DraftHeadConfig` for an MTP head. Of several, the first drafts every token."""

    # The family's own.
    stored_name: Callable[[str], str]
    # DeepSeek's and GLM's is stored as the layer with this number. None for Qwen's.
    layer_number: int | None
    tapped_layers: tuple[int, ...] = ()

    def build(self, decoder: DecoderConfig, placement: Placement) -> "MtpHead":
        return MtpHead(decoder, placement)

    def stored_names(self, name: str) -> list[str]:
        module, _, rest = name.partition(".")
        if self.layer_number is None:
            return [self.stored_name(f"{_UNDER_MTP.get(module, module)}.{rest}").replace("model.", "mtp.", 1)]
        own = rest if module == "layer" else f"{_AFTER_LAST_LAYER[module]}.{rest}"
        return [self.stored_name(f"layers.{self.layer_number}.{own}")]


class MtpHead(DraftHead):
    """A projection of the token's embedding and the state, and then a layer like the model's last that attends."""

    def __init__(self, decoder: DecoderConfig, placement: Placement) -> None:
        layer = next(layer for layer in reversed(decoder.layers) if layer.mixer.rope)
        super().__init__(layer, decoder.hidden_size, placement)
        self.embedding_norm = hidden_norm(decoder, placement)
        self.hidden_norm = hidden_norm(decoder, placement)
        self.fc = Linear(unsplit(2 * decoder.hidden_size), unsplit(decoder.hidden_size), placement)
        self.layer = DecoderLayer(layer, decoder, placement)
        self.norm = hidden_norm(decoder, placement)
        self.embed_tokens = None
        self.lm_head = None
        self.d2t = None

    def advance(
        self, embedded: Hidden, state: Hidden, rotation: Rotation, cache: LayerCache, batch: Batch
    ) -> tuple[Hidden, LayerCache]:
        x = self.fc(jnp.hstack([self.embedding_norm(embedded), self.hidden_norm(state)]))
        x, cache = self.layer(x, rotation, cache, batch)
        return self.norm(x), cache
