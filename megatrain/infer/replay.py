"""Records a stage's decode passes once for each shape, and replays them: as CUDA graphs, or on a CPU as compiled code.

An eager pass of a few tokens spends most of its time in Python. A replay runs none of the model's, and follows only the
values in its inputs, which are the pass's table (`addressing.py`) and the residual stream that enters the stage.

A record is used only after it has reproduced an eager pass. Running a real pass twice would advance a layer's state
twice, so the two are compared on the real tokens and places with every count set to 0, which reads the cache and
changes no sequence. If recording or that check fails, the stage says why and runs eagerly from then on.
"""

import sys
import warnings
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import count
from typing import Any, ClassVar, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from megatrain.infer.addressing import COUNT, SLOT, START
from megatrain.kernels.torch_private import compile_each_shape, let_length_vary
from megatrain.model import Model
from megatrain.model.kv_cache import Storage

TOLERANCE = 0.02  # of a replay's relative distance from an eager pass. Compiled code sums in another order
FEWEST_KEYS = 256  # in a CUDA graph. Fewer would save no time, and need more graphs

Outputs = tuple[Tensor, ...]
Compute = Callable[[int, int, Tensor, Tensor, Tensor | None], Outputs]
"""Runs a pass, given its depth, its width S, its table, the numbers from 0 to L, and its `hidden` if it has one."""
Record = Callable[[Tensor, int, Tensor | None], Outputs]
"""Replays a pass, given its table on the host, L, and its `hidden`."""


class PassShape(NamedTuple):
    """A pass of the trunk, which is depth 0, or of an MTP depth: `width` tokens of so many sequences see `keys`."""

    depth: int
    width: int
    sequences: int
    keys: int


class Replayer(ABC):
    """Replays one stage's passes. The last row and the last slot of `storage` must belong to no sequence.

    `tables` are the other tensors that passes read, whose lengths differ from one job to the next.
    """

    mode: ClassVar[str]
    eager_passes: ClassVar[int]
    """A shape is recorded once it has run eagerly so many times."""

    def __init__(self, compute: Compute, model: Model, storage: Storage, tables: list[Tensor]) -> None:
        self.compute, self.storage = compute, storage
        self.records: dict[PassShape, Record] = {}
        self.unrecorded = Counter[PassShape]()
        """The passes of each shape that found no record, and whose time therefore says nothing about later ones."""
        self.replays = 0
        self.enabled = True
        if refusing := {type(layer) for layer in model.block_layers() if not vars(type(layer)).get("replayable")}:
            self._stop(f"{', '.join(sorted(kind.__name__ for kind in refusing))} is not `replayable`")

    @abstractmethod
    def _padded(self, shape: PassShape) -> PassShape:
        """The shape that such a pass is run in."""

    @abstractmethod
    def _served_by(self, padded: PassShape) -> PassShape:
        """The key of the record that runs this shape."""

    @abstractmethod
    def _record(self, shape: PassShape, blank_table: Tensor, hidden: Tensor | None) -> Record:
        """Records a pass, and writes to no sequence's part of the cache."""

    def run(self, shape: PassShape, lines: list[list[int]], hidden: Tensor | None) -> Outputs | None:
        """Replays the pass whose table has these lines. Returns None if the caller must run it eagerly."""
        if not self.enabled:
            return None
        padded = self._padded(shape)
        key, extra = self._served_by(padded), padded.sequences - shape.sequences
        if key not in self.records:
            self.unrecorded[key] += 1
            if self.unrecorded[key] <= self.eager_passes:
                return None
        table = torch.tensor(lines + [self._blank(len(lines[0]))] * extra)
        if extra and hidden is not None:
            hidden = nn.functional.pad(hidden, (0, 0, 0, extra * shape.width))
        if key not in self.records:
            try:
                self.records[key] = self._checked_record(padded, table, hidden, shape.sequences * shape.width)
            except Exception as error:  # whatever it was, an eager pass either works or raises it again
                self._stop(f"recording a pass failed: {(str(error).strip() or repr(error)).splitlines()[0]}")
                return None
        self.replays += 1
        outputs = self.records[key](table, padded.keys, hidden)
        return tuple(output[: shape.sequences * shape.width] for output in outputs) if extra else outputs

    def _blank(self, size: int) -> list[int]:
        """A table's line for a sequence that is all padding, in the spare slot and the spare row."""
        line = [0] * size
        line[SLOT], line[START] = self.storage.slots - 1, self.storage.rows - 1
        return line

    def _checked_record(self, shape: PassShape, table: Tensor, hidden: Tensor | None, rows: int) -> Record:
        """Compares the first `rows` outputs. Blank lines read the spare row, and on a GPU any writer of it may win."""
        device, trial = self.storage.device, table.clone()
        trial[:, SLOT], trial[:, COUNT] = self.storage.slots - 1, 0
        columns = torch.arange(shape.keys, device=device)
        expected = self.compute(shape.depth, shape.width, trial.to(device), columns, hidden)
        record = self._record(shape, torch.tensor([self._blank(table.shape[1])] * shape.sequences), hidden)
        for found, wanted in zip(record(trial, shape.keys, hidden), expected, strict=True):
            found, wanted = found[:rows].float(), wanted[:rows].float()
            if not (error := float(torch.dist(found, wanted) / wanted.norm())) <= TOLERANCE:
                raise ValueError(f"its replay differs from an eager pass by {error:.2g}")
        return record

    def _stop(self, cause: str) -> None:
        self.enabled = False
        self.records.clear()
        print(f"Decoding runs without {self.mode}, because {cause}", file=sys.stderr)


