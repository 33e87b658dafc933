"""Tokenizers in the forms that published models have them."""

import base64
import io
import json

import pytest
import sentencepiece

from meshserve.model.checkpoints.folder import ModelFolder
from meshserve.serving.frontend.inputs.tokenizer import Tokenizer
from tests.tiny_models import byte_level_tokenizer, sentencepiece_tokenizer

# transformers' choice of a class differs between its releases.
pytestmark = pytest.mark.older_jax


def open_tokenizer(folder, model_type, **settings):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"} | settings))
    return Tokenizer(ModelFolder(str(folder)))


def test_phi3_vision_keeps_the_space_that_follows_a_special_token(tmp_path):
    """Its published ids for this text are 1, 32010, 29871 and 13."""
    stored = sentencepiece_tokenizer()
    stored.add_special_tokens(["<|user|>"])
    stored.save(str(tmp_path / "tokenizer.json"))
    tokenizer = open_tokenizer(tmp_path, "phi3_v", tokenizer_class="LlamaTokenizer", legacy=False, add_bos_token=True)
    expected = list(map(stored.token_to_id, ["<s>", "<|user|>", "▁", "<0x0A>"]))
    assert tokenizer.encode("<|user|>\n", None, add_special_tokens=True) == expected


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "deepseek_v3"])
def test_a_byte_level_vocabulary_that_names_llamas_class_keeps_its_spaces(tmp_path, model_type):
    stored = byte_level_tokenizer()
    stored.save(str(tmp_path / "tokenizer.json"))
    tokenizer = open_tokenizer(tmp_path, model_type, tokenizer_class="LlamaTokenizerFast", legacy=True)
    token_ids = tokenizer.encode("a café\nb", None, add_special_tokens=False)
    assert token_ids == stored.encode("a café\nb", add_special_tokens=False).ids
    assert tokenizer.decode(token_ids) == "a café\nb"


def test_a_sentencepiece_model_alone(tmp_path):
    model = io.BytesIO()
    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "minloglevel": 2}
    sentences = iter(["the cat sat on the mat", "the dog ate the hat"] * 5)
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=sentences, model_writer=model, vocab_size=285, **options)
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    tokenizer = open_tokenizer(tmp_path, "llama", tokenizer_class="LlamaTokenizer", add_bos_token=True)
    expected = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode("the café sat", add_bos=True)
    assert tokenizer.encode("the café sat", None, add_special_tokens=True) == expected


def test_kimis_tiktoken_model(tmp_path):
    """Merges stop at a change of case, after three digits and at a Han character."""
    pieces = [*(bytes([byte]) for byte in range(256)), b"aB", b"34", b"b\xe4", b"ab", b"12", b"123", b" ab"]
    lines = (f"{base64.b64encode(piece).decode()} {rank}\n" for rank, piece in enumerate(pieces))
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    added = {263: "<s>", 264: "</s>", 267: "<|im_user|>"}
    tokenizer = open_tokenizer(
        tmp_path,
        "kimi_k2",
        tokenizer_class="TikTokenTokenizer",
        auto_map={"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        added_tokens_decoder={number: {"content": text, "special": True} for number, text in added.items()},
    )
    expected = [267, *map(pieces.index, [b"a", b"B", b"123", b"4", b" ab"]), *"中".encode()]
    assert tokenizer.encode("<|im_user|>aB1234 ab中", None, add_special_tokens=True) == expected
    assert tokenizer.pretrained.eos_token_id == 264


def test_only_the_kept_end_of_a_long_text_is_tokenized(tiny_model):
    tokenizer = Tokenizer(ModelFolder(str(tiny_model("llama3"))))
    text = " ".join(f"the {number}" for number in range(30_000))
    whole = tokenizer.encode(text, None, add_special_tokens=False)
    head, tail = (tokenizer.shortened(text, 500, keeps_end=keeps_end) for keeps_end in (False, True))
    assert len(head) == len(tail) < len(text) / 2
    assert tokenizer.encode(head, None, add_special_tokens=False)[:500] == whole[:500]
    assert tokenizer.encode(tail, None, add_special_tokens=False)[-500:] == whole[-500:]
    assert tokenizer.shortened(text, len(whole)) == text
