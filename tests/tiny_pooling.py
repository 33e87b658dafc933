"""Tiny random embedders, rerankers and classifiers, with sentence-transformers' files. Needs neither JAX nor torch."""

import json
import string
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import processors

from tests.tiny_models import BOS, EOS, FAMILIES, byte_level_tokenizer, random_tensors

# The fourth is longer than any of these models takes.
TEXTS = ["a", "The cat sat on the mat.", "Où est la gare, s'il vous plaît? <unk> Twice.", "so it goes on " * 30, "x y"]
QUERY = "Where is the cat?"
MAX_LENGTH = 90
_PIECES = string.ascii_lowercase + string.digits + string.punctuation
_WORDPIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_PIECES, *(f"##{piece}" for piece in _PIECES), "the"]
_ENCODER = {"hidden_size": 60, "num_attention_heads": 5, "intermediate_size": 77, "num_hidden_layers": 2}
_BERT = _ENCODER | {"model_type": "bert", "vocab_size": len(_WORDPIECES), "max_position_embeddings": MAX_LENGTH}
_QWEN3 = FAMILIES["qwen3"] | {"architectures": ["Qwen3ForCausalLM"], "torch_dtype": "float32"}
_PROMPTS = {"prompts": {"query": "find this: ", "document": ""}}
_RERANKER_TEMPLATE = "Judge.{% for message in messages %}<{{ message.role }}>{{ message.content }}{% endfor %}<eot>So:"
POOLING_MODELS = {
    "bert_embedder": _BERT | {"architectures": ["BertModel"]},
    "bert_reranker": _BERT | {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "LABEL_0"}},
    # Its padding token, which takes no position, is in one of the texts.
    "xlmr_classifier": _ENCODER
    | {
        "model_type": "xlm-roberta",
        "architectures": ["XLMRobertaForSequenceClassification"],
        "vocab_size": 301,
        "max_position_embeddings": MAX_LENGTH + 1,
        "pad_token_id": 0,
        "type_vocab_size": 1,
        "layer_norm_eps": 1e-5,
        "id2label": {"0": "bad", "1": "fair", "2": "good"},
    },
    "qwen3_embedder": _QWEN3,
    "qwen3_every_mode": _QWEN3,
    "qwen3_reranker": _QWEN3,
    "qwen3_classifier": _QWEN3 | {"architectures": ["Qwen3ForSequenceClassification"], "num_labels": 2},
}
_OLD_MODES = {f"pooling_mode_{mode}": True for mode in ("cls_token", "mean_tokens", "max_tokens")}
_EVERY_MODE = ["weightedmean", "lasttoken", "cls", "max", "mean_sqrt_len_tokens", "mean"]
_MODULES = {
    "bert_embedder": {
        "Pooling": _OLD_MODES | {"word_embedding_dimension": 60, "include_prompt": False},
        "Dense": {"in_features": 180, "out_features": 23, "bias": True, "activation_function": "torch.nn.Tanh"},
        "Normalize": {},
    },
    "qwen3_embedder": {"Pooling": {"embedding_dimension": 48, "pooling_mode": "lasttoken"}, "Normalize": {}},
    "qwen3_every_mode": {"Pooling": {"embedding_dimension": 48, "pooling_mode": _EVERY_MODE}},
    "qwen3_reranker": {"LogitScore": {"true_token_id": 92, "false_token_id": 81}},
}


def write_pooling_model(name, folder):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = POOLING_MODELS[name]
    rng = np.random.RandomState(0)
    _write_json(folder / "config.json", config)
    tensors = _decoder_tensors(name, rng) if name.startswith("qwen3") else _encoder_tensors(name, rng)
    _save(tensors, folder)
    _write_tokenizer(name, folder)
    if name in _MODULES:
        _write_modules(name, folder, rng)
    return folder


def _decoder_tensors(name, rng):
    tensors = random_tensors(POOLING_MODELS[name])
    if name == "qwen3_classifier":
        return tensors | {"score.weight": rng.normal(0, 0.2, (2, 48))}
    return tensors if name == "qwen3_reranker" else {key.removeprefix("model."): x for key, x in tensors.items()}


