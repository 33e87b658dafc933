"""The speeds that one H100 should reach with Llama-3.1-8B in bfloat16."""

from typing import NamedTuple

Figures = dict[str, float]


class Target(NamedTuple):
    subject: str
    goal: float
    format: str
    at_most: bool = False

    def verdict(self, figure: float | None) -> str:
        goal = f"{'at most' if self.at_most else 'at least'} {self.format.format(self.goal)}"
        if figure is None:
            return f"unmeasured  {self.subject}: {goal}"
        is_met = figure <= self.goal if self.at_most else figure >= self.goal
        return f"{'met' if is_met else 'missed':10}  {self.subject}: {self.format.format(figure)}, for {goal}"


TARGETS = {
    "one_stream": Target("one stream", 175, "{:,.1f} tokens/s"),
    "many_streams": Target("1,000 requests of 256 in and 256 out", 13_000, "{:,.0f} output tokens/s"),
    "decode": Target("decode attention, 64 rows of 4,096", 0.8, "{:.1%} of measured bandwidth"),
    "prefill": Target("prefill attention, 4,096 tokens", 0.7, "{:.1%} of cuDNN's speed"),
    "ready": Target("ready, with a warm compilation cache", 30, "{:.1f} s", at_most=True),
}


def verdicts(figures: Figures, prefix: str) -> str:
    return "\n".join(prefix + target.verdict(figures.get(name)) for name, target in TARGETS.items())
