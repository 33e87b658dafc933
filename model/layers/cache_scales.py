"""The scales that a checkpoint has calibrated for one layer's FP8 KV cache."""

from jaxtyping import Array, Float

from meshserve.model.layers.weight import Placement, Weight, WeightSlice
from meshserve.sharding.dims import unsplit

CACHE_SCALE_NAMES = "k_scale", "v_scale"


class HasCacheScales:
    """An attention layer whose keys and values may be divided by a scale as they are cached.

    The queries are multiplied by the keys' scale, and the result by the values', so no kernel needs to know.
    """

    k_scale: Weight
    v_scale: Weight
    has_cache_scales = False

    def declare_cache_scales(self, placement: Placement) -> None:
        self.has_cache_scales = True
        for name in CACHE_SCALE_NAMES:
            setattr(self, name, placement.weight(WeightSlice((unsplit(1),)), dtype="float32"))

    def scaled(self, x: Float[Array, "..."], name: str, power: int = 1) -> Float[Array, "..."]:
        return (x * getattr(self, name)[...] ** power).astype(x.dtype) if self.has_cache_scales else x
