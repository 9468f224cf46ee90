"""The description of a kind of layer: all that the rest of megatrain needs to know of it, without importing torch.

A new kind of layer is a subclass of `LayerSpec`, a torch module that it names, and one call of `register_layer`.
docs/extending.md has a worked example.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Mapping, Sequence
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple

from megatrain.schema.config import Config
from megatrain.schema.layer_keys import LayerKeys, add_keys
from megatrain.schema.model import ModelConfig
from megatrain.schema.precision import PrecisionConfig
from megatrain.spec.costs import NO_FOOTPRINT, ContextTraffic, ExpertTraffic, Footprint, Workload
from megatrain.spec.parameters import Cut, Normal, ParameterSpec


class Slot(Enum):
    """A layer's place in a block. Each layer adds its output to the residual stream."""

    BEFORE_ATTENTION = auto()
    """Any number of these run first. They get the residual stream as it is, with no norm."""
    ATTENTION = auto()
    """The one layer that mixes tokens."""
    MLP = auto()
    """The one feed-forward layer."""


class Collective(Enum):
    """What tensor parallelism does around a submodule. Between layers, each rank has a slice of the tokens."""

    GATHER_INPUT = auto()
    """An all-gather before it, so that it runs on all tokens."""
    GATHER_OUTPUT = auto()
    """An all-gather after it. Where the output is narrower than the input, this sends less."""
    SCATTER_OUTPUT = auto()
    """A reduce-scatter after it, which sums a row-parallel result and leaves each rank its slice."""


class Addition(NamedTuple):
    """A part of a layer that `train.init_from` may add to weights that were trained without it."""

    path: str
    """Of the part's module, within the layer."""
    note: str
    """What the user is told when it is added, with `{source}` for the path of those weights."""


class HeadSizes(NamedTuple):
    """The heads that a layer hands to the attention kernel: how many there are, and the channels of each."""

    queries: int
    keys: int
    """Heads of keys, and of values. Each serves an equal group of the query heads."""
    qk_dim: int
    v_dim: int
    rotated: int
    """The channels that the rotary embedding turns."""


class LayerCases(NamedTuple):
    """Where the self-check and `doctor` find the cases of a layer's or a connection's own kernels."""

    function: str
    """As `package.module:name`. It takes a back end, a device, a number of tokens and `sizes`, and yields `Case`s."""
    sizes: tuple[int, ...]


