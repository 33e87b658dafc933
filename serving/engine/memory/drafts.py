"""Finds the draft model or speculation head that `speculative_config` asks for, and checks that it suits the model."""

from dataclasses import replace

from meshserve.model.checkpoints.folder import ModelFolder
from meshserve.model.loader.architecture import Architecture, read_architecture
from meshserve.model.text import eagle3
from meshserve.model.text.decoder import Decoder
from meshserve.serving.config.engine import EngineConfig
from meshserve.serving.engine.scheduler.capacity import Capacity
from meshserve.serving.util import checks

# Models of one family pad the same tokenizer's vocabulary differently.
_VOCABULARY_PADDING = 512


def read_drafter(
    config: EngineConfig, folder: ModelFolder | None, served: Architecture
) -> tuple[Architecture, Architecture | None]:
    """Returns the served architecture with its speculation head, if it is to have one, and any draft model's."""
    speculation = config.speculation
    if speculation and speculation.method == "mtp":
        if not served.mtp:
            raise ValueError("the method in speculative_config is mtp, but the model's config.json names no MTP head")
        return served.with_draft_head(served.mtp), None
    if not (folder and speculation):
        return served, None
    if speculation.method == "eagle3" or eagle3.is_eagle3(folder.config):
        with checks.error_context("the EAGLE-3 head"), folder.config_error_context():
            return served.with_draft_head(eagle3.read_config(folder.config, served.config)), None
    with checks.error_context("the draft model"):
        draft = read_architecture(folder, speculation.quantization)
    if draft.vision:
        raise ValueError("the draft model in speculative_config must be a text model")
    if draft.config.pooler:
        raise ValueError("the draft model in speculative_config must be one that generates")
    if abs(draft.config.vocab_size - served.config.vocab_size) > _VOCABULARY_PADDING:
        raise ValueError(
            f"the draft model has {draft.config.vocab_size:,} tokens and the served one {served.config.vocab_size:,}; "
            "use a draft model with the same tokenizer"
        )
    return served, draft


def drafting_capacity(draft: Decoder, served: Capacity) -> Capacity:
    if not draft.cache_layout.can_roll_back:
        raise ValueError("a draft model must take back rejected tokens, which one with recurrent layers cannot")
    capacity = served.for_drafting(len(draft.cache_layout.windows), draft.config.max_positions)
    return replace(capacity, has_experts=draft.config.has_experts)
