import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_block_mask, create_mask

from megatrain.kernels import attention, blocked_attention, matmul
from megatrain.kernels.masked_attention import block_mask
from tests.kernels.attention_oracle import check
from tests.small import relative_error


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(8, 150)),
    sizes=st.sampled_from([(12, 8), (8, 12), (8, 8)]),
    masked=st.booleans(),
    scores_at_once=st.sampled_from([1, 20_000, 1 << 18]),
)
def test_matches_the_formula(shape, sizes, masked, scores_at_once):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocked_attention, "SCORES_AT_ONCE", scores_at_once)
        check(shape, sizes, masked, torch.float32, 1e-5)


def test_bf16_is_as_exact_as_its_rounding():
    check((2, 2, 140), (48, 32), True, torch.bfloat16, 4e-3)


def test_saves_only_its_inputs_and_output():
    q, k, v = (torch.randn(1, 2, 300, size).bfloat16().requires_grad_() for size in (24, 24, 16))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.nbytes) or x, lambda x: x):
        out = attention(q, k, v, 1.0)
    assert sum(saved) == q.nbytes + k.nbytes + v.nbytes + out.nbytes


def test_matmul_rounds_once():
    torch.manual_seed(0)
    a, b = torch.randn(3, 5, 700).bfloat16(), torch.randn(700, 9).bfloat16()
    assert matmul(a, b).dtype == torch.bfloat16
    assert relative_error(matmul(a, b), a.double() @ b.double()) < 2**-8


@given(st.integers(1, 700), st.sampled_from([0, 0.002, 0.01, 0.2]))
def test_the_block_mask_is_the_one_that_torch_finds_by_testing_every_pair(length, ends):
    documents = (torch.rand(2, length, generator=torch.Generator().manual_seed(length)) < ends).cumsum(1)
    ours, padded = block_mask(documents), length + -length % 128
    theirs = create_block_mask(ours.mask_mod, 2, None, padded, padded, "cpu")
    for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"):
        assert torch.equal(getattr(ours, name), getattr(theirs, name)), name
    visible = (documents[:, None, :, None] == documents[:, None, None]).tril()
    assert torch.equal(create_mask(ours.mask_mod, 2, 1, length, length, "cpu"), visible)


def two_chunks(chunk, rank, ranks):
    return torch.arange(2 * ranks * chunk).view(-1, chunk)[[rank, -1 - rank]].flatten()


@pytest.mark.parametrize(("chunk", "rank", "ends"), [(1, 0, 0), (70, 0, 0), (70, 1, 0.02), (70, 2, 0.02)])
def test_some_of_the_queries_match_their_rows_of_the_formula(chunk, rank, ends):
    check((2, 2, 6 * chunk), (12, 8), True, torch.float32, 1e-5, ends=ends, positions=two_chunks(chunk, rank, 3))


@pytest.mark.parametrize(("chunk", "rank", "ends"), [(3, 1, 0.2), (128, 0, 0), (256, 1, 0.004), (200, 0, 0.004)])
def test_the_block_mask_of_some_queries_lists_every_visible_pair_and_no_block_without_one(chunk, rank, ends):
    documents = (torch.rand(2, 4 * chunk, generator=torch.Generator().manual_seed(chunk)) < ends).cumsum(1)
    positions = two_chunks(chunk, rank, 2)
    ours, visible = block_mask(documents, positions), (documents[:, None, :, None] == documents[:, None, None]).tril()
    visible = visible[:, :, positions]
    assert torch.equal(create_mask(ours.mask_mod, 2, 1, 2 * chunk, 4 * chunk, "cpu"), visible)
    needed = torch.nn.functional.max_pool2d(visible.float(), 128, ceil_mode=True)
    assert (ours.to_dense() >= needed).all()
    if chunk % 128 == 0:  # otherwise one block of queries straddles the chunks, and takes the keys between them too
        theirs = create_block_mask(ours.mask_mod, 2, None, 2 * chunk, 4 * chunk, "cpu")
        assert torch.equal(ours.to_dense(), needed) and torch.equal(ours.full_kv_indices, theirs.full_kv_indices)
        assert torch.equal(ours.full_kv_num_blocks, theirs.full_kv_num_blocks)
