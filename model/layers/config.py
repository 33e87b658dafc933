"""A decoder's sizes and options, as data. Each layer has its own."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Protocol

from meshserve.model.layers.cache_spec import CacheSpec
from meshserve.model.layers.rope import Rope
from meshserve.model.layers.weight import Placement
from meshserve.model.pooling.config import PoolerConfig


class MixerConfig(Protocol):
    """Describes the part of a layer that mixes tokens: attention of some kind, or a recurrence."""

    @property
    def rope(self) -> Rope | None: ...

    def cache_spec(self, placement: Placement) -> CacheSpec: ...

    def build(self, decoder: "DecoderConfig", placement: Placement) -> Any:
        """Declares a module that takes `(x, rotation, cache, batch)`, and returns its output and the new cache."""


class DraftHeadConfig(Protocol):
    """Describes a speculation head, which drafts tokens from a model's own hidden states."""

    @property
    def tapped_layers(self) -> tuple[int, ...]:
        """The layers whose inputs it reads. With none, it reads the model's last hidden state."""

    def build(self, decoder: "DecoderConfig", placement: Placement) -> Any:
        """Declares a `DraftHead` for this model."""

    def stored_names(self, name: str) -> list[str]:
        """The names that a checkpoint may have for one of its tensors."""


@dataclass(frozen=True)
class GroupedRouting:
    """DeepSeek's routing: sigmoid scores, a learned bias for the choice alone, and only the best groups of experts."""

    groups: int
    groups_per_token: int
    # Multiplies the routing weights.
    scale: float


@dataclass(frozen=True)
class ClampedSwiGLU:
    """gpt-oss's activation: (up + 1) * gate * sigmoid(alpha * gate), with both inputs clamped."""

    limit: float
    alpha: float


@dataclass(frozen=True)
class ExpertsConfig:
    """The sizes and routing of a mixture of experts."""

    count: int
    per_token: int
    mlp_size: int
    # Whether the chosen experts' routing weights are scaled to add up to one.
    renormalized: bool = True
    # None for a softmax over all the experts.
    routing: GroupedRouting | None = None
    # On the router and the experts.
    bias: bool = False
    # None for the decoder's own activation.
    clamped: ClampedSwiGLU | None = None
    # The width of an expert that every token has besides, and whether a sigmoid gate weighs it.
    shared_size: int = 0
    shared_gate: bool = False
    # The grouped kernels need a device's slice of an expert to be a multiple of this wide.
    alignment: int = 64

    def __post_init__(self) -> None:
        groups = self.routing.groups if self.routing else 1
        chosen_groups = self.routing.groups_per_token if self.routing else 1
        if self.count % groups or chosen_groups > groups:
            raise ValueError(f"{self.count} experts cannot form {groups} groups, of which a token has {chosen_groups}")
        if self.per_token > self.count // groups * chosen_groups:
            raise ValueError(
                f"each token cannot have {self.per_token} of {self.count // groups * chosen_groups} experts"
            )

    def idle_fraction(self, tokens: float) -> float:
        """The expected fraction of experts that get no token, if this many are routed at random."""
        return (1 - self.per_token / self.count) ** tokens


@dataclass(frozen=True)
class LayerConfig:
    """One layer: a mixer, and then experts if it has them or else a dense MLP."""

    mixer: MixerConfig
    mlp_size: int
    experts: ExpertsConfig | None = None


@dataclass(frozen=True)
class DecoderConfig:
    """The sizes and options of a decoder, which each family reads from its config.json."""

    vocab_size: int
    hidden_size: int
    layers: tuple[LayerConfig, ...]
    norm_eps: float
    tied_head: bool
    activation: str = "silu"
    mlp_bias: bool = False
    # Whether q, k and v are one tensor in the checkpoint, and gate and up another.
    stored_fused: bool = False
    # Whether attention's and the MLP's outputs are normalized, as well as their inputs.
    sandwich_norms: bool = False
    # Added to the norms' weights.
    norm_offset: float = 0
    embedding_scale: float = 1
    logit_cap: float | None = None
    overflows_float16: bool = False
    # An embedder or a classifier has this in place of the head.
    pooler: PoolerConfig | None = None
    draft_head: DraftHeadConfig | None = field(default=None, compare=False)

    # Whether every token of a prompt sees every other, so that a prompt runs in one step.
    is_encoder: ClassVar[bool] = False

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def ropes(self) -> list[Rope]:
        """The distinct ropes of the layers."""
        return list(dict.fromkeys(layer.mixer.rope for layer in self.layers if layer.mixer.rope))

    @property
    def max_positions(self) -> int:
        return max(rope.max_positions for rope in self.ropes)

    @property
    def has_experts(self) -> bool:
        return any(layer.experts for layer in self.layers)

    def with_mixers(self, numbers: Collection[int] | None = None, /, **changes: Any) -> "DecoderConfig":
        """Changes fields of the mixers of these layers, or of all."""
        layers: list[Any] = list(self.layers)
        for number in range(len(layers)) if numbers is None else numbers:
            layers[number] = replace(layers[number], mixer=replace(layers[number].mixer, **changes))
        return replace(self, layers=tuple(layers))

    def with_experts(self, experts: ExpertsConfig, dense_layers: Collection[int] = ()) -> "DecoderConfig":
        layers = (
            layer if number in dense_layers else replace(layer, experts=experts)
            for number, layer in enumerate(self.layers)
        )
        return replace(self, layers=tuple(layers))
