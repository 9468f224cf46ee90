"""Attention and its gradients, against the textbook formula in FP64."""

import torch

from megatrain.kernels import attention, document_mask
from tests.small import relative_error


def reference(q, k, v, scale, documents):
    own = torch.arange(q.shape[1], device=q.device) // (q.shape[1] // k.shape[1])
    k, v = k.double()[:, own], v.double()[:, own]
    visible = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool, device=q.device).tril()
    if documents is not None:
        visible = visible & (documents[:, None, :, None] == documents[:, None, None, :])
    return (q.double() @ k.double().mT * scale).masked_fill(~visible, -torch.inf).softmax(-1) @ v.double()


def check(shape, sizes, masked, dtype, tolerance, device="cpu", ends=0.05, positions=None, group=1):
    """With `positions`, only those tokens have queries. Each head of keys has `group` heads of queries."""
    torch.manual_seed(0)
    batch, heads, length = shape
    q, k, v, grad = (
        torch.randn(batch, length, heads * count, size, device=device).to(dtype).transpose(1, 2).requires_grad_()
        for count, size in ((group, sizes[0]), (1, sizes[0]), (1, sizes[1]), (group, sizes[1]))
    )
    documents = (torch.rand(batch, length, device=device) < ends).cumsum(1) if masked else None
    own = slice(None) if positions is None else positions
    found = attention(q[:, :, own], k, v, 0.11, document_mask(documents, positions) if masked else None)
    expected, grad = reference(q, k, v, 0.11, documents)[:, :, own], grad[:, :, own]
    assert found.dtype == dtype
    assert relative_error(found, expected) < tolerance
    gradients = (torch.autograd.grad(out, (q, k, v), grad.to(out.dtype)) for out in (found, expected))
    for got, want in zip(*gradients, strict=True):
        assert relative_error(got, want) < tolerance
