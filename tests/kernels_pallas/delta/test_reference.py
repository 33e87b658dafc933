import jax
import pytest

from meshserve.kernels_pallas.delta.cases import delta_error, random_delta_case
from meshserve.kernels_pallas.delta.reference import XlaDeltaRule


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize(
    ("step", "counts"), [("decode", [1, 1, 0, 4, 1, 0]), ("prefill", [1, 300, 64, 0, 3, 9, 65, 0])]
)
def test_the_delta_rule_equals_its_definition(on_gpu, step, counts):
    case = random_delta_case(counts, heads=4, key_heads=2, key_dim=12, value_dim=10, tokens=sum(counts) + 5)
    assert delta_error(case, jax.jit(getattr(XlaDeltaRule(on_gpu), step))(*case)) < 2e-5
