"""An engine's metrics, under vLLM's names. They need no library, since `LLM` must run without the server's."""

import bisect
import collections
import itertools
import time
from collections.abc import Iterable
from typing import NamedTuple

from meshserve.serving.frontend.outputs.generation import Generation
from meshserve.serving.protocol.engine_messages import EngineLoad, StepReport, TokenRequest, TokenUpdate
from meshserve.serving.protocol.metrics import Counter, Gauge, Histogram, Metric, Vector
from meshserve.serving.protocol.outputs import RequestStateStats

_SECONDS = tuple(round(digit * 10.0**power, 4) for power in range(-3, 4) for digit in (1, 1.5, 2.5, 4, 6))
_TOKENS = tuple(digit * 10.0**power for power in range(7) for digit in (1, 2, 5))
_HISTOGRAMS = {
    "time_to_first_token_seconds": "Time to the first token.",
    "inter_token_latency_seconds": "Time from one token to the next.",
    "request_time_per_output_token_seconds": "Its mean over a sample.",
    "e2e_request_latency_seconds": "Time to the last token.",
    "request_queue_time_seconds": "Time until a sample is first scheduled.",
    "request_prefill_time_seconds": "Time from then to its first token.",
    "request_decode_time_seconds": "Time from its first token to its last.",
    "request_inference_time_seconds": "The last two together.",
    "request_prompt_tokens": "Tokens in a sample's prompt.",
    "request_generation_tokens": "Tokens in its output.",
    "request_max_num_generation_tokens": "Tokens in the longest of a prompt's samples.",
    "request_params_n": "Samples of a prompt.",
    "request_params_max_tokens": "Tokens that a sample may have.",
    "iteration_tokens_total": "Tokens that a step generated, and those of the prompts that it finished.",
}
_COUNTERS = {
    "prompt_tokens": "Tokens in prompts.",
    "generation_tokens": "Tokens generated.",
    "prefix_cache_queries": "Prompt tokens looked for in the prefix cache.",
    "prefix_cache_hits": "Prompt tokens found there.",
    "admission_rejections": "Requests refused because the queue was full.",
}
# Each follows a field of `EngineLoad`.
_ENGINE_COUNTERS = {
    "num_preemptions": ("preemptions", "Samples that gave up their pages."),
    "spec_decode_num_drafts": ("drafts", "Drafts that were verified."),
    "spec_decode_num_draft_tokens": ("draft_tokens", "Tokens in them."),
    "spec_decode_num_accepted_tokens": ("accepted_tokens", "Those that were accepted."),
}
DESCRIPTIONS = {
    **_HISTOGRAMS,
    **_COUNTERS,
    **{name: description for name, (_, description) in _ENGINE_COUNTERS.items()},
    "spec_decode_num_accepted_tokens_per_pos": "The same by position in the draft.",
    "external_prefix_cache_hits": "Prompt tokens whose pages came from host memory or another replica.",
    "request_success": "Samples that have ended.",
    "num_requests_running": "Samples in the batch.",
    "num_requests_waiting": "Samples in the queue.",
    "kv_cache_usage_perc": "Fraction of the KV cache that running samples hold.",
}


