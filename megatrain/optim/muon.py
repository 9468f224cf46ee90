"""Muon, as Moonlight, Kimi and DeepSeek-V4 train with it, on sharded FP32 master weights.

For each matrix W [A, B] with the clipped gradient G of a whole step:

    M ← μ·M + G                                        the momentum
    W ← (1 − η·λ)·W − η·ρ·√max(A, B) · orthogonalise(μ·M + G)

An orthogonal matrix has an RMS of 1/√max(A, B), so the update's is about ρ, and AdamW's rate η and decay λ carry over.

All but the orthogonalisation is elementwise, and is done on each rank's shards. For that one part, a matrix is put
together on its owner (see `owners.py`), with one all-to-all there and one back. A matrix whose gradient is all zeros,
such as that of an expert which got no token, takes no step: it would otherwise go on at full size along its old
momentum. Nothing here waits for the device.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

import torch
import torch.distributed as dist
from torch import Tensor

from megatrain.model.pieces import Piece
from megatrain.optim.groups import group_shards
from megatrain.optim.newton_schulz import orthogonalise
from megatrain.optim.owners import Fragment, Holding, OwnedMatrix, assign_owners
from megatrain.parallel.mesh import Axis
from megatrain.parallel.shards import Shard
from megatrain.parallel.world import World
from megatrain.schema.training import OptimizerConfig
from megatrain.spec.muon import ITERATIONS, muon_matrices
from megatrain.spec.parameters import ParameterSpec

VALUES_IN_A_BATCH = 1 << 27
"""Matrices of one shape are orthogonalised together, up to this many values, unless a single one has more."""

FragmentKey = tuple[int, str, int]
"""Identifies a fragment: its rank, its tensor, and its start in the shard."""


def _key(fragment: Fragment) -> FragmentKey:
    return fragment.rank, fragment.name, fragment.flat.start


class Muon:
    """Holds the momentum of this rank's shards. All ranks create one together, and step together.

    `stage` is the ranks that share these matrices. `dtype` is the one in which matrices travel and are iterated on.
    """

    def __init__(
        self,
        config: OptimizerConfig,
        parameters: Mapping[str, ParameterSpec],
        shards: Sequence[Shard],
        world: World,
        stage: Axis,
        dtype: torch.dtype,
    ) -> None:
        self.config, self.parameters, self.stage, self.dtype = config, parameters, stage, dtype
        self.momentum = {shard.name: torch.zeros_like(shard.value) for shard in shards}
        matrices = {
            shard.name: (list(muon_matrices(parameters[shard.name], config)), parameters[shard.name].columns)
            for shard in shards
        }
        first_rank = world.rank - stage.rank
        holdings = world.gather([holding for shard in shards for holding in holdings_of(shard)])
        self.routes = _Routes(assign_owners(matrices, holdings[first_rank : first_rank + stage.size]), stage, world)

    def pieces(self, shard: Shard) -> Iterator[Piece]:
        """Views of a shard's momentum, under its name in a checkpoint."""
        return shard.pieces(self.momentum[shard.name], "optimizer.momentum.")

    def step(self, shards: Sequence[Shard], lr: Tensor, grad_divisor: Tensor | None, skip: Tensor) -> None:
        """Updates the shards, and overwrites their gradients. If the boolean `skip` is set, nothing else changes."""
        # Each gradient's memory holds in turn the gradient, the momentum with Nesterov's look-ahead, and the update.
        buffers = {shard.name: _gradient(shard) for shard in shards}
        for buffer in buffers.values():
            buffer.masked_fill_(skip, 0)  # a skipped step's gradient may hold NaN
        own = {_key(fragment): buffers[fragment.name][fragment.flat] for fragment in self.routes.own}
        has_gradient = _any_nonzero(list(own.values()), skip.device)
        self._look_ahead(buffers, grad_divisor, skip)
        self._orthogonalise(own, has_gradient)
        if own:
            torch._foreach_mul_(list(own.values()), [self.config.muon_update_rms * s for s in self.routes.scales])
        for group, members in group_shards(shards, self.parameters).items():
            rate = group.relative_lr(self.config) * lr
            decay = torch.where(skip, 1.0, 1 - rate * group.weight_decay(self.config))
            for shard in members:
                shard.value.mul_(decay).addcmul_(buffers[shard.name], rate, value=-1)

    def _look_ahead(self, buffers: Mapping[str, Tensor], grad_divisor: Tensor | None, skip: Tensor) -> None:
        """Clips each gradient G, adds it to the momentum M, and leaves μ·M + G in its place."""
        if not buffers:
            return
        mu, grads, momenta = self.config.muon_momentum, list(buffers.values()), [self.momentum[n] for n in buffers]
        if grad_divisor is not None:
            torch._foreach_div_(grads, torch.where(skip, 1.0, grad_divisor))
        torch._foreach_mul_(momenta, torch.where(skip, 1.0, mu))
        torch._foreach_add_(momenta, grads)
        torch._foreach_add_(grads, momenta, alpha=mu)

    def _orthogonalise(self, own: dict[FragmentKey, Tensor], has_gradient: Tensor) -> None:
        """Replaces this rank's fragments with their parts of the orthogonalised matrices.

        `has_gradient` has 1 for each fragment whose gradient is not all zeros, and travels with the fragments.
        """
        routes, flags = self.routes, has_gradient.to(self.dtype)
        inputs = dict(own)
        if routes.any_sources_travel:
            outbox = _Messages(routes.sent, self.dtype, flags.device, with_flags=True)
            inbox = _Messages(routes.received, self.dtype, flags.device, with_flags=True)
            _copy(outbox.fragments, own)
            outbox.set_flags(flags[routes.sent_flags])
            inbox.receive(outbox, self.stage)
            inputs |= inbox.fragments
            flags = torch.cat([flags, inbox.flags()])
        takes_step = (
            flags.new_zeros(routes.owned_count).index_add_(0, routes.flag_matrix, flags[routes.source_flags]) > 0
        )

        outbox = _Messages(routes.results_sent, self.dtype, flags.device)
        outputs, done = own | outbox.fragments, 0
        for batch in routes.batches:
            stack = flags.new_empty(len(batch), *batch[0].shape)
            _copy(_parts(stack, [matrix.sources() for matrix in batch]), inputs)
            stack = orthogonalise(stack, ITERATIONS[self.config.muon_iteration])
            # The result for tall matrices is a transposed view, which `_copy` would take one fragment at a time.
            stack = stack.contiguous().masked_fill_(~takes_step[done : done + len(batch), None, None], 0)
            results = _parts(stack, [matrix.fragments for matrix in batch])
            _copy({key: outputs[key] for key in results}, results)
            done += len(batch)
        if routes.any_results_travel:
            inbox = _Messages(routes.results_received, self.dtype, flags.device)
            inbox.receive(outbox, self.stage)
            _copy({key: own[key] for key in inbox.fragments}, inbox.fragments)


