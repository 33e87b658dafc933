"""The one path by which a prompt from any API is checked and becomes requests for the engine."""

import dataclasses
import hashlib
import itertools
import random
import reprlib
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from meshserve.helpers import one_line
from meshserve.model.adapters.adapter import Adapter
from meshserve.model.checkpoints.folder import ModelFolder
from meshserve.model.pooling.tasks import read_pooling_config
from meshserve.model.vision.families import read_vision_config
from meshserve.serving.config import environment
from meshserve.serving.config.engine import EngineConfig
from meshserve.serving.constraints.grammars import Grammars, grammar_text
from meshserve.serving.frontend.inputs.chat import ChatOptions, ChatRenderer
from meshserve.serving.frontend.inputs.conversation import Message, images_in, read_conversation
from meshserve.serving.frontend.inputs.generation_config import eos_token_ids, sampling_defaults
from meshserve.serving.frontend.inputs.image_prompts import ImagePrompts
from meshserve.serving.frontend.inputs.images import listed_images
from meshserve.serving.frontend.inputs.tokenizer import Tokenizer
from meshserve.serving.frontend.kv_transfer_params import read_kv_transfer_params
from meshserve.serving.frontend.parsers.reply_format import ReplyFormat
from meshserve.serving.frontend.parsers.reply_grammar import around_answer, forced_calls
from meshserve.serving.protocol.engine_messages import (
    Constraints,
    EngineInfo,
    KVSource,
    PoolingSpans,
    PromptImage,
    TokenRequest,
    Vocabulary,
)
from meshserve.serving.protocol.errors import RequestError, context_overflow, error_param
from meshserve.serving.protocol.sampling_params import MAX_SAMPLES, SamplingParams, checked_copy
from meshserve.serving.protocol.structured_outputs import StructuredOutputsParams
from meshserve.serving.util import checks

_PROMPT_FIELDS = {"prompt", "prompt_token_ids", "multi_modal_data", "multi_modal_uuids", "cache_salt"}
_NO_SAMPLING = SamplingParams(temperature=0, max_tokens=0)


class RawPrompt(NamedTuple):
    """Text or tokens, with a placeholder for each of the images, which have not been read yet."""

    text: str | None
    token_ids: list[int] | None
    images: list[Any]
    cache_salt: str | None = None
    # Whether a chat template has left the BOS to the tokenizer.
    lacks_bos: bool = False
    reply: ReplyFormat | None = None


class Prompt(NamedTuple):
    """A tokenized prompt, with its images cut into tiles."""

    text: str | None
    token_ids: list[int]
    cache_salt: str | None = None
    images: tuple[PromptImage, ...] = ()
    adapter: Adapter | None = None
    pooling: PoolingSpans | None = None
    # Set for a chat.
    reply: ReplyFormat | None = None
    priority: int = 0


class Settings(NamedTuple):
    """Sampling settings, checked and compiled once for any number of prompts."""

    params: SamplingParams
    # What the engine gets, with the logprobs by which `best_of` ranks.
    first_params: SamplingParams
    # For all samples but the first. Only that one computes prompt logprobs, so these can use its cached pages.
    later_params: SamplingParams
    stop_token_ids: frozenset[int]
    constraints: Constraints | None
    # The replica that has computed the prompt, and whether the result is to name this one as such.
    kv_source: KVSource | None = None
    returns_kv_source: bool = False


