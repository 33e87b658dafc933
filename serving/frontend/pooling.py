"""Embedding, classifying and scoring, as every API does them: from a request's inputs to its results."""

import reprlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Generic, NamedTuple

import numpy as np

from meshserve.model.pooling.config import CLASSIFY, EMBED, PoolingConfig
from meshserve.serving.frontend.inputs.pooling_prompts import PoolingPrompts
from meshserve.serving.frontend.inputs.requests import Prompt, RequestBuilder
from meshserve.serving.frontend.outputs.generation import Generation
from meshserve.serving.protocol.errors import RequestError, error_param
from meshserve.serving.protocol.pooling import (
    ClassificationOutput,
    EmbeddingOutput,
    Output,
    PoolingParams,
    PoolingRequestOutput,
    ScoringOutput,
    listed_texts,
)
from meshserve.serving.util import checks

_SMALLEST_NORM = 1e-12


class PoolingCall(NamedTuple, Generic[Output]):
    """A checked request: the generations to run, and what gives its results once they have all finished."""

    generations: list[Generation]
    results: Callable[[], list[PoolingRequestOutput[Output]]]

    @property
    def prompt_tokens(self) -> int:
        return sum(len(generation.prompt.token_ids) for generation in self.generations)


class PoolingRequest:
    """One request to a pooling model. Each method checks its inputs, and raises RequestError for a bad one."""

    def __init__(
        self,
        builder: RequestBuilder,
        params: PoolingParams | None,
        next_id: Callable[[], str],
        cache_salt: str | None = None,
        priority: int = 0,
    ) -> None:
        if builder.pooling is None:
            raise RequestError("this model generates text; to embed with it, start it with convert set to embed")
        if not isinstance(params, PoolingParams | None):
            raise RequestError(f"pooling_params must be one PoolingParams, not {reprlib.repr(params)}")
        # Checked again, since a field may have been set after it was made.
        params = replace(params or PoolingParams())
        self._builder = builder
        self._config = builder.pooling
        self._next_id = next_id
        self._priority = priority
        self._prompts = PoolingPrompts(builder, self._config, params, cache_salt)
        self._dimensions = _dimensions(self._config, params.dimensions)
        self._activates = self._config.use_activation if params.use_activation is None else params.use_activation

    def embed(self, inputs: list[Any], *, add_special_tokens: bool = True) -> PoolingCall[EmbeddingOutput]:
        self._require(EMBED, "this model classifies, and gives no embeddings; use classify, score or rerank")
        prompts = self._prompts.singles(inputs, add_special_tokens=add_special_tokens)
        return self._call(prompts, lambda vector: EmbeddingOutput(vector.tolist()))

    def classify(self, inputs: list[Any], *, add_special_tokens: bool = True) -> PoolingCall[ClassificationOutput]:
        self._require(CLASSIFY, "this model embeds, and has no classifier; use embed, score or rerank")
        prompts = self._prompts.singles(inputs, add_special_tokens=add_special_tokens)
        return self._call(prompts, lambda vector: ClassificationOutput(vector.tolist()))

    def score(self, queries: Any, documents: Any, chat_template: str | None = None) -> PoolingCall[ScoringOutput]:
        """Scores one query against each document, or each query against the document beside it."""
        queries = listed_texts("queries", queries)
        documents = listed_texts("documents", documents)
        if len(queries) not in (1, len(documents)):
            message = f"there are {len(queries)} queries and {len(documents)} documents; send one query, or as many"
            raise RequestError(message)
        if self._config.task == EMBED:
            return self._similarities(queries, documents)
        if self._config.size != 1:
            raise RequestError(f"a score needs a classifier with one label, and this has {self._config.size}")
        pairs = list(zip(queries * len(documents) if len(queries) == 1 else queries, documents, strict=True))
        return self._call(self._prompts.pairs(pairs, chat_template), lambda vector: ScoringOutput(vector.item()))

    def _require(self, task: str, message: str) -> None:
        if self._config.task != task:
            raise RequestError(message)

    def _call(self, prompts: list[Prompt], output: Callable[[np.ndarray], Output]) -> PoolingCall[Output]:
        generations = self._generations(prompts)

        def results() -> list[PoolingRequestOutput[Output]]:
            vectors = self._vectors(generations)
            if self._activates:
                vectors = _ACTIVATIONS[self._config.activation](vectors)
            return [_result([each], output(vector)) for each, vector in zip(generations, vectors, strict=True)]

        return PoolingCall(generations, results)

    def _similarities(self, queries: list[str], documents: list[str]) -> PoolingCall[ScoringOutput]:
        with error_param("queries"):
            firsts = self._generations(self._prompts.singles(queries))
        with error_param("documents"):
            seconds = self._generations(self._prompts.singles(documents))

        def results() -> list[PoolingRequestOutput[ScoringOutput]]:
            cosines = (_normalized(self._vectors(firsts)) * _normalized(self._vectors(seconds))).sum(axis=1).tolist()
            return [
                _result([firsts[number % len(firsts)], second], ScoringOutput(cosines[number]))
                for number, second in enumerate(seconds)
            ]

        return PoolingCall(firsts + seconds, results)

    def _generations(self, prompts: list[Prompt]) -> list[Generation]:
        prompts = [each._replace(priority=self._priority) for each in prompts]
        return [Generation(self._next_id(), each, [self._builder.pooling_request(each)], None) for each in prompts]

    def _vectors(self, generations: list[Generation]) -> np.ndarray:
        vectors = [generation.pooled for generation in generations if generation.pooled is not None]
        if len(vectors) < len(generations):
            raise RequestError("the request was aborted")
        stacked = np.array(vectors, np.float32).reshape(-1, self._config.size)[:, : self._dimensions]
        if not np.isfinite(stacked).all():
            raise RequestError(f"the model overflowed in {self._builder.info.dtype}; start it with a wider dtype")
        return stacked


def _dimensions(config: PoolingConfig, requested: int | None) -> int | None:
    if requested is None:
        return config.dimensions
    with error_param("dimensions", prefix=False):
        if config.task != EMBED:
            raise ValueError("dimensions is only for a model that embeds")
        if config.allowed_dimensions is not None:
            checks.one_of("dimensions", requested, sorted(set(config.allowed_dimensions)))
        return checks.integer("dimensions", requested, 1, config.size)


def _result(generations: list[Generation], output: Output) -> PoolingRequestOutput[Output]:
    token_ids = [token for generation in generations for token in generation.prompt.token_ids]
    cached = sum(generation.cached_tokens for generation in generations)
    return PoolingRequestOutput(generations[-1].request_id, output, token_ids, cached)


def _normalized(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), _SMALLEST_NORM)


_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "normalize": _normalized,
    "sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
    "softmax": lambda logits: np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)),
}
