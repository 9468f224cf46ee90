"""Muon's orthogonalisation: a Newton-Schulz iteration that takes a matrix's singular values towards 1.

The matrix X is first divided by its Frobenius norm, so that no singular value is above 1. Each step is then

    X ← a·X + (b·XXᵀ + c·(XXᵀ)²)·X

which keeps the singular vectors, and maps each singular value s to a·s + b·s³ + c·s⁵. That takes three GEMMs.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatrain.kernels.matmul import compute_dtype
from megatrain.spec.muon import Coefficients


def orthogonalise(matrices: Tensor, iteration: Sequence[Coefficients]) -> Tensor:
    """Iterates on a batch [n, rows, columns], in its own dtype. A matrix of zeros stays zero."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = _normalise(matrices.mT if is_tall else matrices)  # XXᵀ is then the smaller of the two Gram matrices
    wide = compute_dtype(x)  # FP32 on a CPU without BF16 instructions, with each result rounded as a GPU would
    for a, b, c in iteration:
        x = x.to(wide)
        gram = torch.bmm(x, x.mT).to(matrices.dtype).to(wide)
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c).to(matrices.dtype).to(wide)
        x = torch.baddbmm(x, polynomial, x, beta=a).to(matrices.dtype)
    return x.mT if is_tall else x


def _normalise(x: Tensor) -> Tensor:
    """Divides each matrix by its Frobenius norm, however small that is.

    Clipping a huge gradient norm can leave other matrices' gradients far below the usual ε of 1e-7, and with such an ε
    their training would stall. So there is none. Dividing by the largest value first keeps the squares from
    underflowing, and summing row by row keeps a CPU's long FP32 sums accurate.
    """
    largest = torch.linalg.vector_norm(x, torch.inf, (1, 2), keepdim=True).float()
    scaled = x / largest.clamp(min=torch.finfo(torch.float32).tiny)  # in FP32, and at most 1
    row_norms = torch.linalg.vector_norm(scaled, dim=2, keepdim=True)
    return scaled.div_(torch.linalg.vector_norm(row_norms, dim=1, keepdim=True).clamp(min=1)).to(x.dtype)
