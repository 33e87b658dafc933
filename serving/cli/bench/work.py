"""The least work that a load needs, to set beside what the hardware can do."""

from typing import NamedTuple

from flax import nnx

from meshserve.model.layers.delta_net import GatedDeltaNet
from meshserve.model.layers.experts import Experts
from meshserve.model.layers.linear import Linear
from meshserve.model.text.decoder import Decoder, DecoderLayer
from meshserve.serving.engine.memory.needs import weights_read


class Load(NamedTuple):
    """A batch of prompts of one length, all submitted at once."""

    num_prompts: int
    input_len: int
    output_len: int


class Work(NamedTuple):
    """Bytes read from device memory, and floating-point operations."""

    bytes_read: int
    operations: int


def least_work(model: Decoder, load: Load, steps: int) -> Work:
    """Counts the work that no engine could avoid in running `load` in `steps` steps.

    Each step reads the weights that it uses once, and each decode reads the KV cache that it attends to.
    Padding and activations do not count.
    """
    # The last output token is never fed back.
    fed = load.input_len + load.output_len - 1
    multiply_adds = load.output_len * model.config.vocab_size * model.config.hidden_size
    cache_read = 0
    for layer in model.own_layers:
        multiply_adds += fed * _parameters_used(layer)
        mixer = layer.mixer
        if isinstance(mixer, GatedDeltaNet):
            state = mixer.heads.stored_size * mixer.config.key_dim * mixer.config.value_dim
            multiply_adds += 3 * fed * state
            cache_read += 4 * (load.output_len - 1) * state
            continue
        seen = [min(length, mixer.params.window or length) for length in range(fed + 1)]
        multiply_adds += (
            sum(seen) * mixer.heads.stored_size * (mixer.head_dim + (mixer.params.latent_size or mixer.head_dim))
        )
        token_size = mixer.kv_heads.stored_size * mixer.head_dim * (1 if mixer.params.latent_size else 2)
        cache_read += sum(seen[load.input_len + 1 :]) * token_size * model.placement.cache_dtype.itemsize
    bytes_read = steps * weights_read(model, load.num_prompts) + load.num_prompts * cache_read
    return Work(round(bytes_read), 2 * load.num_prompts * multiply_adds)


def _parameters_used(layer: DecoderLayer) -> int:
    """Those of the linear layers that one token is multiplied by."""
    modules = [module for _, module in nnx.iter_modules(layer)]
    total = sum(module.weight.size for module in modules if isinstance(module, Linear))
    for mixture in (module for module in modules if isinstance(module, Experts)):
        stored = sum(projection.weight.size for projection in mixture.projections)
        total -= stored - stored // mixture.config.count * mixture.config.per_token
    return total
