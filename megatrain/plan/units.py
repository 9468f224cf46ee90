"""A config's model as the planner sees it, whatever the layout: a row of units, of which most are alike.

The search sizes thousands of layouts, so costs are cached for each unit. Units that cost the same, such as all the MoE
blocks of DeepSeek-V3, are one object here. The objects hash by identity, which keeps the caches quick.
"""

from collections import Counter
from collections.abc import Hashable
from functools import lru_cache

from megatrain.config import Config
from megatrain.spec.chunks import chunks_per_rank
from megatrain.spec.costs import Workload
from megatrain.spec.model import Unit, model_spec
from megatrain.spec.parameters import Cut


class PlannedUnit:
    """A unit of the model, with those of its sizes that no layout changes. It stands for all units like it."""

    def __init__(self, unit: Unit, position: int, trains: bool, seq_len: int) -> None:
        self.position = position
        """In the model, of the first unit like it."""
        self.trains = trains
        self.block, self.layers = unit.block, unit.layers
        self.embeds, self.predicts = unit.embeds, unit.predicts
        self.hidden_size = unit.model.hidden_size
        self.connections, self.state = unit.connections, unit.state
        self.recomputes_output = unit.predicts or any(each.saves_update for each in unit.connections)
        """Whether recomputing it runs the MLP to its end. Recomputation stops at the last tensor that was saved."""

        optimized = [parameter for parameter in unit.parameters if parameter.is_optimized]
        self.weights = tuple(weight for weight in optimized if weight.cut is not Cut.LOOKUP_TABLE)
        """The parameters that FSDP shards."""
        self.lookup_table_size = sum(weight.size for weight in optimized if weight.cut is Cut.LOOKUP_TABLE)

        by_layer = unit.block.parameters_by_layer if unit.block else ()
        owned = [(layer, parameter) for layer, parameter in by_layer if layer]
        self.lookup_tables = tuple((layer, table) for layer, table in owned if table.cut is Cut.LOOKUP_TABLE)
        """Each with its layer."""
        with_experts = (layer for layer, weight in owned if weight.cut is Cut.EXPERT_PARALLEL)
        self.expert_layers = tuple(dict.fromkeys(with_experts))

        # Forward FLOPs for one token.
        self.mixing_flops = unit.mixing_flops(seq_len)
        self.head_flops = unit.head_flops
        self.gemm_flops = unit.flops(seq_len) - self.mixing_flops - self.head_flops
        self.routed_flops = 2 * sum(layer.active_size(weight) for layer, weight in owned if weight.experts)
        """The part of `gemm_flops` that is the routed experts'."""
        recomputed = {f"{layer.path}.{path}.weight" for layer in unit.layers for path in layer.recomputed_projections}
        self.recomputed_flops = 2 * sum(weight.size for _, weight in owned if weight.name in recomputed)
        """The part of `gemm_flops` that `train.recompute=projections` repeats."""

    def __lt__(self, other: "PlannedUnit") -> bool:
        """An order, so that a tie between two equally busy ranks always falls the same way."""
        return self.position < other.position


class PlannedModel:
    """The units of a config's model. `gpu` is False to size a run on CPUs, and a node has `per_node` devices."""

    def __init__(self, config: Config, gpu: bool = True, per_node: int = 1) -> None:
        self.config, self.model, self.gpu = config, config.model, gpu
        self.node_size = config.parallel.node_size or per_node
        self.recipe = config.precision.formats
        self.spec = model_spec(config.model)
        seq_len = config.data.seq_len

        trained = self.spec.trained_modules(config)
        self.trains_everything = trained is None
        first_of_kind: dict[Hashable, PlannedUnit] = {}
        units = []
        for position, unit in enumerate(self.spec.units):
            # A block in which only a submodule trains counts as frozen, since such submodules are small.
            trains = trained is None or (unit.block is not None and f"layers.{unit.block.index}" in trained)
            kind = trains, unit.embeds, unit.predicts, *((type(layer), layer.cost_key()) for layer in unit.layers)
            kind += tuple(connection.state for connection in unit.connections)
            if kind not in first_of_kind:
                first_of_kind[kind] = PlannedUnit(unit, position, trains, seq_len)
            units.append(first_of_kind[kind])
        self.units = tuple(units)
        self.counts = Counter(units)
        """How often each distinct unit occurs."""

        matrix = Unit(config.model, "vocabulary", (self.spec.embedding,))
        self.vocabulary = PlannedUnit(matrix, 0, self.trains_everything, seq_len)
        """The weights of the embedding, or those of the head, which are as large. Several units may share each."""


@lru_cache(1 << 14)
def workload(planned: PlannedModel, tokens: int, tp: int, ep: int, cp: int, recompute: str) -> Workload:
    """A micro-batch of so many tokens. Equal arguments give the same object, so that it can key other caches."""
    data, machine = planned.config.data, (planned.gpu, planned.node_size)
    chunks = chunks_per_rank(planned.spec.layers, data.seq_len // cp, data.mask_documents and cp > 1)
    return Workload(tokens // cp, data.seq_len, planned.recipe, tp, ep, recompute, *machine, cp, chunks)
