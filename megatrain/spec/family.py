"""The description of a model family: one of transformers' architectures, and how our models map to and from it.

A family says which kinds of layer the architecture has, how its config.json reads, what it names its tensors, and what
vLLM and SGLang need of it. Neither side may ever read a setting that it would compute differently: `allowed` guards an
import, and `unsupported` an export. A new family is a subclass in `families/`, and its entry in `FAMILIES` there.
"""

import json
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from megatrain.errors import UserError
from megatrain.schema.model import ModelConfig
from megatrain.spec.layer import LAYER_KINDS, LayerSpec
from megatrain.spec.layers.moe import ROUTER_BIAS, MoESpec
from megatrain.spec.model import EMBEDDING, HEAD, ModelSpec, model_spec
from megatrain.spec.parameters import ParameterSpec

Settings = dict[str, Any]
"""Keys of a config.json, or of our `model` section, with their values."""
AllowedValues = Mapping[str, tuple[Any, ...]]
"""The values that each key may have, if it is given."""

# transformers takes these for our keys in any family.
_OTHER_SPELLINGS = {"num_nextn_predict_layers": "num_mtp_layers", "n_routed_experts": "num_local_experts"}
# transformers obeys these in any family: attention in both directions, and settings that differ from layer to layer.
_ALLOWED_ANYWHERE: AllowedValues = {"is_causal": (True,), "per_layer_config": (None, {})}
_MIXTRAL_MATRICES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


class PublishedTensor(NamedTuple):
    """One tensor of a Hugging Face folder. It is a run of whole rows of one of ours."""

    name: str
    first_row: int
    """Where it starts in our tensor."""
    shape: tuple[int, ...]
    """As a vector or a matrix."""
    stored_shape: tuple[int, ...]
    """`shape`, with any dimensions of size 1 that it has in the file."""
    module: str
    """The module of transformers that holds it. All routed experts of a layer are one module."""

    @classmethod
    def whole(cls, name: str, shape: tuple[int, ...]) -> "PublishedTensor":
        """A tensor that is published in one piece, and in the shape that it has here."""
        return cls(name, 0, shape, shape, name.removesuffix(".weight"))

    @property
    def is_stored_as_matrix(self) -> bool:
        """Whether it is a matrix both here and in the file. Only such a tensor can have block scales."""
        return len(self.shape) == len(self.stored_shape) == 2

    @property
    def rows(self) -> range:
        """Its rows in our tensor."""
        return range(self.first_row, self.first_row + self.shape[0])


def check_allowed(settings: Mapping[str, Any], allowed: AllowedValues) -> None:
    """Raises UserError for the first setting that has a value which megatrain does not compute."""
    for key, values in allowed.items():
        if key in settings and settings[key] not in values:
            choices = ", ".join(map(json.dumps, values))
            raise UserError(f"{key}={json.dumps(settings[key])} is not supported; only {choices} is")


