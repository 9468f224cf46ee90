"""The description of one tensor of the model: its shape, initial values, optimizer group, and how it is cut and cast.

Every tensor is a vector or a matrix. Matrices that share an input are stacked along rows, so that one GEMM runs them
all: gate and up, say, or the same projection of every expert. The spec remembers these logical matrices, since tensor
parallelism cuts each of them, and Hugging Face folders store each under a name of its own.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, NamedTuple, Self

from megatrain.schema.training import OptimizerConfig


@dataclass(frozen=True)
class Normal:
    """Initial values from a normal distribution around 0."""

    std: float


@dataclass(frozen=True)
class Constant:
    """The same initial value everywhere."""

    value: float


@dataclass(frozen=True)
class Quantiles:
    """Initial values from any distribution."""

    inverse_cdf: Callable[[Any], Any]
    """From an FP64 tensor of probabilities to the values at those quantiles."""


@dataclass(frozen=True)
class MergedVocabulary:
    """For each token, an id that it shares with the tokens that differ from it only in case, accents or spacing."""


@dataclass(frozen=True)
class DistinctIds:
    """In each row, different random integers from 0 up to `below`. A Hugging Face folder stores them as integers."""

    below: int


Initialiser = Normal | Constant | Quantiles | MergedVocabulary | DistinctIds


@dataclass(frozen=True)
class OptimizerGroup:
    """Tensors that the optimizer treats alike."""

    name: str
    decay: bool | Callable[[OptimizerConfig], bool]
    """Whether `optimizer.weight_decay` applies, or a function that says so."""
    lr_factor: Callable[[OptimizerConfig], float] | None = None
    """Gives the group's learning rate as a multiple of the schedule's, if it is not 1."""
    orthogonalised: bool = False
    """Whether Muon updates it, in a run that uses Muon. AdamW does otherwise."""

    def weight_decay(self, config: OptimizerConfig) -> float:
        """λ for this group: `optimizer.weight_decay`, or 0."""
        decays = self.decay(config) if callable(self.decay) else self.decay
        return config.weight_decay if decays else 0.0

    def relative_lr(self, config: OptimizerConfig) -> float:
        """The group's learning rate as a multiple of the schedule's."""
        return self.lr_factor(config) if self.lr_factor else 1


def _decays_norm_weights(config: OptimizerConfig) -> bool:
    return config.name == "muon" if config.decay_norm_weights is None else config.decay_norm_weights


MATRICES = OptimizerGroup("matrices", decay=True, orthogonalised=True)
EMBEDDINGS = OptimizerGroup("embedding and head", decay=True)
FILTERS = OptimizerGroup("convolution filters", decay=True)
NORMS = OptimizerGroup("norm weights", decay=_decays_norm_weights)
SCALARS = OptimizerGroup("biases and scalars", decay=False)
NOT_OPTIMIZED = OptimizerGroup("not optimized", decay=False)
"""For state that is saved with the weights but has no gradient, such as a router's bias."""


class Cut(Enum):
    """How the ranks of a pipeline stage divide a tensor. Data parallelism then shards what each rank is left with."""

    WHOLE = auto()
    """Each tensor-parallel rank has all of it, and their gradients are summed."""
    COLUMN_PARALLEL = auto()
    """Tensor parallelism cuts the outputs, which are the rows of the stored matrix. It cuts each logical matrix."""
    ROW_PARALLEL = auto()
    """Tensor parallelism cuts the inputs, which are the stored columns, so each rank's output is a partial sum."""
    EXPERT_PARALLEL = auto()
    """Expert parallelism gives each rank whole experts."""
    LOOKUP_TABLE = auto()
    """All ranks of the stage share the rows. It is never gathered, and only the rows that were read get a gradient."""


class ComputeFormat(Enum):
    """The format in which a tensor is used. Its master copy is always FP32."""

    FP32 = auto()
    """The master itself, as for norms and the router."""
    UNQUANTISED = auto()
    """The dtype of the activations, as for the embedding and head."""
    QUANTISED = auto()
    """The recipe's format for weights."""


class Exported(Enum):
    """The number format in which an export stores a tensor."""

    BY_FORMAT = auto()
    """As `--format` says. It is quantised only if it is also used quantised."""
    UNQUANTISED = auto()
    """Never quantised, since serving engines take no scales for it."""
    FP32 = auto()
    """Always FP32, as BF16 would change what the model computes. That holds for all that is not optimized, too."""


class RotaryRows(NamedTuple):
    """Which rows of a weight make the channels that RoPE pairs up as `model.rope_interleave` says."""

    last: int
    """The rotary rows are the last so many of each group."""
    of_every: int
    """The rows of a group, such as one head."""


class LogicalMatrix(NamedTuple):
    """One of the matrices that a tensor stacks."""

    name: str
    """As published. In a stack of experts, `{expert}` stands for the expert's number."""
    rows: int


class HeadPart(NamedTuple):
    """Some of the rows that a projection has for each attention head, such as those of the head's key."""

    rows: int
    clip_exponent: float = 0
    """QK-clip multiplies these rows by γ to this power, in order to multiply the head's logits by γ."""