class RequestBuilder:
    """Turns prompts and sampling settings into the engine's requests.

    Everything that could make the engine fail raises a RequestError here.
    """

    def __init__(
        self, config: EngineConfig, folder: ModelFolder, tokenizer: Tokenizer | None, info: EngineInfo
    ) -> None:
        self.tokenizer = tokenizer
        self.info = info
        self.config = config
        self.pooling = read_pooling_config(folder)
        vision = read_vision_config(folder)
        self.vision = vision
        self._images = ImagePrompts(vision.tiling, tokenizer, config, info) if vision else None
        self._image_marker = vision.tiling.marker if vision else None
        self._chats = tokenizer and ChatRenderer(
            tokenizer, config, str(folder.config.get("model_type")), self._image_marker
        )
        end_tokens = [*(self._chats.stop_tokens if self._chats else ()), vision.tiling.end_of_turn if vision else None]
        ends = eos_token_ids(config, folder, tokenizer, end_tokens)
        self.eos_token_ids = frozenset(token for token in ends if 0 <= token < info.vocab_size)
        self.model_defaults = sampling_defaults(config, folder)
        self._most_samples = environment.lowered(MAX_SAMPLES, "VLLM_MAX_N_SEQUENCES")
        self._ids = itertools.count()
        self._seeds = random.Random(config.seed)

    def prompt(self, prompt: Any, *, add_special_tokens: bool = True, keep_last: int | None = None) -> Prompt:
        """Tokenizes and checks a string, {"prompt": ...} or {"prompt_token_ids": ...}.

        `keep_last` cuts it to that many tokens.
        """
        raw = prompt if isinstance(prompt, RawPrompt) else self.read(prompt)
        if raw.token_ids is None and not raw.text:
            raise RequestError("the prompt is empty", "prompt")
        limit = None if keep_last else self.info.max_model_len
        if keep_last and raw.text and raw.token_ids is None and self.tokenizer and not raw.images:
            # With more than a context's tokens kept, the prompt is refused whatever comes before them.
            kept = min(keep_last, self.info.max_model_len)
            raw = raw._replace(text=self.tokenizer.shortened(raw.text, kept, keeps_end=True))
        return self.checked(self.tokenized(raw, limit, add_special_tokens=add_special_tokens), keep_last)

    def chat(self, messages: Any, options: ChatOptions, keep_last: int | None = None) -> Prompt:
        """Renders, tokenizes and checks a conversation."""
        self.require_generating()
        return self.prompt(self.render_chat(messages, options), add_special_tokens=False, keep_last=keep_last)

    def render_chat(self, messages: Any, options: ChatOptions) -> RawPrompt:
        """Renders a conversation, once it has been reshaped to suit the chat template."""
        chats = self.chats
        conversation = self._conversation(messages)
        text, reply = chats.render(conversation, options)
        return self._rendered(text, conversation)._replace(reply=reply)

    def render_verbatim(self, messages: Any, **template_options: Any) -> RawPrompt:
        """Renders a conversation as it stands."""
        tokenizer = self.require_tokenizer("chat")
        conversation = self._conversation(messages)
        return self._rendered(tokenizer.render_chat(conversation, self._image_marker, **template_options), conversation)

    @property
    def chats(self) -> ChatRenderer:
        self.require_tokenizer("chat")
        assert self._chats
        return self._chats

    def _conversation(self, messages: Any) -> list[Message]:
        if images_in(conversation := read_conversation(messages)):
            self._require_vision()
        return conversation

    def _rendered(self, text: str, conversation: list[Message]) -> RawPrompt:
        bos = self.require_tokenizer().pretrained.bos_token
        # A text model's template alone decides. A vision model's is run by a processor, which adds a missing one.
        lacks_bos = bool(self._images and bos and not text.startswith(bos))
        return RawPrompt(text, None, images_in(conversation), lacks_bos=lacks_bos)

    def tokenized(self, raw: RawPrompt, limit: int | None, *, add_special_tokens: bool) -> Prompt:
        """Tokenizes a prompt and reads its images, without checking its tokens."""
        text, token_ids, sources, salt, lacks_bos, reply = raw
        add_special_tokens |= lacks_bos
        vision = self._require_vision() if sources else None
        if token_ids is None:
            tokenizer = self.require_tokenizer("a text prompt", "prompt")
            if vision and vision.numbered:
                token_ids, sources = vision.encode_numbered(text or "", sources, add_special_tokens=add_special_tokens)
            else:
                whole = vision.spaced(text or "") if vision else text or ""
                token_ids = tokenizer.encode(whole, limit, add_special_tokens=add_special_tokens)
        token_ids, images = vision.expand(token_ids, sources) if vision else (token_ids, ())
        return Prompt(text, token_ids, salt, images, reply=reply)

    def settings(self, params: SamplingParams, reply: ReplyFormat | None = None) -> Settings:
        """Checks sampling settings against the model, and compiles their grammar, for a chat with its `reply`."""
        self.require_generating()
        params = checked_copy(params)
        self._check_params(params)
        kv_transfer = read_kv_transfer_params(params.extra_args, self.config.kv_transfer)
        # Nothing else reads them, and they could hold what cannot be sent to the engine.
        params.extra_args = None
        if reply and reply.requires_call:
            with error_param("structured_outputs", prefix=False):
                params.structured_outputs = forced_calls(reply)
        if params.structured_outputs:
            # Only its grammar may end such an output, or one that had finished could be invalid.
            params = dataclasses.replace(params, stop=None, stop_token_ids=None, ignore_eos=False)
        stop_ids = frozenset(params.stop_token_ids or ()) | (frozenset() if params.ignore_eos else self.eos_token_ids)
        ranked = (params.best_of or 0) > params.n and params.logprobs is None
        first = dataclasses.replace(params, logprobs=0) if ranked else params
        later = first if first.prompt_logprobs is None else dataclasses.replace(first, prompt_logprobs=None)
        return Settings(params, first, later, stop_ids, self._constraints(params, reply), *kv_transfer)

    def requests(self, prompt: Prompt, settings: Settings) -> list[TokenRequest]:
        """The engine's requests for a prompt, one for each of the `n` samples."""
        params, first_params, later_params, stop_ids, constraints, kv_source, _ = settings
        room = self.info.max_model_len - len(prompt.token_ids)
        if not room and params.max_tokens != 0:
            raise self._too_long(prompt)
        limits = room, params.max_tokens, self.config.max_new_tokens
        max_tokens = min(limit for limit in limits if limit is not None)
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        salt = _cache_salt(prompt)
        shared = TokenRequest(
            0,
            prompt.token_ids,
            params,
            0,
            max_tokens,
            stop_ids,
            constraints,
            salt,
            prompt.images,
            prompt.adapter,
            priority=self._priority(prompt),
            kv_source=kv_source,
        )
        return [
            dataclasses.replace(shared, id=next(self._ids), params=sample, seed=_sample_seed(seed, index))
            for index, sample in enumerate([first_params] + [later_params] * ((params.best_of or params.n) - 1))
        ]

    def pooling_request(self, prompt: Prompt) -> TokenRequest:
        """The engine's request for a pooling model's prompt."""
        salt = _cache_salt(prompt)
        return TokenRequest(
            next(self._ids),
            prompt.token_ids,
            _NO_SAMPLING,
            0,
            0,
            frozenset(),
            None,
            salt,
            pooling=prompt.pooling,
            priority=self._priority(prompt),
        )

    def _priority(self, prompt: Prompt) -> int:
        with error_param("priority", prefix=False):
            priority = checks.integer("priority", prompt.priority, -(2**63), 2**63 - 1)
            if priority and self.config.scheduling_policy != "priority":
                raise ValueError("priority is not supported unless scheduling_policy is priority")
        return priority

    def require_generating(self) -> None:
        if self.pooling:
            message = f"this model does not generate text; it can {self.pooling.task} and score, in a server or an LLM"
            raise RequestError(message, "model")

    def require_tokenizer(self, purpose: str = "text", param: str | None = None) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(
                f"{purpose} needs a tokenizer, and none is loaded: only token ids can go in and out", param
            )
        return self.tokenizer

    @cached_property
    def grammars(self) -> Grammars:
        backend = self.require_tokenizer("structured output").backend
        if not self.eos_token_ids:
            raise RequestError("structured output needs an end-of-text token, and the model names none")
        size = max(self.info.vocab_size, backend.get_vocab_size())
        return Grammars(Vocabulary(backend.to_str(), size, tuple(sorted(self.eos_token_ids))))

    def _constraints(self, params: SamplingParams, reply: ReplyFormat | None) -> Constraints | None:
        grammar = None
        if params.structured_outputs:
            try:
                # The engine compiles it again. Here, a fault can still be answered as a bad request.
                self.grammars.matcher(grammar := self._grammar(params.structured_outputs, reply))
            except (ValueError, RecursionError) as error:
                message = f"structured_outputs cannot be compiled: {one_line(error)}"
                raise RequestError(message, "structured_outputs") from None
        banned = [
            self.require_tokenizer("bad_words", "bad_words").encode(spelling, None, add_special_tokens=False)
            for word in params.bad_words or ()
            for spelling in (word.lstrip(), f" {word.lstrip()}")
        ]
        banned = [sequence for sequence in banned if sequence and max(sequence) < self.info.vocab_size]
        allowed = list(params.allowed_token_ids or ())
        return Constraints(grammar, allowed or None, banned) if grammar or allowed or banned else None

    def _grammar(self, structure: StructuredOutputsParams, reply: ReplyFormat | None) -> str:
        if self.config.disable_any_whitespace:
            structure = dataclasses.replace(structure, disable_any_whitespace=True)
        if not reply:
            return grammar_text(structure)
        ids = {marker: self.require_tokenizer().backend.token_to_id(marker) for marker in reply.markers}
        is_special = self.grammars.tokenizer.is_special_token
        special_ids = {marker: token for marker, token in ids.items() if token is not None and is_special(token)}
        may_call = bool(structure.json or structure.json_object)
        return around_answer(grammar_text(structure), reply, special_ids, may_call=may_call)

    def read(self, prompt: Any) -> RawPrompt:
        """Takes apart a string, {"prompt": ...} or {"prompt_token_ids": ...}."""
        fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if isinstance(fields, Mapping) and "mm_processor_kwargs" in fields:
            raise RequestError(
                "mm_processor_kwargs is an argument of the engine, not of a prompt", "mm_processor_kwargs"
            )
        if isinstance(fields, Mapping) and set(fields) <= _PROMPT_FIELDS:
            text = fields.get("prompt")
            salt = fields.get("cache_salt")
            images = listed_images(fields.get("multi_modal_data"))
            if not isinstance(salt, str | None):
                raise RequestError(f"cache_salt must be a string, not {reprlib.repr(salt)}", "cache_salt")
            if "prompt_token_ids" in fields:
                with error_param("prompt", prefix=False):
                    return RawPrompt(text, checks.items("prompt_token_ids", fields["prompt_token_ids"]), images, salt)
            if isinstance(text, str):
                if self._images and not images:
                    self._images.require_no_marker(text)
                return RawPrompt(text, None, images, salt)
        message = f'a prompt must be a string or {{"prompt_token_ids": [...]}}, not {reprlib.repr(prompt)}'
        raise RequestError(message, "prompt")

    def _require_vision(self) -> ImagePrompts:
        if self._images is None:
            raise RequestError("this model takes no images")
        return self._images

    def checked(self, prompt: Prompt, keep_last: int | None = None) -> Prompt:
        """The prompt, once its tokens are known to be the model's and to fit."""
        if keep_last and len(prompt.token_ids) > keep_last:
            if prompt.images:
                raise RequestError(
                    f"the prompt has {len(prompt.token_ids):,} tokens, and images, so it cannot be truncated", "prompt"
                )
            prompt = prompt._replace(text=None, token_ids=prompt.token_ids[-keep_last:])
        if not prompt.token_ids:
            raise RequestError("the prompt is empty", "prompt")
        if len(prompt.token_ids) > self.info.max_model_len:
            raise self._too_long(prompt)
        if set(map(type, prompt.token_ids)) != {int}:
            with error_param("prompt", prefix=False):
                token_ids = [checks.integer("a token id in the prompt", token) for token in prompt.token_ids]
            prompt = prompt._replace(token_ids=token_ids)
        self.check_in_vocabulary("the prompt", prompt.token_ids, "prompt")
        return prompt

    def _too_long(self, prompt: Prompt) -> RequestError:
        longest = self.info.max_model_len
        problem = f"the prompt has {len(prompt.token_ids):,} tokens, which leaves no room for output"
        return context_overflow(f"{problem} within max_model_len of {longest:,}", longest, "prompt")

    def keep_last(self, count: int | None, max_tokens: int | None) -> int | None:
        """How many of a prompt's last tokens a `truncate_prompt_tokens` of `count` keeps."""
        if count == -1:
            return max(self.info.max_model_len - (1 if max_tokens is None else max_tokens), 1)
        return count

    def _check_params(self, params: SamplingParams) -> None:
        self.check_in_vocabulary("stop_token_ids", params.stop_token_ids)
        self.check_in_vocabulary("logit_bias", params.logit_bias)
        self.check_in_vocabulary("allowed_token_ids", params.allowed_token_ids)
        for name in ("logprobs", "prompt_logprobs"):
            if (getattr(params, name) or 0) > self.config.max_logprobs:
                raise RequestError(
                    f"{name} is {getattr(params, name)}, but max_logprobs is {self.config.max_logprobs}", name
                )
        if params.n > self._most_samples:
            raise RequestError(f"n is {params.n:,}, but the limit is {self._most_samples:,}", "n")
        if params.stop:
            self.require_tokenizer("stop", "stop")

    def check_in_vocabulary(self, name: str, token_ids: Any, param: str | None = None) -> None:
        """Raises RequestError for an id that the model lacks. The message says `name`, which is the default `param`."""
        for token in (min(token_ids), max(token_ids)) if token_ids else ():
            if not 0 <= token < self.info.vocab_size:
                message = f"{name} has token id {token}, outside the vocabulary of {self.info.vocab_size:,}"
                raise RequestError(message, param or name)


def _cache_salt(prompt: Prompt) -> bytes:
    salt = hashlib.sha256(ascii(prompt.cache_salt).encode()).digest()[:16] if prompt.cache_salt else b""
    return hashlib.sha256(prompt.adapter.digest + salt).digest()[:16] if prompt.adapter else salt


def _sample_seed(seed: int, index: int) -> int:
    """A sample's 64-bit seed. It is hashed, so that the second sample of one seed is not the first of the next."""
    return int.from_bytes(hashlib.sha256(f"{seed:x}:{index}".encode()).digest()[:8])