def _encoder_tensors(name, rng):
    config = POOLING_MODELS[name]
    hidden = config["hidden_size"]
    inner = config["intermediate_size"]
    rows = {"word": "vocab_size", "position": "max_position_embeddings", "token_type": "type_vocab_size"}
    tensors = {
        f"embeddings.{table}_embeddings.weight": rng.normal(0, 0.5, (config.get(key, 2), hidden))
        for table, key in rows.items()
    }
    norms = ["embeddings"]
    linears = {} if name == "xlmr_classifier" else {"pooler.dense": (hidden, hidden)}
    for layer in (f"encoder.layer.{number}" for number in range(config["num_hidden_layers"])):
        norms += [f"{layer}.attention.output", f"{layer}.output"]
        attention = "self.query", "self.key", "self.value", "output.dense"
        linears |= {f"{layer}.attention.{part}": (hidden, hidden) for part in attention}
        linears |= {f"{layer}.intermediate.dense": (inner, hidden), f"{layer}.output.dense": (hidden, inner)}
    # The reranker has TensorFlow's names, as the first BERTs do.
    scale, shift = ("gamma", "beta") if name == "bert_reranker" else ("weight", "bias")
    for norm in norms:
        tensors[f"{norm}.LayerNorm.{scale}"] = rng.normal(1, 0.2, hidden)
        tensors[f"{norm}.LayerNorm.{shift}"] = rng.normal(0, 0.1, hidden)
    prefix, head = {
        "bert_embedder": ("", {}),
        "bert_reranker": ("bert.", {"classifier": (1, hidden)}),
        "xlmr_classifier": ("roberta.", {"classifier.dense": (hidden, hidden), "classifier.out_proj": (3, hidden)}),
    }[name]
    return {prefix + key: x for key, x in (tensors | _linears(linears, rng)).items()} | _linears(head, rng)


def _linears(shapes, rng):
    weights = {f"{name}.weight": rng.normal(0, 1.4 * shape[1] ** -0.5, shape) for name, shape in shapes.items()}
    return weights | {f"{name}.bias": rng.normal(0, 0.1, shape[0]) for name, shape in shapes.items()}


def _write_tokenizer(name, folder):
    settings = {"tokenizer_class": "BertTokenizer", "model_max_length": MAX_LENGTH}
    if name.startswith("bert"):
        (folder / "vocab.txt").write_text("\n".join(_WORDPIECES) + "\n")
    else:
        tokenizer = byte_level_tokenizer()
        if name == "xlmr_classifier":
            tokenizer.post_processor = processors.RobertaProcessing(("</s>", EOS), ("<s>", BOS))
        else:
            tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", EOS)])
        tokenizer.save(str(folder / "tokenizer.json"))
        settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", "pad_token": "<unk>"}
        settings |= {"chat_template": _RERANKER_TEMPLATE} if name == "qwen3_reranker" else {}
    _write_json(folder / "tokenizer_config.json", settings)


def _write_modules(name, folder, rng):
    paths = {"Transformer": ""} | {kind: f"{number}_{kind}" for number, kind in enumerate(_MODULES[name], 1)}
    packages = {"LogitScore": "cross_encoder.modules"}
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.{packages.get(kind, 'models')}.{kind}"}
        for i, (kind, path) in enumerate(paths.items())
    ]
    _write_json(folder / "modules.json", modules)
    for kind, config in _MODULES[name].items():
        if config:
            _write_json(folder / paths[kind] / "config.json", config)
        if kind == "Dense":
            _save(_linears({"linear": (config["out_features"], config["in_features"])}, rng), folder / paths[kind])
    settings = {"max_seq_length": MAX_LENGTH}
    if name == "qwen3_reranker":
        logits = {"method": "forward", "method_output_name": "logits"}
        settings |= {
            "transformer_task": "text-generation",
            "modality_config": {"text": logits, "message": logits | {"format": "flat"}},
            "module_output_name": "causal_logits",
        }
    _write_json(folder / "sentence_bert_config.json", settings)
    kind = "CrossEncoder" if name == "qwen3_reranker" else "SentenceTransformer"
    _write_json(folder / "config_sentence_transformers.json", _PROMPTS | {"model_type": kind})


def _save(tensors, folder):
    save_file({key: x.astype(np.float32) for key, x in tensors.items()}, folder / "model.safetensors", {"format": "pt"})


def _write_json(file, value):
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(value))
