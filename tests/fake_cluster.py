"""Runs the real trainer as one rank of a large job, and watches what a step allocates and sends.

The process group is torch's `fake` back end and the tensors have no data, so nothing is computed or sent. The tensors
claim to be on a GPU, so that the code takes a GPU's branches and the Triton back end allocates what it would there.
"""

import resource
import weakref
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.counting.even_routing import even_sizes
from benchmarks.counting.holdings import holdings
from megatrain.config import with_overrides
from megatrain.config.layout import resolve_layout
from megatrain.kernels.torch_private import allocate
from megatrain.optim.owners import assign_owners
from megatrain.parallel.mesh import Mesh
from megatrain.parallel.world import World
from megatrain.spec.model import model_spec
from megatrain.train.trainer import Trainer
from tests.ranks import CONTEXT, run_ranks
from tests.small import as_batch, new_trainer, share


class DryRun(NamedTuple):
    device_bytes: int  # the most that a GPU would have held
    host_bytes: int  # the most that the process really took


class LiveBytes(TorchDispatchMode):
    """The most bytes that tensors made inside ever held at once."""

    def __init__(self):
        super().__init__()
        self.sizes, self.now, self.peak = {}, 0, 0

    def __enter__(self):
        resize = torch.UntypedStorage.resize_

        def tracked_resize(storage, size):  # how FSDP frees and refills gathered weights
            resize(storage, size)
            self._note(storage)
            return storage

        self.patch = patch.object(torch.UntypedStorage, "resize_", tracked_resize)
        self.patch.start()
        return super().__enter__()

    def __exit__(self, *error):
        self.patch.stop()
        return super().__exit__(*error)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it comes back as plain tensors
        out = op(*args, **kwargs or {})
        for tensor in out if isinstance(out, tuple | list) else (out,):
            if isinstance(tensor, torch.Tensor) and (isinstance(tensor, FakeTensor) or not tensor.is_meta):
                self._note(tensor.untyped_storage())
        return out

    def _note(self, storage):
        key = id(storage)
        if key not in self.sizes:
            weakref.finalize(storage, self._free, key).atexit = False
        self.now += storage.nbytes() - self.sizes.get(key, 0)
        self.sizes[key], self.peak = storage.nbytes(), max(self.peak, self.now)

    def _free(self, key):
        self.now -= self.sizes.pop(key)


def _cudnn_attention(q, k, v, is_causal, scale, enable_gqa=False):
    return torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, is_causal, scale=scale)[0]


def _masked_attention(q, k, v, scale, mask):
    """FlexAttention cannot be compiled here. It saves and allocates the same tensors as cuDNN."""
    return _cudnn_attention(q, k, v, False, scale)


@contextmanager
def fake_rank(config, ranks, rank):
    """A trainer, under routing so even that each rank receives what it sends."""
    config = with_overrides(config, "precision.backend=triton")
    # A fallback would run an operation on real tensors of full size.
    mode = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)

    with ExitStack() as stack:

        def materialise(module, device):  # the model is built and sharded on the meta device, with real meshes
            stack.enter_context(mode)
            stack.enter_context(memory)
            allocate(module, device)
            # FSDP cannot see that a fake shard is padded already. It would replace the shard, and so lose its hooks.
            stack.enter_context(patch.object(FSDPParam, "reset_sharded_param", lambda self: None))

        def read_sizes(group, counts):
            tokens = trainer.layout.micro_batch_size * config.data.seq_len // config.parallel.token_shares
            return even_sizes(config.model, tokens, group)

        def assign_all_owners(matrices, _):  # the other ranks cannot say what they hold
            layout, parameters = resolve_layout(config, ranks), model_spec(config.model).parameters
            stage = range(ranks // config.parallel.pp)
            held = [[part for name in matrices for part in holdings(parameters[name], layout, each)] for each in stage]
            return assign_owners(matrices, held)

        memory = LiveBytes()
        dist.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
        stack.callback(dist.destroy_process_group)
        for change in (
            patch("megatrain.parallel.torch_engine.allocate", materialise),
            patch.object(FakeTensor, "is_cpu", False, create=True),
            patch.object(FakeTensor, "is_cuda", True, create=True),
            patch("megatrain.kernels.attention._has_cudnn_attention", lambda device: True),
            patch("torch.nn.functional.scaled_dot_product_attention", _cudnn_attention),
            patch("megatrain.kernels.masked_attention.masked_attention", _masked_attention),
            patch("megatrain.precision.selfcheck.is_traced", lambda tensor: True),  # there are no values to check
            patch("megatrain.kernels.delta_rule._checked_fla", lambda device, size: None),
            patch("torch._fused_adamw_", lambda *args, **kwargs: None),  # in place, and it has no rule for fake tensors
            patch("torch.addmm", lambda *args, out, **kwargs: out),  # so is this, and torch 2.11's rule fails on it
            patch("megatrain.parallel.routes.read_sizes", read_sizes),
            patch("megatrain.optim.muon.assign_owners", assign_all_owners),
            patch.object(Mesh, "whole_stage", unset_fake_temporarily()(Mesh.whole_stage)),  # a mesh reads its ranks
        ):
            stack.enter_context(change)
        trainer = Trainer(config, World(rank, ranks, torch.device("cpu")))
        yield trainer, memory


def _dry_run(config, ranks, rank):
    with fake_rank(config, ranks, rank) as (trainer, memory):
        trainer.schedule(1)
        count = len(trainer.share(config.train.samples(1)))
        trainer.step(as_batch(config, torch.zeros(count, config.data.seq_len + 1, dtype=torch.long)))
        return DryRun(memory.peak, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def dry_run(config, ranks, rank):
    """Takes the first step in a process of its own: DTensor's caches outlive a process group."""
    with ProcessPoolExecutor(1, CONTEXT) as pool:
        return pool.submit(_dry_run, config, ranks, rank).result()


def _real_peak(config):
    with LiveBytes() as memory:
        trainer = new_trainer(config)
        memory.peak = memory.now  # initialising takes a few MB, however large the model
        trainer.step(share(trainer))
    return memory.peak


def real_peaks(config, ranks):
    """Each rank's peak in a real first step on the CPU."""
    return run_ranks(ranks, _real_peak, config)
