"""Attention on a GPU: cuDNN or flash attention, and FlexAttention when documents are masked."""

import pytest
import torch

from megatrain.kernels import attention, document_mask
from megatrain.model.context_parallel import ContextGroup, ContextParallel
from tests.kernels.attention_oracle import check, reference
from tests.small import assemble, new_trainer, relative_error, share, small_config, snapshot, worst_error

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("sizes", "length"), [((192, 128), 512), ((48, 32), 333), ((10, 8), 12)])
def test_matches_the_formula(masked, sizes, length):
    """Documents are long enough for some blocks to be skipped, and others to be wholly visible."""
    check((2, 1, length), sizes, masked, torch.bfloat16, 1e-2, "cuda", ends=2 / length)


def test_a_context_parallel_ranks_queries_match_the_formula():
    chunk = 75  # so one block of queries has both chunks, and the last blocks of queries and of keys are partial
    positions = torch.arange(4 * chunk, device="cuda").view(4, -1)[::3].flatten()
    check((1, 1, 4 * chunk), (48, 32), True, torch.bfloat16, 1e-2, "cuda", ends=0.5 / chunk, positions=positions)


def test_without_gradients_at_a_length_that_128_does_not_divide():
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 2, 200, 64, device="cuda").bfloat16()
    documents = (torch.rand(2, 200, device="cuda") < 0.02).cumsum(1)
    with torch.no_grad():
        found = attention(q, k, v, 0.1, document_mask(documents))
    assert relative_error(found, reference(q, k, v, 0.1, documents)) < 1e-2


@pytest.mark.parametrize("masked", [False, True])
def test_recomputing_the_projections_changes_no_gradient(masked):
    def gradients(recompute):
        trainer = new_trainer(small_config(f"data.mask_documents={masked}", f"train.recompute={recompute}"))
        trainer.forward_backward(share(trainer))
        return assemble(snapshot(trainer, grads=True))

    error, name = worst_error(gradients("projections"), gradients("none"))
    assert error < 1e-6, name


def test_a_cuda_graph_deals_the_chunks_of_its_present_documents():
    group = ContextGroup()
    group.rank, group.size = 1, 2
    first, second = (torch.arange(1024)[None] // length for length in (1024, 300))
    documents, graph = first.cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        positions = ContextParallel.by_cost(group, documents, 4).positions(512, documents.device)
    documents.copy_(second)
    graph.replay()
    stale, expected = (ContextParallel.by_cost(group, each, 4).positions(512, each.device) for each in (first, second))
    assert positions.tolist() == expected.tolist() != stale.tolist()
