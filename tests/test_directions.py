"""`hp.Directions`: a basis made of a few vectors."""

import numpy as np
import pytest
import torch

import hookpatch as hp

from support.cases import assert_close


def test_latents_match_least_squares_for_any_row_scale():
    rows, x = torch.randn(3, 8) * torch.tensor([[1e-3], [1], [1e3]]), torch.randn(5, 8)
    basis = hp.Directions(rows)
    codes = np.linalg.lstsq(rows.double().numpy().T, x.double().numpy().T)[0].T
    assert_close(basis.encode(x) / torch.tensor(codes), torch.ones(5, 3), 1)
    assert_close(basis.decode(basis.encode(x)), codes @ rows.numpy(), 1)


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        ([[1, 2], [2, 4]], "span only 1"),
        (torch.zeros(4), "span only 0"),
        (torch.randn(8, 2), "Each row is one direction"),
        ([1, float("nan")], "finite numbers"),
        (torch.ones(2, 2, 2), r"\[k, d\] or \[d\]"),
    ],
)
def test_invalid_direction_matrices_raise(matrix, message):
    with pytest.raises(hp.InputError, match=message):
        hp.Directions(matrix)