class GraphReplayer(Replayer):
    """A CUDA graph has fixed sizes, so the numbers of sequences and of keys are rounded up to powers of two."""

    mode = "CUDA graphs"
    eager_passes = 3  # about what a capture and its check cost, so that a rare shape never pays for them

    def __init__(self, compute: Compute, model: Model, storage: Storage, tables: list[Tensor]) -> None:
        super().__init__(compute, model, storage, tables)
        self.stream = torch.cuda.Stream(storage.device)  # the default one cannot be captured
        self.pool = torch.cuda.graph_pool_handle()

    def _padded(self, shape: PassShape) -> PassShape:
        sequences, keys = (1 << (size - 1).bit_length() for size in (shape.sequences, max(shape.keys, FEWEST_KEYS)))
        return shape._replace(sequences=min(sequences, self.storage.slots - 1), keys=min(keys, self.storage.longest))

    def _served_by(self, padded: PassShape) -> PassShape:
        return padded

    def _record(self, shape: PassShape, blank_table: Tensor, hidden: Tensor | None) -> Record:
        device, graph = self.storage.device, torch.cuda.CUDAGraph()
        fixed_table, fixed_hidden = blank_table.to(device), None if hidden is None else torch.zeros_like(hidden)
        inputs = shape.depth, shape.width, fixed_table, torch.arange(shape.keys, device=device), fixed_hidden
        torch.cuda.synchronize(device)
        with torch.cuda.stream(self.stream):
            with _host_syncs_refused():  # this sets up cuBLAS on the stream, and fails more gently than a capture
                self.compute(*inputs)
            with torch.cuda.graph(graph, pool=self.pool, stream=self.stream, capture_error_mode="thread_local"):
                outputs = self.compute(*inputs)
        return _CapturedPass(graph, inputs, outputs).replay


class _CapturedPass(NamedTuple):
    """A CUDA graph, with the tensors that it reads and writes."""

    graph: torch.cuda.CUDAGraph
    inputs: tuple[int, int, Tensor, Tensor, Tensor | None]
    outputs: Outputs

    def replay(self, table: Tensor, _keys: int, hidden: Tensor | None) -> Outputs:
        _, _, fixed_table, _, fixed_hidden = self.inputs
        fixed_table.copy_(table)
        if fixed_hidden is not None and hidden is not None:
            fixed_hidden.copy_(hidden)
        self.graph.replay()
        return tuple(output.clone() for output in self.outputs)  # any graph of the pool may overwrite their memory


@contextmanager
def _host_syncs_refused() -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")  # torch calls it a prototype
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            torch.cuda.synchronize()


class CompiledReplayer(Replayer):
    """Compiling takes long, so one piece of code serves every length, every size of cache and every batch above 1."""

    mode = "compiling"
    eager_passes = 0

    def __init__(self, compute: Compute, model: Model, storage: Storage, tables: list[Tensor]) -> None:
        super().__init__(compute, model, storage, tables)
        if self.enabled and storage.is_quantized:  # and the check cannot see what a pass writes
            self._stop("the KV cache is quantised, which Inductor may round wrongly")
        if self.enabled and (fixed := [layer for layer in model.block_layers() if layer.loops_over_sizes]):
            self._stop(f"{type(fixed[0]).__name__} would be compiled again for each length")
        self.model_number = _MODEL_NUMBERS.setdefault(model, next(_numbers))
        for tensor in (*storage.tensors, *tables):
            let_length_vary(tensor)

    def _padded(self, shape: PassShape) -> PassShape:
        return shape if shape.keys > 1 else shape._replace(keys=2)  # a size of 1 would get code of its own

    def _served_by(self, padded: PassShape) -> PassShape:
        return PassShape(padded.depth, padded.width, min(padded.sequences, 2), 0)

    def _record(self, shape: PassShape, blank_table: Tensor, hidden: Tensor | None) -> Record:
        def replay(table: Tensor, keys: int, hidden: Tensor | None) -> Outputs:
            columns = torch.arange(keys)
            let_length_vary(columns)
            if shape.sequences > 1:
                let_length_vary(table)
                if hidden is not None:
                    let_length_vary(hidden)
            return _compiled_pass()(self.model_number, self.compute, shape.depth, shape.width, table, columns, hidden)

        return replay


_MODEL_NUMBERS = WeakKeyDictionary[Model, int]()
_numbers = count()


@cache
def _compiled_pass() -> Callable[..., Outputs]:
    # Left to itself, Inductor skips the roundings to BF16 inside a fused kernel.
    options = {"emulate_precision_casts": True, "size_asserts": False, "guard_filter_fn": _needed_guards}
    return compile_each_shape(_pass_of_model, fullgraph=True, options=options)


def _pass_of_model(number: int, compute: Compute, *inputs: Any) -> Outputs:
    assert number >= 0  # reading it makes torch compile anew for each model
    return compute(*inputs)


def _needed_guards(guards: list[Any]) -> list[bool]:
    """Which of its assumptions compiled code checks at each call: those on its sizes, its inputs and the stage's cache.

    Most others are on the model's modules, and cost a tenth of a small model's pass. A loaded model never changes, so
    its number stands in for them.
    """
    on_arguments = ("number", "compute", "inputs")
    return [not each.name or (each.name.startswith(on_arguments) and ".model" not in each.name) for each in guards]
