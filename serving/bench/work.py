"""The least work that a load needs, to set beside what the hardware can do."""

from typing import NamedTuple

from meshserve.model.text.decoder import DecoderConfig


class Load(NamedTuple):
    num_prompts: int
    input_len: int
    output_len: int


class Work(NamedTuple):
    bytes_read: int
    operations: int


def least_work(config: DecoderConfig, itemsize: int, load: Load, steps: int, fp8_weights: int = 0) -> Work:
    """Each step reads the weights once and each decode its context once. Padding and activations do not count."""
    layers = len(config.score_rules)
    attention_width = 2 * (config.heads + config.kv_heads) * config.head_dim
    body = layers * config.hidden_size * (attention_width + 3 * config.mlp_size)
    head = config.vocab_size * config.hidden_size

    # The last output token is never fed back.
    fed = load.input_len + load.output_len - 1
    keys_seen, keys_seen_in_decode = sum(range(fed + 1)), sum(range(load.input_len + 1, fed + 1))
    cache_read = load.num_prompts * keys_seen_in_decode * layers * 2 * config.kv_heads * config.head_dim
    products = fed * body + load.output_len * head + keys_seen * layers * 2 * config.heads * config.head_dim
    weights_read = (body + head - fp8_weights) * itemsize + fp8_weights
    return Work(steps * weights_read + cache_read * itemsize, 2 * load.num_prompts * products)
