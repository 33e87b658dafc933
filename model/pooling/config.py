"""The settings of a pooling model: an embedder, a reranker or a classifier."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

EMBED = "embed"
CLASSIFY = "classify"
# sentence-transformers' names, in the order in which its older configs concatenate them.
MODES = "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"


@dataclass(frozen=True)
class DenseConfig:
    """A linear layer on the pooled vector, and its activation."""

    # The module's name in the checkpoint.
    name: str
    inputs: int
    outputs: int
    bias: bool = True
    activation: str | None = None
    # For sentence-transformers' Dense, the folder that has its own file of weights.
    folder: str | None = None


@dataclass(frozen=True)
class PoolerConfig:
    """What the devices make of a prompt's hidden states: each mode's vector side by side, through the dense layers."""

    modes: tuple[str, ...]
    dense: tuple[DenseConfig, ...] = ()
    # For a classifier that is made of rows of the language model's head, their tokens, as text or as ids.
    label_tokens: tuple[str | int, ...] = ()
    # Whether its one score is the second token's logit less the first's.
    subtracts_labels: bool = False
    # The default of max_model_len, where that is below the model's context.
    usual_length: int | None = field(default=None, compare=False)

    @property
    def reads_every_token(self) -> bool:
        """Whether it needs the hidden states of tokens that a prefix cache would skip."""
        return self.modes != ("lasttoken",)

    def output_size(self, hidden_size: int) -> int:
        return self.dense[-1].outputs if self.dense else len(self.modes) * hidden_size


@dataclass(frozen=True)
class PoolingConfig:
    """A pooling model's task, its pooler, and what the front end does before and after the engine."""

    task: str
    pooler: PoolerConfig
    # Of the pooler's vector.
    size: int
    # "normalize" for an embedder, and "sigmoid" or "softmax" for a classifier.
    activation: str
    # These two are the defaults of their namesakes in a request.
    use_activation: bool = True
    dimensions: int | None = None
    # The sizes that an embedding may be cut to. None for any.
    allowed_dimensions: tuple[int, ...] | None = None
    # By number, those that the config names.
    labels: Mapping[int, str] = field(default_factory=dict)
    # Texts to put before an input, by name, and whether their tokens are pooled too.
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    include_prompt: bool = True
    lower_case: bool = False
    # The arguments of the chat template, for a reranker that takes its pairs through it.
    template_options: Mapping[str, object] | None = None

    def label_of(self, probabilities: Sequence[float]) -> str | None:
        """The name of the likeliest class, if the config gives one."""
        return self.labels.get(probabilities.index(max(probabilities)))
