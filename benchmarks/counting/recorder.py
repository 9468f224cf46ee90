"""Notes every launch of a step, with the micro-batch, the block and the category that it belongs to."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from megatrain.kernels.triton.launch import KernelLaunch

from .categories import OTHER, running_category
from .costs import Cost, Rates, tensors_in
from .eager import FREE, eager_cost
from .kernels import Load, kernel_cost


class Entry(NamedTuple):
    """One launch. `micro_batch` and `block` are None for work outside any."""

    micro_batch: int | None
    block: int | None
    cost: Cost


class Recorder(TorchDispatchMode):
    """Sees torch's operations as a dispatch mode, and our kernels as the list that `record_launches` appends to."""

    def __init__(self, load: Load, rates: Rates) -> None:
        super().__init__()
        self.load, self.rates = load, rates
        self.micro_batch: int | None = None
        self.block: int | None = None
        self.entries: list[Entry] = []
        self.sent: list[tuple[int | None, str, float]] = []
        """Each collective's micro-batch, name and bytes."""
        self.syncs: list[tuple[int | None, int]] = []
        """Each host sync's micro-batch, and the number of entries before it."""
        self._origins: dict[int, tuple[str, int | None]] = {}  # the category and block that made each autograd node

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back as plain tensors
        kwargs = kwargs or {}
        out, name = op(*args, **kwargs), op.__name__.partition(".")[0]
        if "c10d" in op.namespace:
            self._note_collective(name, args)
        elif op.namespace not in ("prim", "profiler"):
            if op.is_view or name in FREE or not any(x.numel() for x in tensors_in((out, args[:1]))):
                self._place()  # even a view makes a node, whose backward may cost something
            else:
                self.note_eager(name, args, kwargs, out)
        return out

    def note_eager(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> None:
        """Notes one of torch's operations."""
        category, block = self._place()
        self.entries.append(Entry(self.micro_batch, block, eager_cost(name, args, kwargs, out, category, self.rates)))

    def append(self, job: KernelLaunch) -> None:
        """Notes a launch of one of our kernels."""
        category, block = self._place()
        self.entries.append(Entry(self.micro_batch, block, kernel_cost(job, category, self.load, self.rates)))

    def note(self, cost: Cost) -> None:
        """Notes a launch that a stand-in has priced."""
        self.entries.append(Entry(self.micro_batch, self._place()[1], cost))

    def note_sync(self) -> None:
        """Notes that the host waits for the device here."""
        self.syncs.append((self.micro_batch, len(self.entries)))

    def _place(self) -> tuple[str, int | None]:
        """The category and block of the running operation. In backward, they are those of the node's forward."""
        category, node = running_category(), torch._C._current_autograd_node()
        if node is None:
            place = category or OTHER, self.block
            self._origins.setdefault(torch.autograd._get_sequence_nr() - 1, place)
            return place
        of_forward, block = self._origins.get(node._sequence_nr(), (OTHER, None))
        is_ours = isinstance(node, torch.autograd.function.BackwardCFunction)  # then this is autograd adding gradients
        return category or (OTHER if is_ours else of_forward), block

    def _note_collective(self, name: str, args: tuple[Any, ...]) -> None:
        groups = [arg for arg in args if isinstance(arg, torch.ScriptObject)]
        if not groups or name == "recv_":
            return
        ranks = dist.ProcessGroup.unbox(groups[0]).size()
        share = 1 if name == "send" else (1 - 1 / ranks) * (2 if name == "allreduce_" else 1)
        largest = max(x.numel() * x.element_size() for x in tensors_in(args))
        self.sent.append((self.micro_batch, f"{name.strip('_')} over {ranks}", share * largest))