class _Distribution:
    def __init__(self, bounds: tuple[float, ...]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += 1
        self._sum += value

    def read(self, name: str, labels: dict[str, str]) -> Histogram:
        totals = list(itertools.accumulate(self._counts))
        buckets = dict(zip([*map(str, self._bounds), "+Inf"], totals, strict=True))
        return Histogram(name, labels, totals[-1], self._sum, buckets)


class OpenSample(NamedTuple):
    """A sample that has been submitted, and has not ended."""

    request: TokenRequest
    stats: RequestStateStats
    # By `time.monotonic`.
    arrived: float
    # The lengths of its prompt's samples that have ended.
    lengths: list[int]


class Metrics:
    """Counters, gauges and histograms. Times are those of single samples, from their request's arrival."""

    def __init__(self, model_name: str) -> None:
        self.labels = {"model_name": model_name}
        self.load = EngineLoad()
        self.num_pages = 1
        self.counts = dict.fromkeys(_COUNTERS, 0)
        # By request id.
        self.samples: dict[int, OpenSample] = {}
        self._finishes: collections.Counter[str] = collections.Counter()
        self._histograms = {name: _Distribution(_SECONDS if "seconds" in name else _TOKENS) for name in _HISTOGRAMS}

    def start(self, generation: Generation, arrived: float | None) -> None:
        """Starts to time a prompt's samples."""
        now = time.monotonic()
        arrived = arrived or now
        lengths: list[int] = []
        for request in reversed(generation.requests):
            generation.stats = RequestStateStats(time.time() - (now - arrived), now)
            self.samples[request.id] = OpenSample(request, generation.stats, arrived, lengths)

    def step(self, report: StepReport, updates: Iterable[TokenUpdate]) -> None:
        """Counts a step's tokens, and takes in the engine's load."""
        self.load = report.load
        now = time.monotonic()
        for request_id in report.admitted:
            if sample := self.samples.get(request_id):
                sample.stats.scheduled_ts = sample.stats.scheduled_ts or now
        observe_gap = self._histograms["inter_token_latency_seconds"].observe
        generated = 0
        computed = 0
        for update in updates:
            if sample := self.samples.get(update.request_id):
                stats = sample.stats
                if stats.num_generation_tokens:
                    observe_gap(now - stats.last_token_ts)
                else:
                    self._count_first_token(sample, update.cached_tokens, now)
                    computed += len(sample.request.prompt) - update.cached_tokens
                stats.last_token_ts = now
                stats.num_generation_tokens += 1
                generated += update.pooled is None
        self.counts["generation_tokens"] += generated
        if generated or computed:
            self._histograms["iteration_tokens_total"].observe(generated + computed)

    def finish(self, request_id: int, reason: str) -> None:
        """Records the end of a sample, unless that has been done."""
        if not (sample := self.samples.pop(request_id, None)):
            return
        request, stats, arrived, lengths = sample
        self._finishes[reason] += 1
        tokens = stats.num_generation_tokens
        decoding = stats.last_token_ts - stats.first_token_ts
        values = {"request_time_per_output_token_seconds": decoding / (tokens - 1)} if tokens > 1 else {}
        if reason != "abort":
            values |= {
                "e2e_request_latency_seconds": stats.last_token_ts - arrived,
                "request_queue_time_seconds": stats.scheduled_ts - stats.queued_ts,
                "request_prefill_time_seconds": stats.first_token_ts - stats.scheduled_ts,
                "request_decode_time_seconds": decoding,
                "request_inference_time_seconds": stats.last_token_ts - stats.scheduled_ts,
                "request_prompt_tokens": len(request.prompt),
                "request_generation_tokens": tokens,
                "request_params_max_tokens": request.max_tokens,
            }
            lengths.append(tokens)
            if len(lengths) == request.params.n:
                values |= {"request_max_num_generation_tokens": max(lengths), "request_params_n": len(lengths)}
        for name, value in values.items():
            self._histograms[name].observe(value)

    def read(self) -> list[Metric]:
        load = self.load
        labels = self.labels
        totals = self.counts | {name: getattr(load, field) for name, (field, _) in _ENGINE_COUNTERS.items()}
        totals["external_prefix_cache_hits"] = load.loaded_tokens
        finishes = self._finishes.copy().items()
        return [
            Gauge("vllm:num_requests_running", labels, load.running),
            Gauge("vllm:num_requests_waiting", labels, load.waiting),
            Gauge("vllm:kv_cache_usage_perc", labels, load.pages_in_use / self.num_pages),
            *(Counter(f"vllm:{name}", labels, total) for name, total in totals.items()),
            *(Counter("vllm:request_success", labels | {"finished_reason": why}, total) for why, total in finishes),
            Vector("vllm:spec_decode_num_accepted_tokens_per_pos", labels, list(load.accepted_by_position)),
            *(histogram.read(f"vllm:{name}", labels) for name, histogram in self._histograms.items()),
        ]

    def _count_first_token(self, sample: OpenSample, cached_tokens: int, now: float) -> None:
        stats = sample.stats
        stats.scheduled_ts = stats.scheduled_ts or now
        stats.first_token_ts = now
        stats.first_token_latency = now - sample.arrived
        self._histograms["time_to_first_token_seconds"].observe(stats.first_token_latency)
        self.counts["prompt_tokens"] += len(sample.request.prompt)
        self.counts["prefix_cache_queries"] += len(sample.request.prompt)
        self.counts["prefix_cache_hits"] += cached_tokens
