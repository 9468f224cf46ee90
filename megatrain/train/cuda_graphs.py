"""Replays a step's micro-batches as CUDA graphs, so that one GPU does not wait for Python to launch each kernel.

A graph repeats the launches that it captured, on the same addresses and with the same Python numbers. There are two.
One is a step's first micro-batch, which derives the weights' working copies and overwrites the gradients. The other is
any later micro-batch, which reads those copies and adds to those gradients. They share one pool of memory.

    What varies                                     How a replay follows it
    Tokens, targets, masks and loss weights         They are copied into the graphs' own input tensors
    Master weights and router biases                Updates and rollbacks write them in place
    The batch's size and the recipe                 The graphs are dropped, and captured again
    Whether the step counts underflow               Its last micro-batch then runs eagerly, as validation always does

Graphs are used only after they have reproduced an eager pass, on a later batch and on weights that have changed since
the capture. That check is repeated ever more rarely. If it fails, or a capture does, the rest of the run is eager.
"""

import gc
import warnings
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from megatrain.config import Config
from megatrain.model import Model
from megatrain.model.objective import MicroBatch, Tally
from megatrain.parallel.engine import Engine
from megatrain.parallel.tables import lookup_tables
from megatrain.parallel.world import World

CHECKS_THIN_OUT = 8  # each check comes this many times as long after the capture as the one before
NOISE_FACTOR = 4  # how much further a replay may be from an eager pass than two eager passes are from each other
MEMORY_MARGIN = 1.1  # on a step's working memory, which is needed once in the graphs' pool and once for eager passes


class CannotReplay(Exception):
    """Says why the run must stay eager."""


class CudaGraphs:
    """Stands between the trainer and the engine, and runs each step by replay if it can."""

    def __init__(self, config: Config, world: World, model: Model, engine: Engine) -> None:
        self.config, self.model, self.engine, self.device = config, model, engine, world.device
        self.enabled = config.train.cuda_graphs and world.size == 1 and world.device.type == "cuda"
        self.notes: list[str] = []
        """Lines for the user, which the training loop takes."""
        self.replays = 0
        """How many of this process's micro-batches were replays."""
        self._graphs: _Graphs | None = None
        self._frozen: Any = None  # what the graphs cannot follow, as it was in the last step
        self._age = 0  # the steps since that changed
        self._next_check = 0
        self._announced = False

    def run(self, batches: Sequence[MicroBatch]) -> None:
        """Does what `Engine.run` does. Call `prepare` first."""
        count = self._replayable(batches) if self._graphs is not None and self._graphs.trusted else 0
        if count:
            assert self._graphs is not None
            self._graphs.replay(batches[:count])
            self.replays += count
        if count < len(batches):
            self.engine.run(batches[count:])

    def prepare(self, batches: Sequence[MicroBatch]) -> None:
        """Captures or checks the graphs, if that is due. It may run `batches`, but adds nothing to their tally."""
        if not self._replayable(batches):
            return
        frozen = self._what_is_frozen(batches)
        if frozen != self._frozen:
            if self._graphs is not None:
                torch.cuda.synchronize()  # the last step may still be replaying in the memory that is about to be freed
            self._graphs, self._frozen, self._age, self._next_check = None, frozen, 0, 0
            return  # an eager step comes first, which compiles whatever is new
        self._age += 1
        try:
            with self.model.precision.pause_underflow():
                if self._graphs is None:
                    self._refuse_what_cannot_be_captured()
                    self._graphs = _Graphs(self.model, self.engine, batches[:2], self.device, self._working_memory)
                elif self._age >= self._next_check and self._graphs.weights_have_changed():
                    self._check(self._graphs, batches[:2])
        except Exception as error:  # whatever it was, an eager step either works or raises it again
            cause = str(error) if isinstance(error, CannotReplay) else f"{type(error).__name__}: {error}"
            self._stop(f"Micro-batches run without CUDA graphs, because {cause.strip().splitlines()[0]}")
        if not self.enabled:  # only now is the exception gone, whose frames held the graphs' memory
            gc.collect()

    @cached_property
    def _working_memory(self) -> int:
        """The most bytes that a step has added, with its update. It is read once, as later peaks include the graphs."""
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    def _replayable(self, batches: Sequence[MicroBatch]) -> int:
        """How many of these micro-batches a graph could run, from the first on."""
        if not (self.enabled and torch.is_grad_enabled()) or len(batches[0].batch) != len(batches[-1].batch):
            return 0
        if any(weight.grad is not None for weight in self.model.parameters()):  # a replay would overwrite them
            return 0
        return len(batches) - 1 if self.model.precision.counts_underflow else len(batches)

    def _what_is_frozen(self, batches: Sequence[MicroBatch]) -> Any:
        inputs = [value.shape if isinstance(value, Tensor) else value for value in _inputs(batches[0])]
        addresses = [tensor.data_ptr() for tensor in (*self.model.parameters(), *self.model.buffers())]
        return len(batches), inputs, addresses, self.model.precision.kernels

    def _refuse_what_cannot_be_captured(self) -> None:
        if self.config.train.profile:
            raise CannotReplay("train.profile would trace their capture instead of ordinary steps")
        # These keep state in Python from one micro-batch to the next, which a replay would not advance.
        if self.config.parallel.engine != "torch":
            raise CannotReplay(f"the {self.config.parallel.engine} engine handles the gradients in Python")
        if lookup_tables(self.model):
            raise CannotReplay("lookup tables collect their gradients in Python")
        if self.model.precision.uses_transformer_engine:
            raise CannotReplay("Transformer Engine queues its weight gradients in Python")

    def _check(self, graphs: "_Graphs", batches: Sequence[MicroBatch]) -> None:
        try:
            difference = graphs.difference_from_eager(batches)
        except FloatingPointError:  # the guard will skip this step, and the next one is checked instead
            return
        if difference:
            warning = f"warning: CUDA graphs are turned off, because a replay differs from an eager pass {difference}"
            if graphs.trusted:
                steps = self._age - self._next_check // CHECKS_THIN_OUT
                warning += f". Up to {steps} steps were replayed since the last check, and may be wrong"
            self._stop(warning)
            return
        if not self._announced:
            self.notes.append("Micro-batches are replayed as CUDA graphs, which have reproduced an eager pass")
        graphs.trusted = self._announced = True
        self._next_check = CHECKS_THIN_OUT * self._age

    def _stop(self, note: str) -> None:
        self.enabled, self._graphs = False, None
        self.engine.weights_changed()
        self.notes.append(note)


