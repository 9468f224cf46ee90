"""Counts the bytes that a real step sends, by intercepting its collectives, and derives the least that it could."""

import traceback
from collections import Counter

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from megatrain.config import load_config, with_overrides
from megatrain.config.layout import resolve_layout
from megatrain.spec.model import model_spec
from megatrain.spec.parameters import ComputeFormat, Cut
from tests.ranks import run_ranks
from tests.small import as_batch, new_trainer

KINDS = ("dispatch", "combine", "tensor", "context", "pipeline", "data")
# By the method of `TokenRoute` that sends. The counts are a few bytes for each rank, whatever the batch.
TRANSFERS = {"__init__": "counts", "_outward": "dispatch", "_back": "combine"}
# Wide enough that a token outweighs its routing, as in a real model, and otherwise as small as FP8's blocks allow.
SHAPE = """
    model.vocab_size=1024 model.hidden_size=384 model.num_hidden_layers=2 model.intermediate_size=256
    model.moe_intermediate_size=8 model.n_routed_experts=32 model.n_group=4 model.topk_group=2
    model.num_experts_per_tok=4 model.num_attention_heads=2 model.q_lora_rank=16 model.kv_lora_rank=16
    model.qk_nope_head_dim=128 model.qk_rope_head_dim=128 model.v_head_dim=128
    model.initializer_range=0.002 data.seq_len=64 train.global_batch_size=16
"""


def wide_config(layout=""):
    keys = [key if "." in key.partition("=")[0] else f"parallel.{key}" for key in layout.split()]
    return with_overrides(load_config(SHAPE.split()), *keys)


