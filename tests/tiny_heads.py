"""Tiny random models with speculation heads, in the published layouts. Needs neither JAX nor torch."""

import json
import re
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.tiny_models import CONFIGS, FAMILIES, VOCAB_SIZE, WINDOW, random_tensors, write_model
from tests.tiny_recent import RECENT_FAMILIES, random_tensor, recent_tensors, write_recent_model

DRAFT_TOKENS = 3
# With only these in its vocabulary and in the output, even a random head's drafts are often accepted.
FEW_TOKENS = list(range(68, 74))
FORCED_TOKENS = np.random.RandomState(0).choice(FEW_TOKENS, 24).tolist()
# Deep enough to be run in segments, and its first group of layers slides.
EAGLE_TARGET = FAMILIES["qwen2"] | {"num_hidden_layers": 8, "sliding_window": WINDOW}
EAGLE_TARGET["layer_types"] = ["sliding_attention", "full_attention"] * 4
_LAYER = CONFIGS["llama3"] | {"num_hidden_layers": 1, "tie_word_embeddings": False, "vocab_size": VOCAB_SIZE}
EAGLE_HEADS = {
    "eagle3": _LAYER | {"hidden_size": 48, "num_attention_heads": 6, "draft_vocab_size": 123},
    # As speculators saves one, with every option, and wider than its model.
    "eagle3_speculators": {
        "speculators_model_type": "eagle3",
        "transformer_layer_config": _LAYER,
        "draft_vocab_size": len(FEW_TOKENS),
        "target_hidden_size": 48,
        "eagle_aux_hidden_state_layer_ids": [1, 7],
        **dict.fromkeys(("norm_before_fc", "fc_norm", "norm_output"), True),
    },
}
# By family, the layer that the head's is like, and the names of the head's layer, projection and three norms.
_DEEPSEEK = ["model.layers.2" + name for name in ("", ".eh_proj", ".enorm", ".hnorm", ".shared_head.norm")]
_QWEN = ["mtp." + name for name in ("layers.0", "fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")]
MTP_HEADS = {"deepseek_v3": (1, _DEEPSEEK), "glm4_moe": (1, _DEEPSEEK), "qwen3_5_moe": (2, _QWEN)}


def write_model_with_head(name, folder):
    """Returns the model's folder, and its `speculative_config`."""
    folder = Path(folder)
    config = {"num_speculative_tokens": DRAFT_TOKENS, "backoff": False}
    if name in MTP_HEADS:
        write_recent_model(name, folder)
        stored = json.loads(json.dumps(RECENT_FAMILIES[name]))
        stored.get("text_config", stored)["mtp_num_hidden_layers" if "qwen" in name else "num_nextn_predict_layers"] = 1
        _write(folder, stored, recent_tensors(name) | mtp_tensors(name))
        return folder, config | {"method": "mtp"}
    _write(write_model("qwen2", folder), EAGLE_TARGET, random_tensors(EAGLE_TARGET))
    _write(folder / "head", EAGLE_HEADS[name], eagle_tensors(name))
    return folder, config | {"method": "eagle3", "model": str(folder / "head")}


def mtp_tensors(name):
    number, (layer, projection, *norms) = MTP_HEADS[name]
    found = ((re.fullmatch(rf"model.*\.layers\.{number}(\..*)", key), x) for key, x in recent_tensors(name).items())
    shapes = {layer + match[1]: x.shape for match, x in found if match}
    shapes |= {f"{projection}.weight": (48, 96)} | {f"{norm}.weight": (48,) for norm in norms}
    return _random(shapes)


def eagle_tensors(name):
    config = EAGLE_HEADS[name]
    is_speculators = "transformer_layer_config" in config
    layer = "layers.0" if is_speculators else "midlayer"
    plain = random_tensors(config.get("transformer_layer_config", config))
    shapes = {key.replace("model.layers.0", layer): x.shape for key, x in plain.items() if ".layers." in key}
    shapes |= {key: (shape[0], 2 * shape[1]) for key, shape in shapes.items() if re.search("[qkv]_proj", key)}
    (hidden,) = shapes[f"{layer}.hidden_norm.weight"] = shapes["norm.weight"] = plain["model.norm.weight"].shape
    shapes["fc.weight"] = hidden, 48 * (2 if is_speculators else 3)
    shapes["lm_head.weight"] = config["draft_vocab_size"], hidden
    if is_speculators:
        shapes |= {"embed_tokens.weight": (VOCAB_SIZE, hidden), "input_norm.weight": (96,)}
        shapes |= {f"fc_norm.{number}.weight": (48,) for number in range(2)}
    ids = np.array(FEW_TOKENS) if is_speculators else np.sort(np.random.RandomState(0).permutation(VOCAB_SIZE)[:123])
    return _random(shapes) | {"d2t": ids - np.arange(len(ids)), "t2d": np.isin(np.arange(VOCAB_SIZE), ids)}


def _random(shapes):
    rng = np.random.RandomState(2)
    return {name: random_tensor(rng, name, shape) for name, shape in shapes.items()}


def _write(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
