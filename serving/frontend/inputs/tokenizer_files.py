"""Loads a model's tokenizer through transformers, from whichever files it has. No code of the model's is run."""

import base64
import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers

from meshserve.helpers import one_line
from meshserve.model.checkpoints.folder import ModelFolder
from meshserve.model.checkpoints.text_files import read_text

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tiktoken.model")
# Those that transformers may read for a tokenizer.
_TEXT_FILE = re.compile(
    r"(config|tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab)\.json|(merges|vocab)\.txt|.*\.jinja"
)
_UPPER, _LOWER = (rf"[{letters}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for letters in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
# How Kimi splits a text before merging. Its repository states that only in code.
_KIMI_PATTERN = "|".join(
    [
        r"\p{Han}+",
        *(
            rf"[^\r\n\p{{L}}\p{{N}}]?{word}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
            for word in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
        ),
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)


def load_pretrained(folder: ModelFolder) -> Any:
    # transformers would otherwise announce that PyTorch is missing, which is as it should be.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerFast

    # The model's type picks the tokenizer's class. The rest of config.json is for the engine to check.
    model_type = str(folder.config.get("model_type")) if folder.has("config.json") else ""
    config: Any = CONFIG_MAPPING[model_type]() if model_type in CONFIG_MAPPING else PreTrainedConfig()
    # transformers also knows the tokenizers of some models that it does not have, such as Phi-3-vision.
    config.model_type = model_type
    try:
        with _as_transformers_reads_it(folder) as path:
            if _names_wrong_class(folder):
                return PreTrainedTokenizerFast.from_pretrained(path, local_files_only=True)
            return AutoTokenizer.from_pretrained(path, config=config, local_files_only=True, trust_remote_code=False)
    except Exception as error:
        _raise_for_damaged_file(folder)
        raise ValueError(f"the tokenizer in {folder.path} cannot be read: {one_line(error)}") from error


def _names_wrong_class(folder: ModelFolder) -> bool:
    """Whether the class that tokenizer_config.json names would not tokenize as the model was trained to."""
    named = str(_settings(folder).get("tokenizer_class"))
    if named.startswith("LlamaTokenizer") and folder.has("tokenizer.json"):
        # DeepSeek's byte-level vocabularies say so, and that class would rebuild them as SentencePiece's.
        return (folder.read_json("tokenizer.json").get("decoder") or {}).get("type") == "ByteLevel"
    return named == "TikTokenTokenizer"


def _settings(folder: ModelFolder) -> dict[str, Any]:
    return folder.read_json("tokenizer_config.json") if folder.has("tokenizer_config.json") else {}


def _raise_for_damaged_file(folder: ModelFolder) -> None:
    """Finds the file that cannot be read, which transformers does not name."""
    for name in filter(_TEXT_FILE.fullmatch, folder.metadata_files):
        if name.endswith(".json"):
            folder.read_json(name)
        else:
            read_text(folder.path / name)
    if (file := folder.path / "tokenizer.json").is_file():
        try:
            tokenizers.Tokenizer.from_str(read_text(file))
        except Exception as error:
            raise ValueError(f"{file} does not describe a tokenizer: {error}; fetch it again") from None


@contextlib.contextmanager
def _as_transformers_reads_it(folder: ModelFolder) -> Iterator[Path]:
    """The folder, or a copy with no byte-order marks, which transformers refuses in JSON and keeps in a template."""
    stored = {name: (folder.path / name).read_bytes() for name in folder.metadata_files}
    plain = stored | {name: read_text(folder.path / name).encode() for name in filter(_TEXT_FILE.fullmatch, stored)}
    if "tiktoken.model" in stored and "tokenizer.json" not in stored:
        plain["tokenizer.json"] = _kimi_tokenizer(folder).to_str().encode()
    if plain == stored:
        yield folder.path
        return
    with tempfile.TemporaryDirectory() as temporary:
        for name, data in plain.items():
            Path(temporary, name).parent.mkdir(exist_ok=True)
            Path(temporary, name).write_bytes(data)
        yield Path(temporary)


def _kimi_tokenizer(folder: ModelFolder) -> tokenizers.Tokenizer:
    """Converts tiktoken.model, which has a token in base64 and its rank on each line."""
    from transformers.convert_slow_tokenizer import TikTokenConverter

    settings = _settings(folder)
    if settings.get("tokenizer_class") != "TikTokenTokenizer":
        raise ValueError("tiktoken.model does not say how text is split, and only Kimi's way is known")
    lines = map(str.split, filter(None, read_text(folder.path / "tiktoken.model").splitlines()))
    ranks = {base64.b64decode(token): int(rank) for token, rank in lines}

    class Converter(TikTokenConverter):
        @staticmethod
        def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
            return ranks

    tokenizer = Converter(pattern=_KIMI_PATTERN).converted()
    added = {int(number): token for number, token in settings["added_tokens_decoder"].items()}
    for number in range(len(ranks), max(added) + 1):
        token = added.get(number, {"content": f"<|reserved_token_{number}|>", "special": True})
        tokenizer.add_tokens([tokenizers.AddedToken(token["content"], normalized=False, special=token["special"])])
    return tokenizer
