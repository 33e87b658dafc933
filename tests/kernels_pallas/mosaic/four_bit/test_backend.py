"""Packing 4-bit weights for the GPU kernel, and which layers it leaves to XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("jax", minversion="0.11")

from meshserve.kernels_pallas.four_bit.cases import declared_weight, pack_and_multiply, random_weight
from meshserve.kernels_pallas.four_bit.reference import XlaFourBitMatmul
from meshserve.kernels_pallas.mosaic import MosaicFourBitMatmul
from tests.gpu_targets import TARGETS
from tests.kernels_pallas.mosaic.four_bit.kinds import KINDS

MATMUL = MosaicFourBitMatmul(TARGETS["a100"].card)


@pytest.mark.parametrize(("kind", "outputs"), [("AWQ", 192), ("NVFP4", 4224)])
def test_unpacking_undoes_packing(kind, outputs):
    weight = random_weight(declared_weight(outputs, 256, **KINDS[kind]))

    @jax.jit
    def there_and_back(weight):
        packed = jax.tree.map_with_path(lambda path, array: MATMUL.pack(array, path[0].name, weight, 1), weight)
        return packed, MATMUL.unpack(packed, 1)

    packed, unpacked = there_and_back(weight)
    assert jax.tree.map(jax.typeof, packed) == jax.tree.map(jax.typeof, weight)
    assert (packed.codes != weight.codes).any()
    jax.tree.map(np.testing.assert_array_equal, unpacked, weight)


@pytest.mark.parametrize(
    ("sizes", "dtype", "reason"),
    [
        ((128, 96, 32), jnp.bfloat16, "not 128 x 96"),
        ((64, 64, 32), jnp.bfloat16, "not 64 x 64"),
        ((128, 64, 8), jnp.float16, "groups of 16, 32, 64 or 128, not 8"),
        ((128, 64, 32), jnp.float32, "not float32"),
    ],
)
def test_a_layer_that_the_kernel_does_not_take_is_multiplied_by_xla(sizes, dtype, reason):
    weight = random_weight(declared_weight(*sizes))
    assert reason in MATMUL.left_to_xla(weight, 1, dtype)
    x = np.random.default_rng(0).standard_normal((2, sizes[1])).astype(dtype)
    multiply = jax.jit(pack_and_multiply, static_argnums=0)
    np.testing.assert_array_equal(multiply(MATMUL, x, weight), multiply(XlaFourBitMatmul(), x, weight))
