"""The check that `train` makes before it allocates: will the run fit, and if not, which keys would make it."""

from megatrain.config import Config
from megatrain.config.layout import resolve_layout
from megatrain.errors import UserError
from megatrain.plan.devices import GB, known_devices
from megatrain.plan.job import Job
from megatrain.plan.memory import fullest_rank
from megatrain.plan.rates import assumed_rates
from megatrain.plan.search import MOST_LAYERS, Search, overrides

ESTIMATE_ERROR = 0.15
"""The share by which the estimate may exceed the memory before a run is refused."""
SHARE_FOR_TENSORS = 0.94
"""Of the memory, in a layout that is suggested. The rest is left to CUDA and NCCL."""


def check_memory(config: Config, ranks: int, memory_bytes: float, gpu: bool = True) -> None:
    """Refuses a run that clearly cannot fit in each rank's memory, and says what would."""
    rank, memory = fullest_rank(Job.of(config, resolve_layout(config, ranks), gpu))
    needed = sum(memory)
    if config.train.compile or config.precision.backend == "transformer_engine":  # they save other tensors
        needed -= memory.activations + memory.temporary
    if needed <= memory_bytes * (1 + ESTIMATE_ERROR):
        return
    kinds = ", ".join(f"{kind.replace('_', ' ')} {size / GB:,.1f}" for kind, size in memory._asdict().items())
    where = f" of pipeline stage {rank}" if config.parallel.pp > 1 else ""
    problem = f"each rank{where} needs about {sum(memory) / GB:,.1f} GB ({kinds}), and has {memory_bytes / GB:,.1f} GB"
    raise UserError(f"{problem}; {_advice(config, ranks, memory_bytes, gpu)}")


def _advice(config: Config, ranks: int, memory_bytes: float, gpu: bool) -> str:
    if config.model.n_blocks <= MOST_LAYERS:
        rates = assumed_rates(known_devices()["h100"], config.precision.formats)  # they only order the suggestions
        search = Search(config, SHARE_FOR_TENSORS * memory_bytes, rates, gpu=gpu)
        if suggestions := [keys for job in search.ranked(ranks, 3) if (keys := overrides(job))]:
            return "these would fit:" + "".join(f"\n  {' '.join(keys)}" for keys in suggestions)
        if gpu and (fewest := search.fewest_ranks()):
            return f"no layout fits; it takes {fewest} of these GPUs: see `megatrain plan CONFIG --gpus {fewest}`"
    return "use a smaller model or data.seq_len, or see what `megatrain plan CONFIG --gpus N` finds"
