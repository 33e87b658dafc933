"""Sets an EAGLE-3 head's tensors beside its model's, so that the two load as one."""

from dataclasses import replace

import numpy as np

from meshserve.model.checkpoints.checkpoint import Checkpoint
from meshserve.model.checkpoints.derived import DerivedTensor
from meshserve.model.checkpoints.readers import Readers
from meshserve.model.layers.weight import WeightSlice
from meshserve.model.loader.architecture import Architecture
from meshserve.model.loader.sources import look_alike
from meshserve.model.text.eagle3 import PREFIX, Eagle3Config

_LAYER_MODULES = (
    *("hidden_norm", "input_layernorm", "post_attention_layernorm", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"),
    *(f"self_attn.{letter}_proj" for letter in "qkvo"),
)


def with_eagle3_tensors(
    architecture: Architecture, checkpoint: Checkpoint, head: Checkpoint, readers: Readers
) -> tuple[Architecture, Checkpoint]:
    """Returns both with the head in them. It borrows the model's tables where it has none, or only a copy."""
    config = architecture.config.draft_head
    assert isinstance(config, Eagle3Config)
    tensors = {name.removeprefix("model."): tensor for name, tensor in head.tensors.items()}
    layer = "layers.0" if "layers.0.hidden_norm.weight" in tensors else "midlayer"
    for module in ("fc", "norm", *(f"{layer}.{module}" for module in _LAYER_MODULES)):
        # Checked here, so that the error names the head's file and not the model's.
        head.find(f"{module}.weight", f"model.{module}.weight")
    # It says the same as d2t, the other way round.
    tensors.pop("t2d", None)
    offsets = tensors.pop("d2t", None)
    has_whole_vocabulary = config.own.vocab_size == architecture.config.vocab_size
    if offsets and not has_whole_vocabulary:
        tensors["d2t"] = DerivedTensor((offsets,), np.asarray, offsets.shape, np.dtype(np.float32))

    borrowed = checkpoint.tensors[checkpoint.find(*architecture.stored_names("embed_tokens.weight", WeightSlice(())))]
    own = tensors.get("embed_tokens.weight")
    if own and own.shape == borrowed.shape and look_alike(own, borrowed, readers=readers):
        del tensors["embed_tokens.weight"]
    # A head's model_type is often just that of the model that it drafts for.
    has_bias, has_norm = (f"{layer}.self_attn.{name}" in tensors for name in ("q_proj.bias", "q_norm.weight"))
    config = replace(
        config,
        own=config.own.with_mixers(qkv_bias=has_bias, qk_norm=has_norm),
        has_embedding=config.has_embedding or "embed_tokens.weight" in tensors,
        has_lm_head=config.has_embedding or "lm_head.weight" in tensors or not has_whole_vocabulary,
    )
    joined = {**checkpoint.tensors, **{PREFIX + name: tensor for name, tensor in tensors.items()}}
    return architecture.with_draft_head(config), replace(checkpoint, tensors=joined)