class _Graphs:
    """The graphs of a step's first micro-batch and of a later one, with the tensors that they read and write."""

    def __init__(
        self, model: Model, engine: Engine, batches: Sequence[MicroBatch], device: torch.device, working_memory: int
    ) -> None:
        self.model, self.engine, self.device = model, engine, device
        self.trusted = False
        """Whether they have passed a check."""
        self.gradients: dict[str, Tensor] = {}
        self.tally = Tally(model.config, device)
        self.micro_batch = replace(_cloned(batches[0]), tally=self.tally)
        self.sums_at_capture = self._sums_of_weights()
        stream = torch.cuda.Stream(device)  # the default one cannot be captured
        torch.cuda.synchronize()
        _require_free_memory(2 * working_memory)
        reserved = torch.cuda.memory_reserved()
        with torch.cuda.stream(stream):
            self._rehearse(len(batches))
            # The allocator's gaps count too, and what it has reserved for a new stream includes them.
            working_memory = max(working_memory, torch.cuda.memory_reserved() - reserved)
            _require_free_memory(2 * working_memory)
            self.graphs = [torch.cuda.CUDAGraph() for _ in batches]
            pool = torch.cuda.graph_pool_handle()
            for graph in self.graphs:
                # Other threads, which load data and write checkpoints, may go on calling CUDA.
                with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                    engine.run([self.micro_batch])
                earlier, self.gradients = self.gradients, self._current_gradients()
                if earlier and _addresses(earlier) != _addresses(self.gradients):
                    raise CannotReplay("a later micro-batch does not add to the gradients in place")
        engine.weights_changed()  # the pool keeps the working copies' memory, which only the graphs use from here on
        _require_free_memory(working_memory)  # a capture can free nothing, so it may take more than an eager pass

    def _rehearse(self, count: int) -> None:
        """Runs eagerly on the capture's stream, which sets up cuBLAS and cuDNN there, and shows what would fail."""
        self.engine.weights_changed()
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")  # an error could strike the thread that writes a checkpoint
            try:
                self.engine.run([self.micro_batch] * count)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
                torch.cuda.synchronize()
        self.engine.weights_changed()
        for warning in caught:
            if "called a synchronizing" in str(warning.message):
                raise CannotReplay(f"the host waits for the GPU inside one, at {warning.filename}:{warning.lineno}")

    def replay(self, batches: Sequence[MicroBatch]) -> None:
        """Runs a step's micro-batches from its first on, adds to their tally, and gives the weights their gradients."""
        self.tally.all.zero_()
        for index, micro_batch in enumerate(batches):
            for fixed, value in zip(_inputs(self.micro_batch), _inputs(micro_batch), strict=True):
                if isinstance(fixed, Tensor):
                    fixed.copy_(value)
            self.graphs[min(index, 1)].replay()
        batches[0].tally.all.add_(self.tally.all)
        for name, weight in self.model.named_parameters():
            weight.grad = self.gradients.get(name)

    def weights_have_changed(self) -> bool:
        """Whether a check could now tell a working copy that a replay derives from one that it has frozen."""
        return self.trusted or not torch.equal(self._sums_of_weights(), self.sums_at_capture)

    def difference_from_eager(self, batches: Sequence[MicroBatch]) -> str | None:
        """Runs these micro-batches both ways, and says where the results differ by more than the kernels' noise."""
        replayed, eager = self._results(self.replay, batches), self._results(self.engine.run, batches)
        if not torch.stack([result.norm().isfinite() for result in eager.values()]).all():
            raise FloatingPointError("an eager pass that is not finite is nothing to compare with")
        if replayed.keys() != eager.keys():
            return f"in whether there is a {min(replayed.keys() ^ eager.keys())}"
        errors = _distances(replayed, eager)
        if not any(errors.values()):
            return None
        # Attention's backward sums in no fixed order, so see how far two eager passes are apart. The next replay
        # overwrites the graphs' gradients, so until then they can hold the first pass's.
        for name in replayed:
            replayed[name].copy_(eager[name])
        del eager
        noise = _distances(self._results(self.engine.run, batches), replayed)
        noise_of_gradients = max(value for name, value in noise.items() if name != "losses")
        for name, error in errors.items():
            if error > NOISE_FACTOR * (noise[name] if name == "losses" else noise_of_gradients):
                return f"by {error:.2g} in the {name}"
        return None

    def _results(self, run: Callable[[Sequence[MicroBatch]], None], batches: Sequence[MicroBatch]) -> dict[str, Tensor]:
        """The tally and the gradients of a pass that leaves nothing behind."""
        tally = Tally(self.model.config, self.device)
        run([replace(micro_batch, tally=tally) for micro_batch in batches])
        gradients = {f"gradient of {name}": grad for name, grad in self._current_gradients().items()}
        self.engine.weights_changed()
        return {"losses": tally.all, **gradients}

    def _current_gradients(self) -> dict[str, Tensor]:
        return {name: weight.grad for name, weight in self.model.named_parameters() if weight.grad is not None}

    def _sums_of_weights(self) -> Tensor:
        return torch.stack([weight.detach().sum() for weight in self.model.parameters()])


