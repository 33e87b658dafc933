"""Reads a dispatched step's arrays back as tokens and logprobs, or as pooled vectors."""

from collections.abc import Callable
from typing import NamedTuple

from meshserve.serving.engine.interface import StepOutput, TokenResult
from meshserve.serving.engine.scheduler.output import Chunk
from meshserve.serving.protocol.engine_messages import TokenLogprobs
from meshserve.serving.protocol.step_inputs import SamplerOutput

# A chunk, a position of it whose logits are needed, and that position's index among the step's tokens.
Row = tuple[Chunk, int, int]


class PendingStep(NamedTuple):
    """A step in flight on the devices, with the rows that its arrays stand for."""

    wait: Callable[[], list[SamplerOutput]]
    # The batches of prompt positions. One more has the fast-path decodes, and then the other sampled rows.
    prompt_rows: list[list[Row]]
    decodes: int
    sampled_rows: list[Row]
    has_drafts: bool

    def result(self) -> StepOutput:
        outputs = self.wait()
        batches = zip(self.prompt_rows, outputs, strict=False)
        prompt = [result for batch in batches for result in _results(*batch, "prompt_logprobs")]
        decoded = outputs[-1].token_ids[: self.decodes].tolist() if self.decodes else []
        sampled = _results(self.sampled_rows, outputs[-1], "logprobs", self.decodes) if self.sampled_rows else []
        return StepOutput(decoded, prompt, accepted(self.sampled_rows, sampled) if self.has_drafts else sampled)


class PendingPooling(NamedTuple):
    """A pooling model's step in flight, which has a row for each chunk."""

    wait: Callable[[], list[SamplerOutput]]
    chunks: list[Chunk]

    def result(self) -> StepOutput:
        (output,) = self.wait()
        rows = zip(self.chunks, output.pooled, strict=False)
        # Copied, so that one result does not keep its whole step's alive.
        return StepOutput([], [], [], tuple((chunk.sequence, vector.copy()) for chunk, vector in rows if chunk.samples))


def _results(rows: list[Row], output: SamplerOutput, setting: str, first: int = 0) -> list[TokenResult]:
    token_ids, *columns = (array[first : first + len(rows)].tolist() for array in (output.token_ids, *output.logprobs))
    results: list[TokenResult] = []
    for number, (chunk, _, _) in enumerate(rows):
        logprobs = None
        if columns and (count := getattr(chunk.sequence.request.params, setting)) is not None:
            logprob, rank, top_ids, top_logprobs = (column[number] for column in columns)
            logprobs = TokenLogprobs(token_ids[number], logprob, rank, top_ids[:count], top_logprobs[:count])
        results.append((chunk.sequence, token_ids[number], logprobs))
    return results


def accepted(rows: list[Row], results: list[TokenResult]) -> list[TokenResult]:
    """Drops the tokens that follow a rejected draft token.

    A token depends on its seed, position and context alone, so the rest are just what single steps would give.
    """
    kept: list[TokenResult] = []
    is_kept = True
    for (chunk, position, _), result in zip(rows, results, strict=True):
        drafted = chunk.draft_tokens_up_to(position)
        is_kept = not drafted or (is_kept and kept[-1][1] == chunk.draft[drafted - 1])
        if is_kept:
            kept.append(result)
    return kept
