"""Qwen's image encoders: a transformer with rope over rows and columns, and an MLP that merges squares of patches."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from meshserve.model.layers.linear import Linear
from meshserve.model.layers.mlp import GatedMLP, PlainMLP
from meshserve.model.layers.norm import LayerNorm, RMSNorm
from meshserve.model.layers.rope import Rotation
from meshserve.model.layers.weight import Placement, WeightSlice
from meshserve.model.vision.config import VisionConfig
from meshserve.model.vision.encoder import ImageEncoder
from meshserve.model.vision.patches import Patches, attend, axial_angles
from meshserve.model.vision.qwen_vl import QwenTowerConfig
from meshserve.sharding.dims import split_heads, unsplit

_NORM_EPS = 1e-6


class QwenEncoder(ImageEncoder):
    """Encodes one whole image. A feature is the last merger's output, followed by each DeepStack merger's."""

    def __init__(self, config: VisionConfig, hidden_size: int, placement: Placement) -> None:
        assert isinstance(config.tower, QwenTowerConfig)
        super().__init__(config, hidden_size * (1 + len(config.tower.deepstack_blocks)), placement)
        self.tower = tower = config.tower
        hidden = unsplit(tower.hidden_size)
        patch = unsplit(tower.patch_size)
        projection = {
            "weight": placement.weight(WeightSlice((hidden, unsplit(3), unsplit(tower.frames), patch, patch)))
        }
        if tower.table_side:
            projection["bias"] = placement.weight(WeightSlice((hidden,)))
            self.pos_embed = nnx.Dict(weight=placement.weight(WeightSlice((unsplit(tower.table_side**2), hidden))))
        self.patch_embed = nnx.Dict(proj=nnx.Dict(projection))
        self.blocks = nnx.List(_Block(tower, placement) for _ in range(tower.layers))
        joined = tower.hidden_size * config.merge**2
        self.merger = _Merger(tower, tower.hidden_size, joined, hidden_size, placement)
        self.deepstack_merger_list = nnx.List(
            _Merger(tower, joined, joined, hidden_size, placement) for _ in tower.deepstack_blocks
        )

    def _encode(self, pixels: Array, grid: Array) -> Array:
        tower = self.tower
        merge = self.config.merge
        patches = Patches.of(pixels, grid, merge)
        windows = patches.segments
        if tower.window:
            # A window's patches must be adjacent. The sort is stable, so each square's stay together.
            numbers = patches.rows // tower.window * grid[1] + patches.columns // tower.window
            order = jnp.argsort(jnp.where(patches.segments < 0, jnp.iinfo(jnp.int32).max, numbers))
            patches, windows = jax.tree.map(lambda x: x[order], (patches, jnp.where(windows < 0, -1, numbers)))

        x = self._embed(patches, grid * merge)
        head_dim = tower.hidden_size // tower.heads
        halves = [axial_angles(along, head_dim, tower.rope_theta) for along in (patches.rows, patches.columns)]
        angles = jnp.concatenate(halves, axis=2)
        rotation = Rotation(jnp.cos(angles), jnp.sin(angles))
        deepstack = []
        for number, block in enumerate(self.blocks):
            x = block(x, rotation, patches.segments if number in tower.full_attention_blocks else windows)
            if number in tower.deepstack_blocks:
                deepstack.append(self.deepstack_merger_list[tower.deepstack_blocks.index(number)](x))
        features = jnp.concatenate([self.merger(x), *deepstack], axis=1)
        return features[jnp.argsort(order[:: merge**2])] if tower.window else features

    def _embed(self, patches: Patches, sides: Int[Array, " 2"]) -> Float[Array, "patches hidden"]:
        projection = self.patch_embed["proj"]
        frames = jnp.stack([patches.pixels] * self.tower.frames, axis=1)
        precision = lax.Precision.HIGHEST if self.dtype == jnp.float32 else None
        x = jnp.einsum("nfijc,hcfij->nh", frames, projection["weight"][...], precision=precision)
        if not (side := self.tower.table_side):
            return x
        table = self.pos_embed["weight"][...].reshape(side, side, -1)
        positions = sum(
            table.at[row, column].get(mode="clip") * (row_weight * column_weight)[:, None]
            for row, row_weight in _neighbours(patches.rows, sides[0], side)
            for column, column_weight in _neighbours(patches.columns, sides[1], side)
        )
        return x + projection["bias"][...] + jnp.asarray(positions, x.dtype)


def _neighbours(coordinates: Array, length: Array, side: int) -> list[tuple[Array, Array]]:
    """The two entries of the table that linear interpolation weighs, with the ends of both axes aligned."""
    place = coordinates.astype(jnp.float32) * (side - 1) / jnp.maximum(length - 1, 1)
    before = place.astype(jnp.int32)
    return [(before, 1 - (place - before)), (before + 1, place - before)]


def _norm(tower: QwenTowerConfig, size: int, placement: Placement) -> RMSNorm | LayerNorm:
    return (RMSNorm if tower.window else LayerNorm)(unsplit(size), _NORM_EPS, placement)


class _Merger(nnx.Module):
    """Normalizes runs of `norm_size` channels, and projects each square's patches to one feature."""

    def __init__(self, tower: QwenTowerConfig, norm_size: int, joined: int, outputs: int, placement: Placement) -> None:
        self.sizes = norm_size, joined
        self.norm = _norm(tower, norm_size, placement)
        self.projector = PlainMLP((joined, joined, outputs), "gelu", placement, bias=True)

    def __call__(self, x: Float[Array, "patches hidden"]) -> Float[Array, "features outputs"]:
        norm_size, joined = self.sizes
        return self.projector(self.norm(x.reshape(-1, norm_size)).reshape(-1, joined))


class _Block(nnx.Module):
    def __init__(self, tower: QwenTowerConfig, placement: Placement) -> None:
        size = tower.hidden_size
        self.mesh = placement.mesh
        self.head_dim = size // tower.heads
        heads = split_heads(placement.mesh, tower.heads, tower.heads)[0].times(self.head_dim)
        self.norm1 = _norm(tower, size, placement)
        self.norm2 = _norm(tower, size, placement)
        self.attn = nnx.Dict(
            qkv=Linear(unsplit(size), dict.fromkeys("qkv", heads), placement, bias=True, stored_fused=True),
            proj=Linear(heads, unsplit(size), placement, bias=True),
        )
        self.mlp = (
            GatedMLP(size, tower.mlp_size, tower.activation, placement, bias=True)
            if tower.window
            else PlainMLP((size, tower.mlp_size, size), tower.activation, placement, bias=True)
        )

    # Jitted so that it is traced once for all the blocks.
    @jax.jit
    def __call__(self, x: Float[Array, "patches hidden"], rotation: Rotation, segments: Array) -> Array:
        projected = self.attn["qkv"].split_outputs(self.norm1(x))
        queries, keys, values = (y.reshape(len(x), -1, self.head_dim) for y in projected)
        x += self.attn["proj"](
            attend(self.mesh, [rotation(queries), rotation(keys), values], segments, self.head_dim**-0.5)
        )
        return x + self.mlp(self.norm2(x))
