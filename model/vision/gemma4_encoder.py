"""Gemma 4's image encoder: a transformer like its text model, with rope over two axes, and then average pooling."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from meshserve.model.layers.activations import activation
from meshserve.model.layers.linear import Linear
from meshserve.model.layers.norm import RMSNorm, rms_normalized
from meshserve.model.layers.rope import Rotation
from meshserve.model.layers.weight import Placement, WeightSlice
from meshserve.model.vision.config import VisionConfig
from meshserve.model.vision.encoder import ImageEncoder
from meshserve.model.vision.gemma4 import Gemma4TowerConfig
from meshserve.model.vision.patches import Patches, attend, axial_angles
from meshserve.sharding.dims import Dim, split, split_heads, unsplit


class Gemma4Encoder(ImageEncoder):
    """Encodes one whole image."""

    def __init__(self, config: VisionConfig, hidden_size: int, placement: Placement) -> None:
        super().__init__(config, hidden_size, placement)
        assert isinstance(config.tower, Gemma4TowerConfig)
        self.tower = tower = config.tower
        hidden = unsplit(tower.hidden_size)
        self.patch_embedder: Any = nnx.Dict(
            input_proj=Linear(unsplit(3 * tower.patch_size**2), hidden, placement),
            position_embedding_table=placement.weight(WeightSlice((unsplit(2), unsplit(tower.max_side), hidden))),
        )
        self.layers = nnx.List(_Layer(tower, placement) for _ in range(tower.layers))
        if tower.standardizes:
            self.std_bias = placement.weight(WeightSlice((hidden,)))
            self.std_scale = placement.weight(WeightSlice((hidden,)))
        self.embedding_projection = Linear(hidden, unsplit(hidden_size), placement)

    def _encode(self, pixels: Array, grid: Array) -> Array:
        tower = self.tower
        patches = Patches.of(pixels, grid, self.config.merge)
        coordinates = patches.columns, patches.rows
        x = self.patch_embedder["input_proj"](2 * patches.pixels.reshape(len(patches.pixels), -1) - 1)
        table = self.patch_embedder["position_embedding_table"][...]
        x += sum(table.at[axis, along].get(mode="clip") for axis, along in enumerate(coordinates))
        angles = [axial_angles(along, tower.head_dim, tower.rope_theta) for along in coordinates]
        rotations = [Rotation(jnp.cos(each), jnp.sin(each)) for each in angles]
        for layer in self.layers:
            x = layer(x, rotations, patches.segments)
        pooled = x.reshape(-1, self.config.merge**2, x.shape[1]).mean(axis=1, dtype=jnp.float32) * x.shape[1] ** 0.5
        if tower.standardizes:
            pooled = (pooled - self.std_bias[...]) * self.std_scale[...]
        return self.embedding_projection(rms_normalized(pooled, tower.norm_eps).astype(x.dtype))


class _ClippedLinear(nnx.Module):
    def __init__(self, inputs: Dim, outputs: Dim, tower: Gemma4TowerConfig, placement: Placement) -> None:
        self.clips = tower.clips
        self.linear = Linear(inputs, outputs, placement)
        for name in ("input_min", "input_max", "output_min", "output_max") if tower.clips else ():
            setattr(self, name, placement.weight(WeightSlice((unsplit(1),))))

    def __call__(self, x: Float[Array, "patches in"]) -> Float[Array, "patches out"]:
        return self._clipped(self.linear(self._clipped(x, "input")), "output")

    def _clipped(self, x: Array, side: str) -> Array:
        return x.clip(*(getattr(self, f"{side}_{end}")[...] for end in ("min", "max"))) if self.clips else x


class _Layer(nnx.Module):
    def __init__(self, tower: Gemma4TowerConfig, placement: Placement) -> None:
        self.mesh = placement.mesh
        self.tower = tower
        self.activate = activation(tower.activation)
        hidden = unsplit(tower.hidden_size)
        inner = split(placement.mesh, "mlp", tower.mlp_size)
        queries, keys = (dim.times(tower.head_dim) for dim in split_heads(self.mesh, tower.heads, tower.kv_heads))

        def linears(**dims: tuple[Dim, Dim]) -> dict[str, _ClippedLinear]:
            return {f"{name}_proj": _ClippedLinear(*own, tower, placement) for name, own in dims.items()}

        self.self_attn = nnx.Dict(
            **linears(q=(hidden, queries), k=(hidden, keys), v=(hidden, keys), o=(queries, hidden)),
            q_norm=RMSNorm(unsplit(tower.head_dim), tower.norm_eps, placement),
            k_norm=RMSNorm(unsplit(tower.head_dim), tower.norm_eps, placement),
        )
        self.mlp = nnx.Dict(linears(gate=(hidden, inner), up=(hidden, inner), down=(inner, hidden)))
        self.input_layernorm = RMSNorm(hidden, tower.norm_eps, placement)
        self.post_attention_layernorm = RMSNorm(hidden, tower.norm_eps, placement)
        self.pre_feedforward_layernorm = RMSNorm(hidden, tower.norm_eps, placement)
        self.post_feedforward_layernorm = RMSNorm(hidden, tower.norm_eps, placement)

    # Jitted so that it is traced once for all the layers.
    @jax.jit
    def __call__(self, x: Float[Array, "patches hidden"], rotations: list[Rotation], segments: Array) -> Array:
        x += self.post_attention_layernorm(self._attend(self.input_layernorm(x), rotations, segments))
        normed = self.pre_feedforward_layernorm(x)
        gated = self.activate(self.mlp["gate_proj"](normed)) * self.mlp["up_proj"](normed)
        return x + self.post_feedforward_layernorm(self.mlp["down_proj"](gated))

    def _attend(self, x: Array, rotations: list[Rotation], segments: Array) -> Array:
        modules = self.self_attn
        queries, keys, values = (modules[f"{name}_proj"](x).reshape(len(x), -1, self.tower.head_dim) for name in "qkv")

        def rotated(y: Array) -> Array:
            halves = zip(rotations, jnp.split(y, 2, axis=2), strict=True)
            return jnp.concatenate([rotation(half) for rotation, half in halves], axis=2)

        queries = rotated(modules["q_norm"](queries))
        keys = rotated(modules["k_norm"](keys))
        values = rms_normalized(values, self.tower.norm_eps).astype(x.dtype)
        group = queries.shape[1] // keys.shape[1]
        qkv = [queries, keys.repeat(group, axis=1), values.repeat(group, axis=1)]
        return modules["o_proj"](attend(self.mesh, qkv, segments, scale=1))
