"""Time and memory of one dense, sparse and linear attention layer, forward and backward, at lengths from 1K to 16K.

One sequence, in `bf16`. The layers have the same width and head count; the sparse one includes its indexer and the
indexer's loss. Each cell runs in a process of its own. Time is the best of two passes. Memory is the peak allocated
on a GPU, and on a CPU the growth of the peak resident size.
"""

import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import torch

from megatrain.config import load_config
from megatrain.model import Model
from megatrain.model.batch import Batch
from megatrain.model.initialisation import initialise
from megatrain.model.pieces import whole_pieces
from megatrain.precision import Precision

GPU = torch.cuda.is_available()
SHAPE = (
    "deepseek-v3 model.index_n_heads=64 model.index_head_dim=128 model.linear_num_heads=128 model.linear_head_dim=128"
    if GPU
    else "tiny model.hidden_size=256 model.num_attention_heads=8 model.qk_rope_head_dim=32 model.kv_lora_rank=128 "
    "model.index_n_heads=2 model.linear_num_heads=8"
)
KINDS = {
    "dense": [],
    f"sparse, k = {2048 if GPU else 256}": [f"model.index_topk={2048 if GPU else 256}"],
    "linear": ["model.layer_types=[linear_attention]"],
}


def measure(keys: list[str], length: int) -> str:
    config = load_config([*SHAPE.split(), *keys, "model.vocab_size=8", "precision.recipe=bf16"])
    device = torch.device("cuda" if GPU else "cpu")
    with device:
        model = Model(config.model, Precision(config.precision, device), held=[1])
        for piece in whole_pieces(model):
            initialise(piece, config.model, 0)
        x = torch.randn(length, config.model.hidden_size, dtype=torch.bfloat16, requires_grad=True)
        batch = Batch.from_samples(torch.zeros(1, length + 1, dtype=torch.long), 0)
    (_, block), times = next(model.blocks()), []
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for _ in range(2):
        start = time.perf_counter()
        out = block.self_attn(x, block.input_layernorm, model.context(batch))
        (out.update.sum() + (0 if out.loss is None else out.loss)).backward()
        x.grad[0, 0].item()
        times.append(time.perf_counter() - start)
    resident = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    return f"{1e3 * min(times):,.0f} ms, {(torch.cuda.max_memory_allocated() if GPU else resident) / 1e6:,.0f} MB"


def main() -> None:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "megatrain.model"])
    print(f"| Length | {' | '.join(KINDS)} |\n|--:|--:|--:|--:|")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for length in (1024, 2048, 4096, 8192, 16384):
            cells = [pool.submit(measure, keys, length).result() for keys in KINDS.values()]
            print(f"| {length} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
