"""The simulated GPU must refuse what a real one refuses, or passing on it would mean little."""

import pytest
import torch
import torch.distributed as dist

from tests.ranks import run_ranks


@pytest.mark.simulated(90, 2)
def test_it_refuses_mixed_devices_and_syncs_and_shows_unwritten_memory():
    from megatrain.kernels.operands import QuantizedTensor
    from megatrain.recipes import FP8_TILES
    from tests.precision.layers import new_precision

    x = torch.ones(2, 128, device="cuda")
    assert x.device == torch.device("cuda", 0) and torch.empty(3, device="cuda").isnan().all()
    for other in (x.cpu(), x.to("cuda:1")):
        with pytest.raises(RuntimeError, match="same device"):
            x + other
    with pytest.raises(RuntimeError, match="generator"):
        torch.randn(2, device="cuda", generator=torch.Generator())
    with pytest.raises(ValueError, match="cannot be accessed from Triton"):
        new_precision("fp8", "triton", "cuda").kernels.dequantize(
            QuantizedTensor(x.to(torch.float8_e4m3fn), torch.ones(2, 1), FP8_TILES)
        )
    torch.cuda.set_sync_debug_mode("error")
    x.to("cpu", non_blocking=True)
    for wait in (x.sum().item, x.tolist, x.nonzero, torch.ones(1).cuda):
        with pytest.raises(RuntimeError, match="synchronizing"):
            wait()


@pytest.mark.simulated(89)
def test_it_refuses_a_kernel_that_needs_more_shared_memory_than_the_gpu_has():
    from dataclasses import replace

    from triton.runtime.errors import OutOfResources

    from megatrain.kernels.cases import cases
    from tests.precision.layers import new_precision

    kernels = replace(new_precision("fp8", "triton", "cuda").kernels, shared_memory=232_448)
    with pytest.raises(OutOfResources, match="shared memory"):
        [case.run() for case in cases(kernels, torch.device("cuda"), 2, 1024, 128, 2, 1) if case.flops]


def _refusals():
    good = torch.ones(2, 2, device="cuda")
    messages = []
    for tensor in (good.cpu(), good.T, good.short(), good.to(f"cuda:{1 - dist.get_rank()}")):
        with pytest.raises((RuntimeError, ValueError, TypeError)) as refusal:
            dist.all_reduce(tensor)
        messages.append(str(refusal.value))
    dist.all_reduce(good)
    first, second = good.clone(), good + 1
    if dist.get_rank() == 0:
        dist.send(first, 1, tag=1), dist.send(second, 1, tag=2)
    else:
        dist.recv(second, 0, tag=2), dist.recv(first, 0, tag=1)
    return messages, good.sum().item(), first[0, 0].item()


@pytest.mark.simulated(90, 2)
def test_its_nccl_refuses_what_nccl_does_and_ignores_tags():
    (messages, total, _), (_, _, received) = run_ranks(2, _refusals)
    for message, cause in zip(messages, ["cpu", "contiguous", "int16", "not this rank's GPU"], strict=True):
        assert cause in message
    assert (total, received) == (8, 3)


@pytest.mark.simulated
def test_its_graphs_do_nothing_until_replayed_keep_their_addresses_and_refuse_syncs():
    x, total, graph, factor = torch.ones(2, device="cuda"), torch.zeros(2, device="cuda"), torch.cuda.CUDAGraph(), 3
    with torch.cuda.graph(graph):
        total += x * factor
    assert total.tolist() == [0, 0]
    x.fill_(2)
    x, factor = torch.zeros_like(x), 0  # the graph follows neither
    graph.replay()
    graph.replay()
    assert total.tolist() == [12, 12]
    with pytest.raises(RuntimeError, match="stream is capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        total.sum().item()
