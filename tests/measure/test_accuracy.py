import pytest
import torch

from inductor_ext.measure import accuracy


def test_the_reference_stays_in_float64_through_weights_and_casts():
    layer, x = torch.nn.Linear(64, 64).half(), torch.randn(8, 64).half()
    reference = accuracy.in_float64(lambda x: layer(x).float().square().type_as(x), (x,))
    assert layer.weight.dtype == torch.float16
    assert torch.equal(reference, layer.double()(x.double()).square())


@pytest.mark.parametrize(("error", "acceptable"), [(0.014, True), (0.016, False), (float("nan"), False)])
def test_an_error_may_be_half_as_large_again_as_eagers(error, acceptable):
    exact = torch.ones(4, dtype=torch.float64)
    assert accuracy.errors(exact + error, exact - 0.01, exact).acceptable is acceptable
