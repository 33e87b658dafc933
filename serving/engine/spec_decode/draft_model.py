"""Draft tokens from a smaller model."""

import dataclasses
import itertools

from meshserve.serving.engine.interface import Runner
from meshserve.serving.engine.scheduler.scheduler import Scheduler
from meshserve.serving.engine.scheduler.sequence import Sequence
from meshserve.serving.protocol.sampling_params import SamplingParams

# After each miss a sequence goes without drafts for four times as many tokens, up to this many.
_LONGEST_BACKOFF = 256
# The settings that do not depend on the generated tokens, which a rejected draft would falsify.
_SHARED_SETTINGS = "temperature", "top_p", "top_k", "min_p"


class ModelDrafter:
    """A `Drafter` that runs a draft model, with a scheduler and a KV cache of its own."""

    def __init__(self, runner: Runner, vocab_size: int, *, prefix_caching: bool) -> None:
        self._runner = runner
        self._vocab_size = vocab_size
        self._scheduler = Scheduler(runner.capacity, prefix_caching=prefix_caching)
        # From the served sequences to their copies here, which fall behind while nothing is drafted for them.
        self._copies: dict[Sequence, Sequence] = {}

    def should_draft(self, sequence: Sequence) -> bool:
        backoff = min(4**sequence.misses, _LONGEST_BACKOFF) if sequence.misses > 1 else 0
        return sequence.drafted_at + backoff <= len(sequence.token_ids) < self._runner.capacity.max_model_len

    def propose(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        # Those that have ended or been preempted, there or here.
        for gone in [each for each, copy in self._copies.items() if None in (each.slot, copy.slot)]:
            self._scheduler.remove(self._copies.pop(gone).request.id)
        drafts: dict[Sequence, list[int]] = {self._catch_up(sequence, n): [] for sequence, n in counts.items()}
        # Each step takes its token from the one before on the device, so the host waits only once.
        steps = []
        while (batch := self._scheduler.schedule()).chunks:
            self._runner.execute(batch)
            steps.append(self._runner.sample(batch, {}))
        for step in steps:
            for copy, token_id, _ in step.result().sampled_tokens:
                drafts[copy].append(token_id)
        by_sequence = {sequence: self._known(drafts[self._copies[sequence]]) for sequence in counts}
        for copy in drafts:
            copy.in_flight = 0
            copy.final_length = 0
            copy.computed = min(copy.computed, len(copy.token_ids))
        return by_sequence

    def _catch_up(self, sequence: Sequence, count: int) -> Sequence:
        """Returns the draft model's copy of a sequence, brought up to date and set to generate `count` tokens."""
        if sequence not in self._copies:
            # With the same seed and settings, the two models draw the same token wherever they nearly agree.
            request = sequence.request
            bias = {n: value for n, value in (request.params.logit_bias or {}).items() if n < self._runner.vocab_size}
            params = SamplingParams(logit_bias=bias, **{key: getattr(request.params, key) for key in _SHARED_SETTINGS})
            prompt = self._readable(sequence.token_ids)
            plain = dataclasses.replace(
                request,
                prompt=prompt,
                params=params,
                stop_token_ids=frozenset(),
                images=(),
                adapter=None,
                generated=None,
            )
            self._copies[sequence] = self._scheduler.add(plain)
        copy = self._copies[sequence]
        copy.token_ids += self._readable(sequence.token_ids[len(copy.token_ids) :])
        copy.computed = min(copy.computed, len(copy.token_ids) - 1)
        copy.final_length = min(len(copy.token_ids) + count, self._runner.capacity.max_model_len)
        return copy

    def _readable(self, token_ids: list[int]) -> list[int]:
        """Replaces the tokens that the draft model lacks, such as an image's."""
        return [token_id if token_id < self._runner.vocab_size else 0 for token_id in token_ids]

    def _known(self, token_ids: list[int]) -> list[int]:
        """Cuts a draft at the first token that the served model lacks. Vocabularies may be padded differently."""
        return [*itertools.takewhile(self._vocab_size.__gt__, token_ids)]
