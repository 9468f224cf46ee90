"""The check that `train` makes before it allocates: will the run fit, and if not, which keys would make it.

Overlap holds more activations and changes no result. So a run that would be short of memory with it goes without.
Merged wgrads hold operands too. They save less time than overlap does, so they give way first.
"""

from megatrain.config import Config
from megatrain.config.layout import resolve_layout
from megatrain.errors import UserError
from megatrain.plan.devices import GB, known_devices
from megatrain.plan.job import Job
from megatrain.plan.memory import fits, fullest_rank
from megatrain.plan.rates import assumed_rates
from megatrain.plan.search import MOST_LAYERS, Search, overrides

ESTIMATE_ERROR = 0.15
"""The share by which the estimate may exceed the memory before a run is refused."""
SHARE_FOR_TENSORS = 0.94
"""Of the memory, in a layout that is suggested. The rest is left to CUDA and NCCL."""
SHARE_WITH_OVERLAP = 0.95
"""Of the memory, the most that a run may need with overlap. It is a little more, so that a suggestion keeps overlap."""


def settle_merged_wgrads(
    config: Config, ranks: int, memory_bytes: float, gpu: bool = True, so_far: int | None = None
) -> tuple[Config, str | None]:
    """Returns the config with as many merged wgrads as the memory has room for; and if that is fewer, a line on it.

    Merging changes the rounding of sums, and `parallel.overlap` must not. So the answer does not depend on that key:
    room is left for overlap wherever it can fit. Nor must a resume on other GPUs change it. So `so_far`, the limit with
    which the run has been trained on this layout, holds as long as it fits without overlap.
    """

    def job_with(merged: int, overlap: bool) -> Job:
        tried = config.with_keys("parallel", max_merged_wgrads=merged, overlap=overlap)
        return Job.of(tried, resolve_layout(tried, ranks), gpu)

    def has_room(merged: int, overlap: bool) -> bool:
        return fits(job_with(merged, overlap), SHARE_WITH_OVERLAP * memory_bytes)

    wanted = job_with(config.parallel.max_merged_wgrads, False).merged_wgrads
    if wanted == 1:
        return config, None
    reason = f"the memory has no room to merge {wanted} micro-batches"
    if so_far == 1 or (so_far and has_room(so_far, overlap=False)):
        merged, reason = so_far, "the run has had that limit so far, and another would round differently"
    else:
        overlap = has_room(1, overlap=True)
        merged = next((count for count in range(wanted, 1, -1) if has_room(count, overlap)), 1)
        reason += "; from here on, sums round differently" if so_far else ""
    if merged >= wanted:
        return config, None
    note = f"running with parallel.max_merged_wgrads={merged}: {reason}"
    return config.with_keys("parallel", max_merged_wgrads=merged), note


def settle_overlap(config: Config, ranks: int, memory_bytes: float, gpu: bool = True) -> tuple[Config, str | None]:
    """Returns the config to run; and if it asks for overlap and has expert exchanges but gets none, a line on why."""
    parallel, reason = config.parallel, None
    if not parallel.overlap or parallel.ep == 1:
        return config, None
    job = Job.of(config, resolve_layout(config, ranks), gpu)
    if parallel.overlap_obstacle:
        reason = parallel.overlap_obstacle
    elif job.micro_batches == 1:
        reason = "a rank has only one micro-batch in a step; a smaller train.micro_batch_size would give it more"
    elif (needed := sum(fullest_rank(job)[1])) > SHARE_WITH_OVERLAP * memory_bytes:
        config = config.with_keys("parallel", overlap=False)
        reason = (
            f"a rank would need about {needed / GB:,.1f} GB of its {memory_bytes / GB:,.1f} with it; "
            "`megatrain plan` lists layouts that have the room"
        )
    return config, reason and f"expert traffic runs without overlap: {reason}"


def check_memory(config: Config, ranks: int, memory_bytes: float, gpu: bool = True) -> None:
    """Refuses a run that clearly cannot fit in each rank's memory, even without overlap, and says what would."""
    to_run, _ = settle_merged_wgrads(config, ranks, memory_bytes, gpu)
    to_run, _ = settle_overlap(to_run, ranks, memory_bytes, gpu)
    rank, memory = fullest_rank(Job.of(to_run, resolve_layout(to_run, ranks), gpu))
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
