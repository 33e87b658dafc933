"""The image encoder, which turns tiles of pixels into features that stand in for token embeddings."""

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from meshserve.model.layers.linear import Linear
from meshserve.model.layers.mlp import PlainMLP
from meshserve.model.layers.norm import RMSNorm
from meshserve.model.layers.weight import Placement, WeightSlice
from meshserve.model.vision.config import TowerConfig, VisionConfig
from meshserve.model.vision.tower import Tower
from meshserve.sharding.dims import unsplit


class ImageEncoder(nnx.Module):
    """A vision tower, and the projector from its patches to the decoder's hidden size."""

    def __init__(self, config: VisionConfig, width: int, placement: Placement) -> None:
        self.config = config
        self.dtype = placement.dtype
        # Of a feature: the decoder's hidden size, or a multiple of it if later layers are fed too.
        self.width = width

    def __call__(
        self, tiles: Shaped[Array, "tiles ..."], grid: Int[Array, " 2"]
    ) -> Float[Array, "tiles features width"]:
        """`grid` has the rows and columns of the image's features, if it is encoded whole."""
        tiling = self.config.tiling
        pixels = ((tiles.astype(jnp.float32) - tiling.mean) / tiling.deviation).astype(self.dtype)
        return self._encode(pixels, grid).reshape(len(tiles), tiling.tile_features, self.width)

    def _encode(self, pixels: Array, grid: Array) -> Array:
        raise NotImplementedError


class PoolingTileEncoder(ImageEncoder):
    """Gemma 3's encoder: SigLIP, whose patches are averaged in squares, normalized and projected."""

    def __init__(self, config: VisionConfig, hidden_size: int, placement: Placement) -> None:
        super().__init__(config, hidden_size, placement)
        assert isinstance(config.tower, TowerConfig)
        features = unsplit(config.tower.hidden_size)
        self.tower = Tower(config.tower, placement)
        self.mm_soft_emb_norm = RMSNorm(features, config.tower.norm_eps, placement, offset=1)
        self.mm_input_projection_weight = placement.weight(WeightSlice((features, unsplit(hidden_size))))

    def _encode(self, pixels: Array, grid: Array) -> Array:
        pooled = _in_squares(self.tower(pixels), self.config.merge).mean(axis=1, dtype=jnp.float32).astype(self.dtype)
        precision = lax.Precision.HIGHEST if self.dtype == jnp.float32 else None
        return jnp.dot(self.mm_soft_emb_norm(pooled), self.mm_input_projection_weight[...], precision=precision)


class TileEncoder(ImageEncoder):
    """CLIP or SigLIP, whose patches are projected singly or side by side in squares."""

    def __init__(self, config: VisionConfig, hidden_size: int, placement: Placement) -> None:
        super().__init__(config, hidden_size, placement)
        assert isinstance(config.tower, TowerConfig)
        self.tower = Tower(config.tower, placement)
        joined = config.tower.hidden_size * config.merge**2
        bias = config.projector_bias
        self.projector = (
            PlainMLP((joined, hidden_size, hidden_size), config.projector_activation, placement, bias=bias)
            if config.projector_activation
            else Linear(unsplit(joined), unsplit(hidden_size), placement, bias=bias)
        )
        separator = unsplit(joined if config.projects_separators else hidden_size)
        for number, axes in enumerate(config.separator_axes):
            setattr(self, f"separator_{number}", placement.weight(WeightSlice((*[unsplit(1)] * axes, separator))))

    def _encode(self, pixels: Array, grid: Array) -> Array:
        squares = _in_squares(self.tower(pixels), self.config.merge)
        return self.projector(squares.reshape(len(squares), -1))

    def separators(self) -> Float[Array, "separators hidden"]:
        numbers = range(len(self.config.separator_axes))
        learned = jnp.stack([getattr(self, f"separator_{number}")[...].ravel() for number in numbers])
        return self.projector(learned) if self.config.projects_separators else learned


def _in_squares(patches: Float[Array, "tiles side side hidden"], merge: int) -> Float[Array, "features patches hidden"]:
    tiles, side, _, hidden = patches.shape
    squares = patches.reshape(tiles, side // merge, merge, side // merge, merge, hidden).swapaxes(2, 3)
    return squares.reshape(-1, merge**2, hidden)
