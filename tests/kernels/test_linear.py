import pytest
import torch

from offbeat.kernels import ops


@pytest.mark.parametrize("size", [8, 576, 2056])
@pytest.mark.parametrize("columns", [[4], [64, 64], [40, 4, 12]])
def test_the_product_is_torchs_and_a_row_gets_the_same_bits_in_any_batch(size, columns):
    seeded = {"generator": torch.Generator().manual_seed(size)}
    weights = [torch.randn(count, size, **seeded) for count in columns]
    inputs, bias = torch.randn(1, 101, size, **seeded), torch.randn(sum(columns), **seeded)
    found = (layer := ops.linear_with(weights, bias))(inputs)
    expected = torch.nn.functional.linear(inputs.double(), torch.cat(weights).double(), bias.double())
    torch.testing.assert_close(found, expected.float(), atol=2e-4, rtol=0)
    for rows in (0, 1, 2, 3, 7, 49):
        assert torch.equal(layer(inputs[0, 5 : 5 + rows]), found[0, 5 : 5 + rows])


def test_other_shapes_and_types_are_left_to_torch():
    assert ops.fits_linear(torch.zeros(4, 8))
    assert not any(
        map(ops.fits_linear, (torch.zeros(5, 8), torch.zeros(4, 12), torch.zeros(4, 8).bfloat16()))
    )