def _require_free_memory(size: int) -> None:
    """Gives all unused memory back to the GPU, and refuses unless `size` bytes and a margin are then free."""
    gc.collect()
    torch.cuda.empty_cache()
    needed, free = MEMORY_MARGIN * size, torch.cuda.mem_get_info()[0]
    if needed > free:
        raise CannotReplay(f"they would need {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB are free")


def _inputs(value: Any) -> list[Any]:
    """The tensors and the Python values that a `MicroBatch` brings. Its tally is an output."""
    if is_dataclass(value):
        return [leaf for field in fields(value) for leaf in _inputs(getattr(value, field.name))]
    return [] if isinstance(value, Tally) else [value]


def _cloned(value: Any) -> Any:
    """A `MicroBatch` whose input tensors have memory of their own.

    They keep their strides, for others would make `train.compile` compile each block again, perhaps to other kernels.
    """
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{field.name: _cloned(getattr(value, field.name)) for field in fields(value)})
    if not isinstance(value, Tensor):
        return value
    if 0 in value.stride():  # an expanded tensor could not be written to
        return value.clone(memory_format=torch.contiguous_format)
    return value.new_empty_strided(value.shape, value.stride()).copy_(value)


def _addresses(tensors: dict[str, Tensor]) -> dict[str, int]:
    return {name: tensor.data_ptr() for name, tensor in tensors.items()}


def _distances(found: dict[str, Tensor], expected: dict[str, Tensor]) -> dict[str, float]:
    """Each pair's relative distance, which is infinite in place of a NaN."""
    distances = [torch.dist(found[name], wanted) / wanted.norm().clamp(min=1e-30) for name, wanted in expected.items()]
    values = torch.stack([distance.double() for distance in distances]).nan_to_num(nan=torch.inf)
    return dict(zip(expected, values.tolist(), strict=True))