class _Routes:
    """One rank's view of the assignment. Lists by rank are in the order of the matrices, on both sides of a message."""

    def __init__(self, matrices: Sequence[OwnedMatrix], stage: Axis, world: World) -> None:
        me = stage.rank
        self.own: list[Fragment] = []
        self.scales: list[float] = []
        """√max(A, B) of each own fragment's matrix."""
        self.sent, self.received, self.results_sent, self.results_received = (
            [list[Fragment]() for _ in range(stage.size)] for _ in range(4)
        )
        self.any_sources_travel = self.any_results_travel = False
        """Between any two ranks of the stage, since all must join an all-to-all."""
        by_shape = defaultdict(list)
        for matrix in matrices:
            if matrix.owner == me:
                by_shape[matrix.shape].append(matrix)
            self._add(matrix, me)

        self.batches: list[list[OwnedMatrix]] = []
        for (rows, columns), alike in by_shape.items():
            size = max(1, VALUES_IN_A_BATCH // (rows * columns))
            self.batches += [alike[start : start + size] for start in range(0, len(alike), size)]
        owned = list(chain(*self.batches))
        self.owned_count = len(owned)

        # The flags of own fragments come first, and then those that were received.
        place = {_key(fragment): number for number, fragment in enumerate(chain(self.own, *self.received))}
        sources = [(number, place[_key(each)]) for number, matrix in enumerate(owned) for each in matrix.sources()]
        self.sent_flags = _indices([place[_key(fragment)] for fragment in chain(*self.sent)], world)
        self.flag_matrix = _indices([number for number, _ in sources], world)
        self.source_flags = _indices([flag for _, flag in sources], world)

    def _add(self, matrix: OwnedMatrix, me: int) -> None:
        for fragment in matrix.sources():
            if fragment.rank != matrix.owner:
                self.any_sources_travel = True
                if fragment.rank == me:
                    self.sent[matrix.owner].append(fragment)
                elif matrix.owner == me:
                    self.received[fragment.rank].append(fragment)
        for fragment in matrix.fragments:
            if fragment.rank == me:
                self.own.append(fragment)
                self.scales.append(math.sqrt(max(matrix.shape)))
            if fragment.rank != matrix.owner:
                self.any_results_travel = True
                if fragment.rank == me:
                    self.results_received[matrix.owner].append(fragment)
                elif matrix.owner == me:
                    self.results_sent[fragment.rank].append(fragment)


class _Messages:
    """One side of an all-to-all: for each rank its fragments, and then, `with_flags`, one value for each of them."""

    def __init__(
        self, by_rank: Sequence[Sequence[Fragment]], dtype: torch.dtype, device: torch.device, with_flags: bool = False
    ) -> None:
        self.sizes = [sum(fragment.size + with_flags for fragment in fragments) for fragments in by_rank]
        self.buffer = torch.empty(sum(self.sizes), dtype=dtype, device=device)
        self.fragments: dict[FragmentKey, Tensor] = {}
        self._flags = []
        for fragments, message in zip(by_rank, self.buffer.split(self.sizes), strict=True):
            if fragments:
                *views, flags = message.split([*(fragment.size for fragment in fragments), len(fragments) * with_flags])
                self.fragments.update(zip(map(_key, fragments), views, strict=True))
                self._flags.append(flags)

    def set_flags(self, flags: Tensor) -> None:
        if self._flags:
            torch._foreach_copy_(self._flags, flags.split([len(each) for each in self._flags]))

    def flags(self) -> Tensor:
        return torch.cat([self.buffer[:0], *self._flags])

    def receive(self, outbox: "_Messages", stage: Axis) -> None:
        dist.all_to_all_single(self.buffer, outbox.buffer, self.sizes, outbox.sizes, stage.group)


def holdings_of(shard: Shard) -> Iterator[Holding]:
    """The rectangles that a shard consists of."""
    offset = 0
    for piece in shard.pieces():
        rows, columns = piece.data.shape
        yield Holding(
            shard.name, range(piece.row, piece.row + rows), range(piece.column, piece.column + columns), offset
        )
        offset += rows * columns


def _gradient(shard: Shard) -> Tensor:
    if not len(shard.value):
        return shard.value
    assert shard.grad is not None, f"{shard.name} got no gradient"
    return shard.grad


def _any_nonzero(tensors: list[Tensor], device: torch.device) -> Tensor:
    return torch.stack(torch._foreach_norm(tensors, 1)) > 0 if tensors else torch.zeros(0, device=device)


def _parts(stack: Tensor, fragments: Sequence[Sequence[Fragment]]) -> dict[FragmentKey, Tensor]:
    """The views of a batch of matrices at which each one's fragments lie."""
    return {
        _key(fragment): matrix[fragment.rows, fragment.columns]
        for matrix, own in zip(stack, fragments, strict=True)
        for fragment in own
    }


def _copy(targets: Mapping[FragmentKey, Tensor], sources: Mapping[FragmentKey, Tensor]) -> None:
    """Fills each target from the source with its key. One of the two may be flat.

    On CUDA, one launch copies many pairs only if all are contiguous and have the same two dtypes. A single odd pair
    would give each of them a launch of its own, so the pairs are sorted by kind.
    """
    by_kind = defaultdict(list)
    for key, target in targets.items():
        shape = sources[key].shape if target.ndim == 1 else target.shape
        to, of = target.view(shape), sources[key].view(shape)
        by_kind[to.dtype, of.dtype, to.is_contiguous() and of.is_contiguous()].append((to, of))
    for pairs in by_kind.values():
        torch._foreach_copy_([to for to, _ in pairs], [of for _, of in pairs])


def _indices(numbers: list[int], world: World) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int64, device=world.device)
