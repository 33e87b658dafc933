"""The settings and results of embedding, classifying and scoring, in vLLM's shapes."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from meshserve.serving.protocol.errors import error_param
from meshserve.serving.util import checks


@dataclass(kw_only=True)
class PoolingParams:
    """The settings of a request to a model that embeds or classifies. None takes the model's own."""

    # Cuts an embedding to its first numbers, before it is normalized.
    dimensions: int | None = None
    # Whether an embedding is normalized, or a classifier's logits become probabilities.
    use_activation: bool | None = None
    # The older spelling of `use_activation`.
    normalize: bool | None = None
    # Keeps this many of an input's first tokens, and -1 as many as fit. Without it, a longer input is an error.
    truncate_prompt_tokens: int | None = None
    # As in sentence-transformers, the name of one of the model's texts to put before each input, such as "query".
    prompt_name: str | None = None
    # vLLM's name for the method that these are for. The method that is called decides.
    task: str | None = None

    def __post_init__(self) -> None:
        for name, least in (("dimensions", 1), ("truncate_prompt_tokens", -1)):
            if (value := getattr(self, name)) is not None:
                with error_param(name, prefix=False):
                    setattr(self, name, checks.integer(name, value, least))
        if self.use_activation is None:
            self.use_activation = self.normalize
        if self.use_activation is not None:
            with error_param("use_activation", prefix=False):
                self.use_activation = checks.boolean("use_activation", self.use_activation)


@dataclass
class EmbeddingOutput:
    """An input's embedding."""

    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class ClassificationOutput:
    """An input's probability for each class, or its logits if the activation is off."""

    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass
class ScoringOutput:
    """A reranker's score for a pair of texts, or the cosine similarity of their embeddings."""

    score: float


Output = TypeVar("Output", EmbeddingOutput, ClassificationOutput, ScoringOutput)


@dataclass
class PoolingRequestOutput(Generic[Output]):
    """The result for one input, or for one pair."""

    request_id: str
    outputs: Output
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    finished: bool = True


def listed_texts(name: str, given: Any) -> list[str]:
    """The queries or the documents of a score. Each is a string, or has one as its "text" or "prompt"."""
    with error_param(name, prefix=False):
        listed = [given] if isinstance(given, str | Mapping) else checks.items(name, given)
        texts = [each.get("prompt", each.get("text")) if isinstance(each, Mapping) else each for each in listed]
        if not texts:
            raise ValueError(f"{name} is empty")
        if not all(isinstance(text, str) for text in texts):
            raise ValueError(f"{name} must be a string or a list of strings, not {reprlib.repr(given)}")
    return texts
