"""Beam search, as one-token requests for the beams, whose shared starts the prefix cache holds."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from meshserve.serving.frontend.inputs.requests import Prompt, RequestBuilder
from meshserve.serving.protocol.outputs import Logprob, RequestOutput
from meshserve.serving.protocol.sampling_params import SamplingParams
from meshserve.serving.util import checks


@dataclass
class BeamSearchParams:
    """The settings of a beam search. A beam's score is its logprob over its length to the `length_penalty`."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    # As in vLLM, it does not change the logprobs that beams are ranked by.
    temperature: float = 0.0
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False


@dataclass
class BeamSearchSequence:
    """One beam. `tokens` and `text` begin with the prompt, and `logprobs` has an entry for each token after it."""

    tokens: list[int]
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    cum_logprob: float = 0.0
    text: str | None = None
    finish_reason: str | None = None


@dataclass
class BeamSearchOutput:
    """A prompt's beams, best first."""

    sequences: list[BeamSearchSequence]


def beam_search(
    prompts: list[Prompt],
    params: BeamSearchParams,
    builder: RequestBuilder,
    generate: Callable[[list[Prompt], SamplingParams], list[RequestOutput]],
) -> list[BeamSearchOutput]:
    width = checks.integer("beam_width", params.beam_width, 1)
    if 2 * width > builder.config.max_logprobs:
        raise ValueError(f"beam_width is {width}, which needs an LLM with max_logprobs of at least {2 * width}")
    checks.number("length_penalty", params.length_penalty, -10, 10)
    # Twice the width leaves enough candidates beside those that end.
    one_token = SamplingParams(temperature=0, max_tokens=1, logprobs=2 * width)
    searches = [_Search(prompt, params, builder) for prompt in prompts]
    for _ in range(checks.integer("max_tokens", params.max_tokens, 1)):
        if not (running := [search for search in searches if search.has_room]):
            break
        extended = [search.prompt._replace(token_ids=beam.tokens) for search in running for beam in search.beams]
        entries = iter(entry for result in generate(extended, one_token) for entry in result.outputs[0].logprobs or ())
        for search in running:
            search.extend([next(entries) for _ in search.beams])
    return [search.output() for search in searches]


class _Search:
    def __init__(self, prompt: Prompt, params: BeamSearchParams, builder: RequestBuilder) -> None:
        self.prompt = prompt
        self.beams = [BeamSearchSequence(prompt.token_ids)]
        self._params = params
        self._builder = builder
        self._ended: list[BeamSearchSequence] = []

    @property
    def has_room(self) -> bool:
        return bool(self.beams) and len(self.beams[0].tokens) < self._builder.info.max_model_len

    def extend(self, entries: list[dict[int, Logprob]]) -> None:
        candidates: list[BeamSearchSequence] = []
        for beam, entry in zip(self.beams, entries, strict=True):
            for token_id, item in entry.items():
                ends = token_id in self._builder.eos_token_ids and not self._params.ignore_eos
                shown = [token_id] if not ends or self._params.include_stop_str_in_output else []
                new = BeamSearchSequence(beam.tokens + shown, [*beam.logprobs, entry], beam.cum_logprob + item.logprob)
                new.finish_reason = "stop" if ends else "length"
                (self._ended if ends else candidates).append(new)
        self.beams = self._best(candidates)
        self._ended = self._best(self._ended)

    def output(self) -> BeamSearchOutput:
        best = self._best(self._ended + self.beams)
        for beam in best if self._builder.tokenizer else ():
            beam.text = self._builder.require_tokenizer().backend.decode(beam.tokens)
        return BeamSearchOutput(best)

    def _best(self, beams: list[BeamSearchSequence]) -> list[BeamSearchSequence]:
        def score(beam: BeamSearchSequence) -> float:
            return beam.cum_logprob / math.pow(len(beam.logprobs) or 1, self._params.length_penalty)

        return sorted(beams, key=score, reverse=True)[: self._params.beam_width]
