"""`Directions`: a basis defined by a few direction vectors."""

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from hookpatch.errors import InputError
from hookpatch.hooks.tensors import convert_to_tensor
from hookpatch.utils import files

# With a smaller relative singular value, rounding error would dominate float32 latents.
_RANK_RTOL = 1e-5


class Directions:
    """A basis whose latents are the coefficients of an activation along the given directions.

    Example:
        >>> import torch
        >>> basis = hp.Directions([3.0, 4.0])
        >>> basis.encode(torch.tensor([6.0, 8.0]))
        tensor([2.])

    `Site("resid_post", basis=basis)` then addresses the span of the directions, and writing 0 to
    it projects that span out. A latent is a multiple of its row of `matrix`, so pass unit vectors
    to get latents that are lengths.

    Args:
        matrix: `[k, d]`, or `[d]` for one direction. The rows need not be orthonormal.
    """

    def __init__(self, matrix: Tensor | np.ndarray | list) -> None:
        tensor = convert_to_tensor(matrix)
        if tensor.ndim not in (1, 2) or not tensor.numel() or not tensor.isfinite().all():
            raise InputError(
                f"Directions takes finite numbers as [k, d] or [d], not {tuple(tensor.shape)}."
            )
        dtype = torch.promote_types(tensor.dtype, torch.float32)
        self.matrix = torch.atleast_2d(tensor).to(dtype, copy=True)
        """The directions, `[k, d]`."""
        self._inverse = _compute_pseudoinverse(self.matrix.cpu().double()).to(self.matrix)

    def encode(self, x: Tensor) -> Tensor:
        """Return the latents, `[..., k]`, of the orthogonal projection of `x` onto the span."""
        return x @ self._inverse.to(x)

    def decode(self, codes: Tensor) -> Tensor:
        """Return the sum of the directions, weighted by `codes`."""
        return codes @ self.matrix.to(codes)

    def __repr__(self) -> str:
        return "<Directions: {} of {}>".format(*self.matrix.shape)

    def save(self, path: files.PathLike) -> None:
        """Write one safetensors file, which `hp.load` reads."""
        matrix = xr.DataArray(self.matrix.detach().cpu().numpy(), dims=["direction", "d"])
        files.save_arrays(path, "directions", {"matrix": matrix}, {})

    @classmethod
    def load(cls, path: files.PathLike) -> Directions:
        with files.load_arrays(path, "directions") as (arrays, _):
            return cls(arrays["matrix"].values)


def _compute_pseudoinverse(matrix: Tensor) -> Tensor:
    norms = matrix.norm(dim=1, keepdim=True)
    unit_rows = matrix / norms.where(norms > 0, 1)
    rank = int(torch.linalg.matrix_rank(unit_rows.detach(), rtol=_RANK_RTOL))
    if rank < len(matrix):
        raise InputError(
            f"These {len(matrix)} direction(s) of {matrix.shape[1]} numbers span only {rank} "
            "dimension(s), so their coefficients would be ambiguous. Each row is one direction."
        )
    return torch.linalg.pinv(unit_rows) / norms.T
