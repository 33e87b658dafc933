"""One prompt's samples in progress, between the engine's updates and the caller's results."""

import copy
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np

from meshserve.serving.frontend.inputs.requests import Prompt
from meshserve.serving.frontend.inputs.tokenizer import Tokenizer
from meshserve.serving.frontend.outputs.completion import Completion, join, logprob_entry
from meshserve.serving.protocol.engine_messages import TokenLogprobs, TokenRequest, TokenUpdate
from meshserve.serving.protocol.outputs import CompletionOutput, RequestOutput, RequestStateStats
from meshserve.serving.protocol.sampling_params import SamplingParams


class Generation:
    """One prompt's samples in progress. One thread may add to it while another takes from it."""

    def __init__(
        self,
        request_id: str,
        prompt: Prompt,
        requests: list[TokenRequest],
        tokenizer: Tokenizer | None,
        params: SamplingParams | None = None,
    ) -> None:
        self.request_id = request_id
        self.requests = requests
        self.prompt = prompt
        self.params = params or requests[0].params
        self.lora_request: Any = None
        # The first sample's, once it has been submitted.
        self.stats: RequestStateStats | None = None
        self._tokenizer = tokenizer if self.params.detokenize else None
        self._open = {each.id: Completion(index, each, tokenizer, prompt.reply) for index, each in enumerate(requests)}
        self._deltas: deque[CompletionOutput] = deque()
        self._finishes_taken = 0
        self._prompt_logprobs: list[TokenLogprobs] | None = None
        # They come first in a stream, whichever sample does.
        self._awaits_prompt_logprobs = requests[0].params.prompt_logprobs is not None
        self.cached_tokens = 0
        # A pooling model's vector, which it gives in place of tokens.
        self.pooled: np.ndarray | None = None
        # Whether its result is to say where its KV pages can be had, and that answer.
        self.returns_kv_source = False
        self.kv_transfer_params: dict[str, Any] | None = None
        self._error: Exception | None = None
        self._wake: Callable[[Generation], object] = lambda _: None
        self._streaming = False
        # Another thread may abort it.
        self._adding = threading.Lock()

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    @property
    def backlog(self) -> int:
        """The tokens and logprobs that are waiting to be taken, as a measure of the work that that will be."""
        return len(self._deltas) * (1 if self.params.logprobs is None else 2 + self.params.logprobs)

    def listen(self, wake: Callable[["Generation"], object], *, streaming: bool) -> None:
        """`wake` is called when there is something to take: any delta if streaming, or else the whole result."""
        self._wake = wake
        # `best_of` has nothing to show until all its samples can be ranked.
        self._streaming = streaming and len(self.requests) == self.params.n

    def add(self, update: TokenUpdate, on_finish: Callable[[int, str], object]) -> bool:
        """Takes in a token, and returns whether its sample has finished. `on_finish` hears so before the listener."""
        if update.cached_tokens and update.request_id == self.requests[0].id:
            self.cached_tokens = update.cached_tokens
        self.pooled = update.pooled
        if update.prompt_logprobs is not None:
            self._prompt_logprobs = update.prompt_logprobs
            self._awaits_prompt_logprobs = False
        with self._adding:
            if not (completion := self._open.get(update.request_id)):
                return False
            delta = completion.add(update)
            if delta.finish_reason:
                on_finish(update.request_id, delta.finish_reason)
            self._add_delta(update.request_id, delta)
        return delta.finished()

    def abort(self) -> None:
        """Ends the unfinished samples with what they have."""
        with self._adding:
            for request_id, completion in list(self._open.items()):
                self._add_delta(request_id, completion.end("abort"))

    def fail(self, error: Exception) -> None:
        self._error = error
        self._wake(self)

    def take(self) -> RequestOutput | None:
        """What is new since the last call, if anything. A slow reader gets larger deltas, not a longer queue."""
        if self._error:
            # Each reader gets a traceback of its own.
            raise copy.copy(self._error)
        if self._awaits_prompt_logprobs and self.requests[0].id in self._open:
            return None
        by_index = defaultdict(list)
        for _ in range(len(self._deltas)):
            delta = self._deltas.popleft()
            by_index[delta.index].append(delta)
        if not by_index:
            return None
        outputs = [join(by_index[index]) for index in sorted(by_index)]
        self._finishes_taken += sum(output.finished() for output in outputs)
        prompt_logprobs = None
        if self._prompt_logprobs is not None:
            # Made here, since the thread that adds is the one that every other request waits for.
            prompt_logprobs = [None, *(logprob_entry(each, self._tokenizer) for each in self._prompt_logprobs)]
            self._prompt_logprobs = None
        finished = self._finishes_taken == len(self.requests)
        return RequestOutput(
            self.request_id,
            self.prompt.text,
            self.prompt.token_ids,
            prompt_logprobs,
            self._best(outputs) if len(self.requests) > self.params.n else outputs,
            finished,
            self.cached_tokens,
            self.stats,
            self.lora_request,
            self.kv_transfer_params if finished else None,
        )

    def _best(self, outputs: list[CompletionOutput]) -> list[CompletionOutput]:
        """The `n` likeliest of `best_of` samples."""
        best = sorted(outputs, key=lambda output: -(output.cumulative_logprob or 0))[: self.params.n]
        for index, output in enumerate(best):
            output.index = index
            if self.params.logprobs is None:
                output.logprobs = None
        return best

    def _add_delta(self, request_id: int, delta: CompletionOutput) -> None:
        self._deltas.append(delta)
        if delta.finished():
            del self._open[request_id]
        if self._streaming or not self._open:
            self._wake(self)