@dataclass(frozen=True)
class ParameterSpec:
    """One tensor, whole, as a checkpoint holds it."""

    name: str
    """Its path within whatever lists it, as in `state_dict`."""
    shape: tuple[int, ...]
    init: Initialiser
    group: OptimizerGroup
    cut: Cut = Cut.WHOLE
    compute: ComputeFormat = ComputeFormat.FP32
    stacks: tuple[LogicalMatrix, ...] = ()
    """The logical matrices from top to bottom, of one expert if it has experts. By default it is one, named alike."""
    experts: int = 0
    """The number of routed experts that it stacks."""
    cut_side: str = ""
    """What tensor parallelism cuts, in terms of config keys, for the error when it does not divide."""
    exported: Exported = Exported.BY_FORMAT
    published_shape: tuple[int, ...] = ()
    """The shape of each logical matrix in a Hugging Face folder, if it has further dimensions of size 1 there."""
    rotary: RotaryRows | None = None
    """An export reorders these rows for engines that pair only adjacent channels."""
    unpublished_parts: tuple[int, ...] = ()
    """The rows of each matrix that it stacks, if those are finer than the published ones. Muon treats each apart."""
    head_parts: tuple[HeadPart, ...] = ()
    """What each head's rows consist of, if it has the same rows for every head. Muon can treat each part apart."""
    scalar_rows: int = 0
    """Its last rows, if each of them gives one scalar, such as a head's gate. Muon leaves those to AdamW."""

    def __post_init__(self) -> None:
        if not isinstance(self.init, Initialiser):
            raise TypeError(f"{self.name} has no initialiser; give it one, such as Normal(0.02) or Constant(0)")
        if not isinstance(self.group, OptimizerGroup):
            raise TypeError(f"{self.name} has no optimizer group; give it one, such as MATRICES or SCALARS")
        if len(self.shape) not in (1, 2):
            raise TypeError(f"{self.name} has the shape {self.shape}; flatten it to a vector or a matrix")
        if self.group.orthogonalised and (len(self.shape) == 1 or self.cut is Cut.LOOKUP_TABLE):
            raise TypeError(f"Muon cannot update {self.name}, a vector or a lookup table; try SCALARS or EMBEDDINGS")
        if self.stacks and (self.experts or 1) * sum(matrix.rows for matrix in self.stacks) != self.rows:
            raise TypeError(f"the logical matrices of {self.name} do not add up to its {self.rows} rows")
        if self.unpublished_parts and sum(self.unpublished_parts) != self.rows:
            raise TypeError(f"the unpublished parts of {self.name} do not add up to its {self.rows} rows")
        if self.head_parts and self.rows % sum(part.rows for part in self.head_parts):
            raise TypeError(f"the {self.rows} rows of {self.name} are not a whole number of heads")
        if self.scalar_rows and self.rows - self.scalar_rows not in (rows.start for _, rows in self.logical_matrices()):
            raise TypeError(f"the scalar rows of {self.name} must be whole logical matrices")

    @property
    def rows(self) -> int:
        return self.shape[0]

    @property
    def columns(self) -> int:
        """A vector counts as a single column."""
        return math.prod(self.shape[1:])

    @property
    def size(self) -> int:
        return self.rows * self.columns

    @property
    def is_optimized(self) -> bool:
        return self.group != NOT_OPTIMIZED

    @property
    def holds_ids(self) -> bool:
        """Whether its values are numbers of tokens or of experts, on which arithmetic makes no sense."""
        return isinstance(self.init, MergedVocabulary | DistinctIds)

    def logical_matrices(self) -> Iterator[tuple[str, range]]:
        """The published name and the rows of each logical matrix, over all experts."""
        start = 0
        for expert in range(self.experts or 1):
            for name, rows in self.stacks or [LogicalMatrix(self.name, self.rows)]:
                yield name.format(expert=expert), range(start, start + rows)
                start += rows

    def under(self, path: str) -> Self:
        """The same tensor, named from the module that holds its layer at `path`."""
        stacks = tuple(LogicalMatrix(f"{path}.{name}", rows) for name, rows in self.stacks)
        return replace(self, name=f"{path}.{self.name}", stacks=stacks)


def norm_weight(name: str, width: int) -> ParameterSpec:
    """The weight of the norm at `name`."""
    return ParameterSpec(f"{name}.weight", (width,), Constant(1), NORMS)


def linear_weight(
    name: str,
    inputs: int,
    outputs: int | dict[str, int],
    init: Initialiser,
    cut: Cut = Cut.WHOLE,
    cut_side: str = "",
    compute: ComputeFormat = ComputeFormat.QUANTISED,
    experts: int = 0,
) -> ParameterSpec:
    """The weight [outputs, inputs] of the linear layer at `name`, or one such for each of several experts.

    To stack logical matrices, give `outputs` as the published name and the size of each. Those of size 0 are left out.
    """
    sizes = {name: outputs} if isinstance(outputs, int) else outputs
    stacks = tuple(LogicalMatrix(f"{published}.weight", rows) for published, rows in sizes.items() if rows)
    shape = (experts or 1) * sum(sizes.values()), inputs
    return ParameterSpec(f"{name}.weight", shape, init, MATRICES, cut, compute, stacks, experts, cut_side)