class LayerSpec(ABC):
    """One layer of one block. The class describes the kind of layer, and an instance its sizes in a given model."""

    module: ClassVar[str]
    """The torch module, a subclass of `megatrain.model.layer.Layer`, as `package.module:Class`."""
    slot: ClassVar[Slot] = Slot.ATTENTION
    path: ClassVar[str] = "self_attn"
    """The layer's name within its block, and so a part of its tensors' names."""
    layer_type: ClassVar[str | None] = None
    """The entry of `model.layer_types` that asks for it."""
    mtp_layer_type: ClassVar[str | None] = None
    """That of the MTP blocks, if the trunk ends with this kind. By default they have `full_attention`."""
    config_keys: ClassVar[tuple[type[LayerKeys], ...]] = ()
    auxiliary_loss: ClassVar[str | None] = None
    """The metric's name, ending in `_loss`, if the layer adds a term of its own to the training loss."""
    compiles: ClassVar[bool] = True
    """Whether `train.compile` may trace it. One that loops over runs of tokens is better left eager."""
    addition: ClassVar[Addition | None] = None
    recomputed_projections: ClassVar[tuple[str, ...]] = ()
    """The paths of the linear layers that the module runs again in backward under `train.recompute=projections`."""

    def __init__(self, model: ModelConfig, block: int) -> None:
        self.model, self.block = model, block
        self.normal = Normal(model.initializer_range)
        """The usual initialiser of a matrix."""

    @classmethod
    def is_in(cls, model: ModelConfig, block: int) -> bool:
        """Whether this block has such a layer. Of several kinds of attention or MLP, the last registered one counts."""
        return model.layer_type_of(block) == cls.layer_type

    @classmethod  # noqa: B027
    def check_model(cls, model: ModelConfig) -> None:
        """Raises ValueError if the kind's keys are impossible. It is called for every model, with the layer or not."""

    @classmethod  # noqa: B027
    def check_run(cls, config: Config) -> None:
        """Raises UserError if the rest of the config does not suit the kind's keys. It too is called for every run."""

    @classmethod
    def keys_kept_from_run(cls, run: ModelConfig, source: ModelConfig, given: Collection[str]) -> dict[str, Any]:
        """The kind's model keys that a run keeps under `train.init_from`. For all others, the source's values count.

        `given` has the dotted keys that the user set.
        """
        return {}

    @classmethod
    def read_quantization_config(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The kind's `precision` keys for a Hugging Face folder. `settings` is empty if it is not quantised."""
        return {}

    def write_quantization_config(self, precision: PrecisionConfig) -> dict[str, Any]:
        """What a quantised export adds to its `quantization_config`, for the layer to run as it was trained."""
        return {}

    @abstractmethod
    def parameters(self) -> Sequence[ParameterSpec]:
        """Every tensor of the module's `state_dict`, in that order."""

    def trained_alone(self, config: Config) -> str | None:
        """The path of a submodule, if this run trains only such submodules and freezes the rest of the model."""
        return None

    @abstractmethod
    def collectives(self) -> Sequence[tuple[str, Collective]]:
        """What tensor parallelism inserts around which submodule. The path "" is the layer itself.

        A layer that treats each token by itself, and has no cut weight, needs none.
        """

    def tensor_parallel_heads(self) -> Mapping[str, int]:
        """The counts that `parallel.tp` must divide, by config key. The sides of cut weights are checked anyway."""
        return {}

    def context_traffic(self, work: Workload) -> ContextTraffic:
        """What it sends under context parallelism. To define this is to state that the module is right under it.

        A layer that treats each token by itself returns `NO_CONTEXT_TRAFFIC`. Any other has only some of a sequence's
        tokens, and must reach the rest through `context.context_parallel`.
        """
        raise TypeError(f"{type(self).__name__} does not support context parallelism")

    @classmethod
    def supports_context_parallelism(cls) -> bool:
        """Whether `context_traffic` is defined for this module. What a base says of another module does not count."""
        first = next(base for base in cls.__mro__ if {"module", "context_traffic"} & vars(base).keys())
        return first is not LayerSpec and "context_traffic" in vars(first)

    @property
    def chunk_multiple(self) -> int:
        """Under context parallelism, the tokens in a chunk of a sequence must be a multiple of this."""
        return 1

    @property
    def shortest_chunk(self) -> int:
        """A rank takes more than two chunks only if each has this many tokens. For layers that pay for each chunk."""
        return 1

    def kernel_cases(self, tp: int) -> LayerCases | None:
        """The cases of any kernels that only this kind of layer runs, at one tensor-parallel rank's sizes."""
        return None

    @abstractmethod
    def mixing_flops(self, seq_len: int) -> float:
        """One token's forward FLOPs that involve no weight, such as attention's scores, averaged over a sequence.

        Those of the weights are counted from `parameters`.
        """

    def active_size(self, parameter: ParameterSpec) -> int:
        """How many values of one of its parameters a token uses."""
        return parameter.size

    @property
    def head_sizes(self) -> HeadSizes | None:
        """Set by a kind that takes the place of latent attention. The rotary embedding and the self-check follow it."""
        return None

    @property
    def clipped_heads(self) -> int:
        """The heads whose logits QK-clip bounds. The module records them, and `head_parts` say which rows to scale."""
        return 0

    @property
    def cache_width(self) -> float:
        """Values that generation keeps in the KV cache for each token."""
        return 0

    @property
    def state_size(self) -> int:
        """FP32 values that generation keeps for each request, however long it is."""
        return 0

    @property
    def score_heads(self) -> int:
        """How many scores generation holds at once for each pair of a query and a cached key."""
        return 0

    def decoding_flops(self, context: int) -> float:
        """The `mixing_flops` of one generated token that sees `context` tokens, itself included."""
        return self.mixing_flops(2 * context - 1)  # in a sequence this long, the average token sees as many

    @abstractmethod
    def footprint(self, work: Workload) -> Footprint:
        """The bytes of activations that one micro-batch makes the layer hold on one rank, with the norm before it.

        For a first estimate, return `self.norm_and_linear_footprint(work)`, followed by
        `.then(work.activations(rows, width))` for each other tensor that backward needs.
        """

    def norm_and_linear_footprint(self, work: Workload) -> Footprint:
        """The footprint of the block's norm before the layer, and of the layer's linear layers apart from experts."""
        total = NO_FOOTPRINT
        if self.slot is not Slot.BEFORE_ATTENTION:
            total = work.activations(work.own_tokens, self.model.hidden_size)
        for weight in self.parameters():
            if not weight.group.orthogonalised:  # so it is no linear layer's
                continue
            if weight.cut is Cut.WHOLE:
                total = total.then(work.linear(work.own_tokens, weight.columns, weight.rows))
            elif weight.cut is Cut.COLUMN_PARALLEL:
                total = total.then(work.linear(work.tokens, weight.columns, weight.rows // work.tp))
            elif weight.cut is Cut.ROW_PARALLEL:
                total = total.then(work.linear(work.tokens, weight.columns // work.tp, weight.rows))
        return total

    def exchanged_width(self, path: str, collective: Collective) -> int:
        """The values of each token that one of `collectives` moves, read off the weight of the submodule at `path`."""
        if not path:
            return self.model.hidden_size
        for weight in self.parameters():
            is_linear_or_norm = weight.group.orthogonalised or len(weight.shape) == 1
            if weight.name == f"{path}.weight" and is_linear_or_norm:
                return weight.shape[-1] if collective is Collective.GATHER_INPUT else weight.rows
        raise TypeError(
            f"{type(self).__name__} has a collective at {path}, which is no linear layer or norm; "
            "override exchanged_width to say how many values of each token it moves"
        )

    def extra_tensor_bytes(self, work: Workload) -> float:
        """What a rank sends to its tensor-parallel peers in forward, besides `collectives`, that has no gradient."""
        return 0

    def expert_exchange(self, work: Workload) -> ExpertTraffic:
        """What a rank sends to other ranks' experts, and back. Only a layer with expert-parallel weights is asked."""
        raise TypeError(f"{type(self).__name__} has experts; override expert_exchange to say what they are sent")

    def cost_key(self) -> Hashable:
        """Equal for two blocks' layers of this kind only if they cost the same, as the planner then sizes just one."""
        shapes = tuple(parameter.shape for parameter in self.parameters())
        return shapes, self.mixing_flops(self.model.max_position_embeddings)

    def plan_notes(self, config: Config) -> Sequence[str]:
        """Sentences to add to the assumptions of `megatrain plan`, where its estimate is poor for this run."""
        return ()


LAYER_KINDS: list[type[LayerSpec]] = []
"""Every registered kind of layer, in order."""


def register_layer(kind: type[LayerSpec]) -> type[LayerSpec]:
    """Makes a kind of layer available, with its config keys and their checks. Call it before a config is read."""
    fixed_paths = {Slot.ATTENTION: "self_attn", Slot.MLP: "mlp"}
    if kind.slot in fixed_paths and kind.path != fixed_paths[kind.slot]:
        raise TypeError(f"{kind.__name__}.path must be {fixed_paths[kind.slot]!r}, as in every layer of its slot")
    if kind.slot not in fixed_paths and kind.path in fixed_paths.values():
        raise TypeError(f"{kind.__name__} runs before attention, and needs a `path` of its own")
    has_own_rule = any("is_in" in vars(base) for base in kind.__mro__ if base is not LayerSpec)
    if not has_own_rule and kind.layer_type is None:
        raise TypeError(f"no block would have {kind.__name__}; give it a `layer_type`, or override `is_in`")
    for keys in kind.config_keys:
        add_keys(keys)
    if kind.layer_type and kind.layer_type not in ModelConfig.known_layer_types:
        ModelConfig.known_layer_types.append(kind.layer_type)
    if kind.layer_type and kind.mtp_layer_type:
        ModelConfig.mtp_layer_types[kind.layer_type] = kind.mtp_layer_type
    ModelConfig.layer_checks.append(kind.check_model)
    Config.layer_checks.append(kind.check_run)
    LAYER_KINDS.append(kind)
    return kind