class Wire(TorchDispatchMode):
    """Bytes to other ranks. A gather or a reduction counts as a ring would send it, whatever Gloo does."""

    def __init__(self, node_size=1):
        super().__init__()
        self.sent, self.rows, self.node_size = Counter(), [], node_size

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if "c10d" in op.namespace:
            group = next(dist.ProcessGroup.unbox(arg) for arg in args if isinstance(arg, torch.ScriptObject))
            self.sent[self._kind(group)] += self._bytes(op.__name__.partition(".")[0], args, group)
        return op(*args, **kwargs or {})

    def _bytes(self, name, args, group):
        others = (group.size() - 1) / group.size()
        if name == "alltoall_base_" and args[4]:
            self.rows.append(sum(args[4]) - args[4][group.rank()])
            row_bytes, node = args[1].shape[1:].numel() * args[1].element_size(), group.rank() // self.node_size
            leaving = [rows for rank, rows in enumerate(args[4]) if rank // self.node_size != node]
            self.sent["network"] += sum(leaving) * row_bytes
            return self.rows[-1] * row_bytes
        if name in ("_allgather_base_", "_reduce_scatter_base_", "alltoall_base_"):
            return max(args[0].nbytes, args[1].nbytes) * others
        return {"allreduce_": 2 * others, "send": 1, "recv_": 0}[name] * sum(tensor.nbytes for tensor in args[0])

    def _kind(self, group):
        for frame, _ in traceback.walk_stack(None):
            module = frame.f_globals.get("__name__", "").removeprefix("megatrain.parallel.")
            if module == "routes" and frame.f_code.co_name in TRANSFERS:
                return TRANSFERS[frame.f_code.co_name]
            if module == "tensor" and frame.f_code.co_name in ("all_gather", "reduce_scatter"):
                continue  # its caller tells
            if module in ("tensor", "context", "pipeline"):
                return module
            if module == "torch_engine":
                return "pipeline" if group in frame.f_locals["self"].vocabulary_groups.values() else "tensor"
            if ".fsdp" in module or module in ("tables", "narrow_gather"):
                return "data"
            if module == "megatrain.train.trainer":  # the loss and the experts' loads: a few kB a step
                return "metrics"
        raise AssertionError("a collective of no known kind")


def _count_step(config):
    trainer, crossings = new_trainer(config), []
    ep, each = trainer.mesh.ep, config.model.n_routed_experts // config.parallel.ep

    def note(router, args, out):
        crossings.append(
            sum(len({expert // each for expert in chosen} - {ep.rank}) for chosen in out[1].expert_ids.tolist())
        )

    for _, router in trainer.model.routers():
        router.register_forward_hook(note)
    # Uniform tokens: one that is frequent, as the separator is in `tests.small`, would skew the routing.
    size, generator = config.train.global_batch_size // trainer.layout.dp, torch.Generator()
    shape = size, config.data.seq_len + 1
    samples = torch.randint(config.model.vocab, shape, generator=generator.manual_seed(trainer.mesh.dp.rank))
    with Wire(config.parallel.node_size or 1) as wire:
        trainer.step(as_batch(config, samples))
    return wire.sent, wire.rows, crossings


def count_step(config, ranks):
    """Bytes a token by kind; by rank, each all-to-all's rows and each router's (token, other rank) pairs; and the
    all-to-alls' bytes a token that leave a node of `parallel.node_size` ranks.
    """
    sent, rows, crossings = zip(*run_ranks(ranks, _count_step, config), strict=True)
    tokens = config.train.global_batch_size * config.data.seq_len
    by_kind = {kind: sum(rank[kind] for rank in sent) / tokens for kind in KINDS}
    return by_kind, rows, crossings, sum(rank["network"] for rank in sent) / tokens


def minimum(config, ranks, crossings):
    """The least bytes a token, in these formats, for a model with untied tables, ZeRO 1 and no recomputation."""
    model, p, layout = config.model, config.parallel, resolve_layout(config, ranks)
    d, tokens, every = model.hidden_size, config.train.global_batch_size * config.data.seq_len, model_spec(model).units
    value, table = 4 if config.precision.recipe == "fp32" else 2, model.vocab * d
    visits = sum(map(sum, crossings)) / tokens
    # Each block gathers its latents and scatters attention's output. A dense MLP gathers and scatters; a table, one.
    latents = model.q_lora_rank + model.kv_lora_rank + model.qk_rope_head_dim
    widths = model.n_blocks * (latents + d) + 2 * d * (model.first_k_dense_replace + model.num_nextn_predict_layers + 1)
    # A weight with n copies takes n − 1 transfers to sum its gradient, and n − 1 to spread the result.
    weights = [weight for unit in every for weight in unit.parameters if weight.is_optimized]
    size = {cut: sum(w.size for w in weights if w.cut == cut) for cut in Cut}
    holds = [[every[index] for index in layout.units_of(rank)] for rank in range(p.pp)]
    tables = sum(any(u.embeds for u in held) + any(u.predicts for u in held) for held in holds)
    dense = p.tp * size[Cut.WHOLE] + size[Cut.COLUMN_PARALLEL] + size[Cut.ROW_PARALLEL] + tables * table
    # The result is spread in the format that it is multiplied in. Scales are left out.
    recipe = config.precision.formats
    bits = {ComputeFormat.FP32: 32, ComputeFormat.UNQUANTISED: recipe.dtype.bits}
    spared = {
        cut: sum(w.size * (32 - bits.get(w.compute, recipe.weights.bits)) / 64 for w in weights if w.cut == cut)
        for cut in Cut
    }
    dense -= p.tp * spared[Cut.WHOLE] + spared[Cut.COLUMN_PARALLEL] + spared[Cut.ROW_PARALLEL]
    dense -= tables * table * (32 - recipe.dtype.bits) / 64
    experts = size[Cut.EXPERT_PARALLEL] - spared[Cut.EXPERT_PARALLEL]
    hops = len(layout.stages) - 1 - p.splits_backward  # a V turns on one rank
    return {
        "dispatch": 2 * visits * (d + 4 * d / 128 if config.precision.recipe == "fp8" else d * value),
        "combine": 2 * visits * d * value,
        "tensor": (p.tp - 1) * (2 * widths * value + 8 * size[Cut.WHOLE] / tokens),
        "context": (p.cp - 1) * p.tp * model.n_blocks * (model.kv_lora_rank + model.qk_rope_head_dim) * (value + 4),
        "pipeline": 2 * hops * d * value + 8 * (tables - 2) * table / tokens,
        "data": 8 * ((layout.copies - 1) * dense + (layout.copies * p.tp // p.ep - 1) * experts) / tokens,
    }
