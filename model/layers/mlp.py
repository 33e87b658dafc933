import jax
from flax import nnx
from jaxtyping import Array, Float

from meshserve.model.layers.linear import Linear
from meshserve.model.layers.weight import Placement
from meshserve.sharding.dims import Dim


class GatedMLP(nnx.Module):
    def __init__(self, hidden: Dim, inner: Dim, place: Placement, *, bias: bool) -> None:
        self.gate_up_proj = Linear(hidden, {"gate_proj": inner, "up_proj": inner}, place, bias=bias)
        self.down_proj = Linear(inner, hidden, place, bias=bias)

    def __call__(self, x: Float[Array, "tokens hidden"]) -> Float[Array, "tokens hidden"]:
        gate, up = self.gate_up_proj.each(x)
        return self.down_proj(jax.nn.silu(gate) * up)
