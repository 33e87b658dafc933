"""One prompt's samples in progress, between the engine's updates and the caller's results."""

import copy
from collections import defaultdict, deque
from collections.abc import Callable

import numpy as np

from meshserve.serving.frontend.inputs.requests import Prompt
from meshserve.serving.frontend.inputs.tokenizer import Tokenizer
from meshserve.serving.frontend.outputs.completion import Completion, join, logprob_entry
from meshserve.serving.protocol.engine_messages import TokenRequest, TokenUpdate
from meshserve.serving.protocol.outputs import CompletionOutput, Logprob, RequestOutput


class Generation:
    """One prompt's samples in progress. One thread may add to it while another takes from it."""

    def __init__(
        self, request_id: str, prompt: Prompt, requests: list[TokenRequest], tokenizer: Tokenizer | None
    ) -> None:
        self.request_id = request_id
        self.requests = requests
        self.prompt = prompt
        self._tokenizer = tokenizer
        self._open = {request.id: Completion(index, request, tokenizer) for index, request in enumerate(requests)}
        self._deltas: deque[CompletionOutput] = deque()
        self._finishes_taken = 0
        self._prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        # They come first in a stream, whichever sample does.
        self._awaits_prompt_logprobs = requests[0].params.prompt_logprobs is not None
        self.cached_tokens = 0
        # A pooling model's vector, which it gives in place of tokens.
        self.pooled: np.ndarray | None = None
        self._error: Exception | None = None
        self._wake: Callable[[Generation], object] = lambda _: None
        self._streaming = False

    def listen(self, wake: Callable[["Generation"], object], *, streaming: bool) -> None:
        """`wake` is called when there is something to take: any delta if streaming, or else the whole result."""
        self._wake = wake
        self._streaming = streaming

    def add(self, update: TokenUpdate) -> bool:
        """Takes in a token from the engine, and returns whether its sample has finished."""
        if update.cached_tokens and update.request_id == self.requests[0].id:
            self.cached_tokens = update.cached_tokens
        self.pooled = update.pooled
        if update.prompt_logprobs is not None:
            self._prompt_logprobs = [
                None,
                *(logprob_entry(logprobs, self._tokenizer) for logprobs in update.prompt_logprobs),
            ]
            self._awaits_prompt_logprobs = False
        delta = self._open[update.request_id].add(update)
        self._add_delta(update.request_id, delta)
        return delta.finished()

    def abort(self) -> None:
        """Ends the unfinished samples with what they have."""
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
        prompt_logprobs = self._prompt_logprobs
        self._prompt_logprobs = None
        finished = self._finishes_taken == len(self.requests)
        text = self.prompt.text
        token_ids = self.prompt.token_ids
        return RequestOutput(self.request_id, text, token_ids, prompt_logprobs, outputs, finished, self.cached_tokens)

    def _add_delta(self, request_id: int, delta: CompletionOutput) -> None:
        self._deltas.append(delta)
        if delta.finished():
            del self._open[request_id]
        if self._streaming or not self._open:
            self._wake(self)
