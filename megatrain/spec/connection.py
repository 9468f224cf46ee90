"""The description of a kind of residual connection, without importing torch.

A plain block keeps one vector for each token: every layer reads it, and adds its output to it. A connection replaces
that rule at one site. It makes the layer's input from a state that may be wider than the model, and says how the
layer's output enters that state. A new kind is a subclass of `ConnectionSpec`, a torch module that it names, and one
call of `register_connection`. A block that no kind claims has the plain residual.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import ClassVar, NamedTuple

from megatrain.schema.layer_keys import LayerKeys, add_keys
from megatrain.schema.model import ModelConfig
from megatrain.spec.costs import Footprint, Workload
from megatrain.spec.layer import LAYER_KINDS, LayerCases, Slot
from megatrain.spec.parameters import ParameterSpec


class Site(Enum):
    """What a connection makes the input of."""

    ATTENTION = auto()
    MLP = auto()
    OUTPUT = auto()
    """The norm before the head, at the end of the trunk or of an MTP depth. Nothing is written back there."""


class StateShape(NamedTuple):
    """The vectors of `hidden_size` that the residual state has for each token."""

    streams: int = 1
    """Those that each layer writes anew."""
    kept: int = 0
    """Those that layers only read. They are a tensor of their own, which the blocks of a stage share."""

    @property
    def vectors(self) -> int:
        return self.streams + self.kept


ONE_STREAM = StateShape()
"""That of the plain residual."""


class ConnectionSpec(ABC):
    """The connection at one site of one block. The trunk's output counts as a site of its last block."""

    module: ClassVar[str]
    """The torch module, a subclass of `megatrain.model.connection.Connection`, as `package.module:Class`."""
    paths: ClassVar[Mapping[Site, str]]
    """Its name at each site, and so a part of its tensors' names."""
    config_keys: ClassVar[tuple[type[LayerKeys], ...]] = ()
    feeds_mtp: ClassVar[bool] = False
    """Whether MTP depths have it too, and read the streams of the depth before. If not, they read its normed output."""
    saves_update: ClassVar[bool] = False
    """Whether backward needs the layer's output, so that recomputing a block must run the MLP to its end."""

    def __init__(self, model: ModelConfig, block: int, site: Site) -> None:
        self.model, self.block, self.site = model, block, site
        self.path = self.paths[site]

    @classmethod
    @abstractmethod
    def is_in(cls, model: ModelConfig) -> bool:
        """Whether the model has this kind of connection. It may have only one."""

    @classmethod  # noqa: B027
    def check_model(cls, model: ModelConfig) -> None:
        """Raises ValueError if the kind's keys are impossible. It is called for every model."""

    @property
    @abstractmethod
    def state(self) -> StateShape:
        """The state as it reaches this site. The embedding gives one stream."""

    @abstractmethod
    def parameters(self) -> Sequence[ParameterSpec]:
        """Every tensor of the module's `state_dict`, in that order. Tensor parallelism cuts none of them."""

    @abstractmethod
    def footprint(self, work: Workload) -> Footprint:
        """The bytes that it holds for one micro-batch. The layer's input belongs to the layer's footprint."""

    @abstractmethod
    def vectors_moved(self) -> float:
        """The vectors of `hidden_size` that its forward and backward together read and write for each token."""

    def kernel_cases(self) -> LayerCases | None:
        """The cases of any kernels of its own. Only the trunk's output is asked, where the state is widest."""
        return None


CONNECTION_KINDS: list[type[ConnectionSpec]] = []


def register_connection(kind: type[ConnectionSpec]) -> type[ConnectionSpec]:
    """Makes a kind of connection available, with its config keys and their checks. Call it before a config is read."""
    for keys in kind.config_keys:
        add_keys(keys)
    ModelConfig.layer_checks.append(kind.check_model)
    CONNECTION_KINDS.append(kind)
    return kind


def connection_at(model: ModelConfig, block: int, site: Site) -> ConnectionSpec | None:
    """The connection at a site of a block, or None if the block has the plain residual."""
    for kind in CONNECTION_KINDS:
        if kind.is_in(model) and (kind.feeds_mtp or not model.depth_of(block)):
            return kind(model, block, site)
    return None


def _check_combination(model: ModelConfig) -> None:
    kinds = [kind for kind in CONNECTION_KINDS if kind.is_in(model)]
    if len(kinds) > 1:
        raise ValueError(f"{_keys_set(model, *kinds)} ask for different residual connections; keep one of them")
    for layer in LAYER_KINDS if kinds else ():
        if layer.slot is Slot.BEFORE_ATTENTION and any(layer.is_in(model, block) for block in range(model.n_blocks)):
            raise ValueError(
                f"the layer `{layer.path}` reads the one residual stream and adds to it, and with "
                f"{_keys_set(model, *kinds)} there are several; leave out one of the two"
            )


def _keys_set(model: ModelConfig, *kinds: type[ConnectionSpec]) -> str:
    given = (keys.of(model).model_dump(exclude_defaults=True) for kind in kinds for keys in kind.config_keys)
    return " and ".join(f"{key}={value}" for values in given for key, value in values.items())


ModelConfig.layer_checks.append(_check_combination)
