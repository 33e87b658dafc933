"""Turns text and conversations into token ids, with the model's own tokenizer and chat template."""

import copy
import functools
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2
from tokenizers import Encoding

from meshserve.model.checkpoints.folder import ModelFolder
from meshserve.model.checkpoints.text_files import read_json_object, read_text
from meshserve.serving.config.engine import EngineConfig
from meshserve.serving.frontend.inputs.conversation import parts_of, with_markers
from meshserve.serving.frontend.inputs.tokenizer_files import VOCABULARY_FILES, load_pretrained
from meshserve.serving.protocol.errors import RequestError, context_overflow

MAX_CHARACTERS = 16 << 20
# A shorter text is tokenized whole.
_LONG_CHARACTERS = 1 << 16
# The tokens near a cut may differ from the whole text's.
_MARGIN_TOKENS = 256
# A byte-level vocabulary spells printable bytes as themselves, and the others as the characters from 256 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + number): byte for number, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer:
    """A model's tokenizer and chat template. `pretrained` is transformers' own, and `backend` does the work."""

    def __init__(self, folder: ModelFolder) -> None:
        self.pretrained = load_pretrained(folder)
        if folder.has("chat_template.json") and not folder.has("chat_template.jinja"):
            # A vision model's processor keeps its own, which knows of images.
            self.pretrained.chat_template = folder.read_json("chat_template.json").get("chat_template")
        # A prompt must never be cut or padded. tokenizer.json can turn on both, and any call to `pretrained` leaves
        # its own settings behind, so this is a copy.
        self.backend = copy.deepcopy(self.pretrained.backend_tokenizer)
        self.backend.no_truncation()
        self.backend.no_padding()
        # A SentencePiece token loses its leading space at the start of a text, so output is decoded after this one.
        self.lead_token_id: int = self.backend.encode("a", add_special_tokens=False).ids[-1]
        self._lead_length = len(self.backend.decode([self.lead_token_id]))
        word = self.backend.encode("a a", add_special_tokens=False).ids[-1:]
        self.drops_first_space = self.backend.decode(word) != self.decode(word)
        added = self.backend.get_added_tokens_decoder()
        self.special_tokens = {token.content: number for number, token in added.items() if token.special}
        self.special_ids = set(self.special_tokens.values())
        self.token_text = functools.cache(lambda token_id: self.decode([token_id]))

    @classmethod
    def open(cls, config: EngineConfig, model_folder: ModelFolder) -> "Tokenizer | None":
        """The tokenizer that the engine's arguments choose, or None if it is to run on token ids alone."""
        if config.skip_tokenizer_init:
            return None
        folder = model_folder
        if config.tokenizer or config.tokenizer_revision:
            name = config.tokenizer or config.model
            folder = ModelFolder(name, config.tokenizer_revision, config.download_dir, config.load_timeout)
        if any(map(folder.has, VOCABULARY_FILES)):
            tokenizer = cls(folder)
            if config.chat_template:
                tokenizer._use_template(config.chat_template)
            return tokenizer
        if config.load_format == "dummy" and not config.tokenizer:
            return None
        raise ValueError(f"{folder.path} has no tokenizer.json; name one with tokenizer, or set skip_tokenizer_init")

    def encode(self, text: str, max_tokens: int | None, *, add_special_tokens: bool) -> list[int]:
        """Tokenizes a text. One that is far too long to fit in `max_tokens` is refused without reading it all."""
        if (
            max_tokens
            and len(text) > max_tokens
            and (len(text) > max_tokens * self._longest_token or len(self.shortened(text, max_tokens)) < len(text))
        ):
            message = f"the prompt has {len(text):,} characters, too many for max_model_len of {max_tokens:,}"
            raise context_overflow(message, max_tokens, "prompt")
        return self.encode_all([text], add_special_tokens=add_special_tokens)[0].ids

    def shortened(self, text: str, tokens: int, *, keeps_end: bool = False) -> str:
        """The text, or if it is far longer, a part with more than so many of its first or its last tokens.

        Tokenizing takes a hundred times a text's size in memory, and a second for each megabyte.
        """
        _check_text(text)
        length = max(_LONG_CHARACTERS, 6 * tokens)
        while 2 * length < len(text):
            part = text[-length:] if keeps_end else text[:length]
            if len(self.encode_all([part], add_special_tokens=False)[0]) > tokens + _MARGIN_TOKENS:
                return part
            length *= 2
        return text

    def encode_all(self, inputs: Sequence[str | tuple[str, str]], *, add_special_tokens: bool) -> list[Encoding]:
        """Tokenizes texts or pairs of texts, while other threads run."""
        for each in inputs:
            for text in (each,) if isinstance(each, str) else each:
                _check_text(text)
        return self.backend.encode_batch_fast(inputs, add_special_tokens=add_special_tokens)

    @property
    def gives_token_types(self) -> bool:
        """Whether transformers would tell the model which text of a pair each token is from."""
        return "token_type_ids" in self.pretrained.model_input_names

    def render_chat(
        self, conversation: list[dict[str, Any]], image_marker: str | None, /, **template_options: Any
    ) -> str:
        """Applies the chat template. The text has any BOS that the model expects, so it needs no special tokens."""
        if not (template_options.get("chat_template") or self.pretrained.chat_template):
            raise RequestError("this model has no chat template; send a plain prompt instead")
        if image_marker and self._takes_parts(template_options.get("chat_template"), image_marker):
            # Such a template may well make nothing of a plain string.
            conversation = [
                message | {"content": list(map(_without_pixels, parts_of(message)))} for message in conversation
            ]
        elif image_marker:
            conversation = with_markers(conversation, image_marker)
        try:
            return self.pretrained.apply_chat_template(conversation, tokenize=False, **template_options)
        except jinja2.TemplateSyntaxError as error:
            raise RequestError(f"the chat template has a mistake on line {error.lineno}: {error.message}") from None
        except (jinja2.TemplateError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise RequestError(f"the chat template rejected the messages: {error}", "messages") from None

    def decode(self, token_ids: list[int], *, skip_special_tokens: bool = False) -> str:
        """The tokens as they read inside a text."""
        return self.backend.decode([self.lead_token_id, *token_ids], skip_special_tokens)[self._lead_length :]

    def token_bytes(self, token_id: int) -> bytes:
        """A token's UTF-8 bytes, even if it is only part of a character."""
        if "\ufffd" not in (text := self.token_text(token_id)):
            return text.encode()
        piece = self.backend.id_to_token(token_id) or ""
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return bytes(map(_BYTE_OF.__getitem__, piece)) if _BYTE_OF.keys() >= set(piece) else text.encode()

    def _takes_parts(self, template: str | None, image_marker: str) -> bool:
        probe = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "a"}]}]
        try:
            rendered = self.pretrained.apply_chat_template(probe, chat_template=template, tokenize=False)
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError, RecursionError):
            return False
        return image_marker.format(1) in rendered

    def _use_template(self, given: str) -> None:
        """Replaces the chat template with `given`, which is a template or the path of one."""
        # A shell's $(cat FILE) keeps the file's byte-order mark.
        self.pretrained.chat_template = given.removeprefix("\ufeff") if "{" in given else _read_template(Path(given))
        try:
            self.pretrained.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(f"chat_template has a mistake on line {error.lineno}: {error.message}") from None
        except jinja2.TemplateError:
            pass  # It may well want another conversation.

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.backend.get_vocab()))


def _check_text(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise RequestError(f"the prompt has {len(text):,} characters, but the limit is {MAX_CHARACTERS:,}", "prompt")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        message = f"the prompt is not valid Unicode: character {error.start} is a lone surrogate"
        raise RequestError(message, "prompt") from None


def _read_template(file: Path) -> str:
    """Reads a chat template from a Jinja file, or from the likes of tokenizer_config.json."""
    try:
        file = file.expanduser()
        template = read_json_object(file).get("chat_template") if file.suffix == ".json" else read_text(file)
    except OSError as error:
        raise ValueError(f"chat_template is not a template, nor a file that holds one: {error}") from None
    if not (isinstance(template, str) and "{" in template):
        raise ValueError(f"{file} holds no chat template")
    return template


def _without_pixels(part: dict[str, Any]) -> dict[str, Any]:
    return {"type": "image"} if part["type"] == "image" else part