class Family:
    """One model, seen as a member of a family. The class describes the family, and reads its config.json."""

    model_type: ClassVar[str]
    architecture: ClassVar[str]
    """The name of its class in transformers."""
    layer_kinds: ClassVar[tuple[type[LayerSpec], ...]] = ()
    """The kinds of layer that it has. A subclass of one of them is another kind."""

    defaults: ClassVar[Settings] = {}
    """Each of our model keys that its config.json holds, with the value that transformers assumes if that is silent."""
    allowed: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """For keys that megatrain or the family computes only some values of, those values."""
    renamed_keys: ClassVar[dict[str, str]] = {}
    """From our name of a key to the family's. `defaults` and `allowed` use ours."""
    derived_keys: ClassVar[tuple[str, ...]] = ()
    """Further model keys that it can express, which its `read_settings` and `write_settings` translate."""
    constant_settings: ClassVar[Settings] = {}
    """What every config.json that we write has besides."""

    has_router_bias: ClassVar[bool] = True
    loads_elsewhere: ClassVar[bool] = True
    """Whether transformers, vLLM and SGLang know it, so that an export must suit them."""
    always_interleaves: ClassVar[bool] = False
    """Whether some loader pairs adjacent rotary channels, whatever `rope_interleave` says."""
    unread_prefixes: ClassVar[tuple[str, ...]] = ()
    """How the names begin of a folder's tensors that are no part of the language model, such as a vision tower's."""
    stacked_modules: ClassVar[dict[str, tuple[str, ...]]] = {}
    """For a published matrix, the engines' modules that stack it with others. They ask by these if it is quantised."""

    def __init__(self, model: ModelConfig) -> None:
        self.model = model

    @cached_property
    def spec(self) -> ModelSpec:
        return model_spec(self.model)

    def layers_of(self, kind: type[LayerSpec]) -> list[LayerSpec]:
        """The model's layers of this kind."""
        return [layer for layer in self.spec.layers if isinstance(layer, kind)]

    def names_in(self, kind: type[LayerSpec], *names: str) -> list[str]:
        """The full names of these tensors or submodules, in every layer of this kind."""
        return [f"layers.{layer.block}.{layer.path}.{name}" for layer in self.layers_of(kind) for name in names]

    # Whether the model belongs to the family.

    def resembles(self) -> bool:
        """Whether the model has what sets this family apart. Of several that it resembles, the last listed counts.

        So a family that extends another must define this anew, or it takes over that one's exports.
        """
        return False

    def unsupported(self) -> list[str]:
        """All that the model has and the family lacks, in words for the user. If nothing, both compute the same."""
        values = self.model.model_dump(mode="json")
        keys = self._changed_keys_that_it_lacks()
        keys += [key for key in values if key in self.allowed and values[key] not in self.allowed[key]]
        keys += self.unsupported_sizes()
        unnamed_layers = []
        for kind in dict.fromkeys(type(layer) for layer in self.spec.layers if type(layer) not in self.layer_kinds):
            if kind.layer_type not in {None, *(known.layer_type for known in self.layer_kinds)}:
                keys.append("layer_types")
            elif not _model_keys_of([kind]).intersection(keys):
                unnamed_layers.append(f"the layer {kind.__name__}")
        return [*(f"model.{key}={json.dumps(values[key])}" for key in dict.fromkeys(keys)), *unnamed_layers]

    def unsupported_sizes(self) -> list[str]:
        """The model keys whose values transformers' class cannot run, for reasons that `allowed` cannot state."""
        return []

    def _changed_keys_that_it_lacks(self) -> list[str]:
        """The keys that config.json has no place for, and that make this model differ from one with their defaults."""
        expressed = {*self.defaults, *self.derived_keys, "layer_types", "export_as"}
        without_effect = _model_keys_of(LAYER_KINDS) - _model_keys_of([type(layer) for layer in self.spec.layers])
        if not self.model.num_nextn_predict_layers:
            without_effect.add("mtp_style")
        return [
            key
            for key, field in ModelConfig.all_fields().items()
            if key not in expressed | without_effect
            and getattr(self.model, key) != field.get_default(call_default_factory=True)
        ]

    # config.json

    @classmethod
    def recognises(cls, published: Settings) -> bool:
        """Whether a config.json that names another family's architecture has settings which make it this one's."""
        return False

    @classmethod
    def read_config(cls, published: Settings) -> Settings:
        """Our `model` section, not yet validated, for the contents of a config.json."""
        check_allowed(published, _ALLOWED_ANYWHERE)
        respelled = {ours: published[theirs] for ours, theirs in _OTHER_SPELLINGS.items() if theirs in published}
        renamed = {ours: published[theirs] for ours, theirs in cls.renamed_keys.items() if theirs in published}
        return cls.read_settings(respelled | published | renamed)

    @classmethod
    def read_settings(cls, given: Settings) -> Settings:
        """The part of `read_config` that a family extends. `given` already has our names for `renamed_keys`."""
        check_allowed(given, cls.allowed)
        return {key: given.get(key, default) for key, default in cls.defaults.items()}

    def write_config(self) -> Settings:
        """The model's part of config.json."""
        renamed = {self.renamed_keys.get(key, key): value for key, value in self.write_settings().items()}
        return {"architectures": [self.architecture], "model_type": self.model_type} | renamed

    def write_settings(self) -> Settings:
        """The part of `write_config` that a family extends. It uses our names for `renamed_keys`."""
        return self.model.model_dump(include=set(self.defaults)) | self.constant_settings

    # Tensors

    def published_name(self, name: str) -> str:
        """The family's name for a logical matrix or a module, from the name that it has in the model's spec."""
        return name if name == HEAD else f"model.{name}"

    def with_mixtral_names(self, name: str) -> str:
        """A published name, if an MoE layer is `block_sparse_moe` and a routed expert's matrices are `w1` to `w3`."""
        words = name.split(".")  # model.layers.BLOCK.mlp.experts.EXPERT.MATRIX.weight
        if words[3:4] == ["mlp"] and self.model.is_moe(int(words[2])):
            words[3] = "block_sparse_moe"
            if words[4:5] == ["experts"]:
                words = [_MIXTRAL_MATRICES.get(word, word) for word in words]
        return ".".join(words)

    def usual_name(self, name: str) -> str:
        """The published name of a tensor that a folder may also hold under another."""
        return name

    def usual_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The stored shape of a vector that a folder may also hold in another, or with padding at its end."""
        return shape

    @cached_property
    def published_tensors(self) -> dict[str, list[PublishedTensor]]:
        """For each of our tensors, in order, the published ones that it stacks. Those in `absent_tensors` have none."""
        absent = self.absent_tensors()
        published = {name: [] if name in absent else self._split(each) for name, each in self.spec.parameters.items()}
        for name, count in Counter(tensor.name for stack in published.values() for tensor in stack).items():
            if count > 1:
                raise TypeError(f"{count} logical matrices are published as {name}; give each a name of its own")
        return published

    def _split(self, parameter: ParameterSpec) -> list[PublishedTensor]:
        # The module of routed experts is named by what comes before an expert's number.
        first = parameter.stacks[0].name if parameter.stacks else parameter.name
        experts_module = first.partition(".{expert}")[0] if parameter.experts else None
        stack = []
        for name, rows in parameter.logical_matrices():
            module = self.published_name(experts_module or name).removesuffix(".weight")
            shape = len(rows), *parameter.shape[1:]
            stored_shape = parameter.published_shape or shape
            stack.append(PublishedTensor(self.published_name(name), rows.start, shape, stored_shape, module))
        return stack

    def absent_tensors(self) -> dict[str, str]:
        """Our tensors that the family lacks, each with words for what it is.

        They are read as zeros, and a model in which one is not zero does not belong to the family.
        """
        if self.has_router_bias:
            return {}
        what = f"a router bias (see train.bias_update_speed) under model.scoring_func={self.model.scoring_func}"
        return dict.fromkeys(self.names_in(MoESpec, ROUTER_BIAS), what)

    def repeated_tensors(self) -> Iterator[tuple[PublishedTensor, str]]:
        """Each copy that a folder has of a tensor which the model shares, with our name of that tensor.

        Every MTP layer repeats the embedding and the head. A tied head is written too, as vLLM never ties these models.
        """
        head = self.spec.head
        copies = {HEAD: head.name} if self.model.tie_word_embeddings else {}
        for block in range(self.model.num_hidden_layers, self.model.n_blocks):
            copies[f"layers.{block}.{EMBEDDING}"] = EMBEDDING
            copies[f"layers.{block}.shared_head.head.weight"] = head.name
        for name, ours in copies.items():
            yield PublishedTensor.whole(self.published_name(name), head.shape), ours

    def empty_tensors(self) -> Iterator[PublishedTensor]:
        """Tensors of size 0 that the model lacks: without shared experts, transformers builds one of width 0."""
        if self.model.n_shared_experts:
            return
        width = self.model.hidden_size
        for module in self.names_in(MoESpec, "shared_experts"):
            for matrix, shape in (("gate_proj", (0, width)), ("up_proj", (0, width)), ("down_proj", (width, 0))):
                yield PublishedTensor.whole(self.published_name(f"{module}.{matrix}.weight"), shape)

    # vLLM and SGLang. What the families say of them is read from the source of vLLM 0.36 and SGLang 1.0, and not run.

    def engine_names(self, modules: Collection[str]) -> set[str]:
        """These published names of modules, and the other names under which an engine looks for them."""
        names = set(modules)
        for module in modules:
            parent, _, matrix = module.rpartition(".")
            names.update(f"{parent}.{stack}" for stack in self.stacked_modules.get(matrix, ()))
        # SGLang calls its one MTP layer `decoder`.
        return names | {name.replace(f".layers.{self.model.num_hidden_layers}.", ".decoder.") for name in names}

    def misread_in_fp8(self) -> Collection[str]:
        """Our tensors that an engine would load with the wrong scales, whatever their shapes."""
        return ()

    def engine_limits(self) -> Iterator[str]:
        """A sentence for each way in which an engine would refuse this model, or compute it differently."""
        yield from ()

    def fp8_limits(self, kept_in_bf16: Collection[str]) -> Iterator[str]:
        """The same for a quantised export, given the published names of the matrices that could not be FP8."""
        yield from ()

    def sglang_fp4_limits(self) -> Iterator[str]:
        """The same for an export with FP4 experts that SGLang loads."""
        yield from ()


def _model_keys_of(kinds: Collection[type[LayerSpec]]) -> set[str]:
    """The keys that these kinds of layer add to the `model` section."""
    groups = {keys for kind in kinds for keys in kind.config_keys if keys.extends is ModelConfig}
    return {name for keys in groups for name in keys.model_fields}
