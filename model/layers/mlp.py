"""Dense feed-forward blocks."""

from flax import nnx
from jaxtyping import Array, Float

from meshserve.model.layers.activations import activation
from meshserve.model.layers.linear import Linear, LoRASlotIds
from meshserve.model.layers.weight import Placement
from meshserve.sharding.dims import split


class GatedMLP(nnx.Module):
    """A gated MLP, such as SwiGLU, with its gate and up projections fused."""

    adaptable = "gate_up_proj", "down_proj"

    def __init__(
        self,
        hidden_size: int,
        inner_size: int,
        activation_name: str,
        placement: Placement,
        *,
        bias: bool = False,
        stored_fused: bool = False,
    ) -> None:
        hidden = split(placement.mesh, "hidden", hidden_size)
        inner = split(placement.mesh, "mlp", inner_size, placement.mlp_alignment)
        self.activate = activation(activation_name)
        outputs = {"gate_proj": inner, "up_proj": inner}
        self.gate_up_proj = Linear(hidden, outputs, placement, bias=bias, stored_fused=stored_fused)
        self.down_proj = Linear(inner, hidden, placement, bias=bias)

    def __call__(self, x: Float[Array, "tokens hidden"], adapters: LoRASlotIds = None) -> Float[Array, "tokens hidden"]:
        gate, up = self.gate_up_proj.split_outputs(x, adapters)
        return self.down_proj(self.activate(gate) * up, adapters=adapters)


class PlainMLP(nnx.Module):
    """Two linear layers with an activation between them, as in image encoders and their projectors."""

    def __init__(self, sizes: tuple[int, int, int], activation_name: str, placement: Placement, *, bias: bool) -> None:
        inputs, inner, outputs = map(split, [placement.mesh] * 3, ("hidden", "mlp", "hidden"), sizes)
        self.activate = activation(activation_name)
        self.fc1 = Linear(inputs, inner, placement, bias=bias)
        self.fc2 = Linear(inner, outputs, placement, bias=bias)

    def __call__(self, x: Float[Array, "tokens in"]) -> Float[Array, "tokens out"]:
        return self.fc2(self.activate(self.fc1(x)))
