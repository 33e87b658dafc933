"""The speeds that one H100 should reach with Llama-3.1-8B in bfloat16, or where it says so in AWQ."""

from collections.abc import Mapping
from typing import NamedTuple

from gpu_checks.results import Result

Figures = dict[str, float]


class Target(NamedTuple):
    """A figure to reach, or with `at_most` to stay under."""

    subject: str
    goal: float
    format: str
    at_most: bool = False

    def verdict(self, figure: float | None, on_cpu: bool) -> str:
        goal = f"{'at most' if self.at_most else 'at least'} {self.format.format(self.goal)}"
        if figure is None:
            return f"unmeasured  {self.subject}: {goal}"
        is_met = figure <= self.goal if self.at_most else figure >= self.goal
        verdict = "CPU only" if on_cpu else "met" if is_met else "missed"
        return f"{verdict:10}  {self.subject}: {self.format.format(figure)}, for {goal}"


TARGETS = {
    "one_stream": Target("one stream", 175, "{:,.1f} tokens/s"),
    "awq_stream": Target("one stream in AWQ", 1.7, "{:.2f} times bfloat16's speed"),
    "many_streams": Target("1,000 requests of 128 to 384 tokens in and out", 13_000, "{:,.0f} output tokens/s"),
    "many_streams_top_p": Target("the same with top-p", 13_000, "{:,.0f} output tokens/s"),
    "decode": Target("decode attention, 64 rows of 4,096", 0.8, "{:.1%} of measured bandwidth"),
    "prefill": Target("prefill attention, 4,096 tokens", 0.7, "{:.1%} of cuDNN's speed"),
    "ready": Target("ready, with a warm compilation cache", 30, "{:.1f} s", at_most=True),
}


def target_figures(found: Mapping[str, Result]) -> Figures:
    """The figures that tasks have recorded under a target's key."""
    return {name: figure for result in found.values() for name, figure in result.figures.items() if name in TARGETS}


def verdicts(figures: Figures, on_cpu: bool) -> str:
    return "\n".join(target.verdict(figures.get(name), on_cpu) for name, target in TARGETS.items())
