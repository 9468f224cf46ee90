"""The answer of `megatrain plan`: the fastest layouts that fit, each with its costs and the command that runs it.

The fields of `Plan` and `Estimate` are the keys of `--json`.
"""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from megatrain.config import Config, with_overrides
from megatrain.config.layout import MULTIPROCESSORS_FOR_NCCL, layout_problem
from megatrain.errors import UserError
from megatrain.files import expand_home
from megatrain.plan.devices import GB, Device
from megatrain.plan.gathers import fp32_gatherer
from megatrain.plan.job import Job
from megatrain.plan.memory import fullest_rank
from megatrain.plan.optimizer import checkpoint_bytes
from megatrain.plan.rates import (
    ATTENTION_SHARE,
    BANDWIDTH_SHARE,
    GEMM_SHARE,
    Rates,
    assumed_rates,
    measured_rates,
    why_unquantized_rate,
)
from megatrain.plan.search import MOST_GPUS, MOST_LAYERS, SEARCHED_KEYS, Search, overrides, settings
from megatrain.plan.speed import run_seconds, step_time
from megatrain.plan.traffic import bytes_per_token
from megatrain.recipes import FP32
from megatrain.spec.model import count_parameters, model_spec, training_flops

LAUNCH_FOLDER = Path(__file__).parents[2] / "launch"
SBATCH_GPUS_PER_NODE = 8
"""What `launch/slurm.sbatch` asks for by itself."""


@dataclass(frozen=True)
class Estimate:
    """One layout and its costs. The fields up to `recompute` are the keys that the search varies."""

    tp: int
    cp: int
    ep: int
    pp: int
    schedule: str
    overlap: bool
    """Whether it hides expert traffic under another micro-batch, which takes more than `parallel.overlap=true`."""
    split: tuple[int, ...]
    zero_stage: int
    shard_size: int
    micro_batch_size: int
    recompute: str
    dp: int
    micro_batches: int
    fullest_rank: int
    """The first global rank of the pipeline rank that needs most memory."""
    memory_bytes: dict[str, int]
    """Of that rank, by the kinds of `memory.Memory`, and their total."""
    bytes_per_token: dict[str, int]
    """Sent by all ranks, by the kinds of `traffic.Traffic`."""
    bubble: float
    step_seconds: float
    tokens_per_s: float
    mfu: float | None
    """Of the device's BF16 peak, if it has one."""
    days: float
    """Of the whole run."""
    gpu_hours: float
    overrides: list[str]
    """The keys in which it differs from the config."""
    command: str


@dataclass(frozen=True)
class Plan:
    """All that `megatrain plan` prints."""

    parameters: int
    active_parameters: int
    mtp_parameters: int
    tokens: int
    """Of the whole run."""
    checkpoint_bytes: int
    """Of one checkpoint's tensors, on any layout."""
    gpus: int
    device: dict[str, object]
    layouts: list[Estimate]
    """Fastest first."""
    command: str | None
    assumptions: list[str]
    problem: str | None = None
    """Why `layouts` is empty. The three fields below are set only then."""
    leanest: Estimate | None = None
    fewest_gpus: int | None = None
    fewest_gpus_in_whole_nodes: int | None = None


def prepared_vocabulary(config: Config) -> int | None:
    """The size of the tokenizer that the data was prepared with, if that data is at hand."""
    for folder in (expand_home(source.path) for source in config.data.sources):
        if (folder / "manifest.json").is_file() and (folder / "tokenizer_config.json").is_file():
            from megatrain.data.shards.manifest import read_manifest

            return read_manifest(folder).tokenizer.vocab_size
    return None


def with_vocabulary(config: Config) -> Config:
    """The config with `model.vocab_size` settled: its own, or the prepared data's, or else `data.vocab_size`."""
    size = config.model.vocab_size or prepared_vocabulary(config) or config.data.vocab_size
    return config.with_keys("model", vocab_size=size)


def plan_training(
    config: Config, arguments: Sequence[str], gpus: int, device: Device, doctor: Path | None = None, top: int = 8
) -> Plan:
    """Finds the `top` fastest layouts, with the rates in the report at `doctor` if there is one.

    `config` was resolved from `arguments`. A key that the search varies is held if the arguments give it.
    """
    if not 1 <= gpus <= MOST_GPUS:
        raise UserError(f"--gpus must be from 1 to {MOST_GPUS:,}, not {gpus}")
    if config.model.n_blocks > MOST_LAYERS:
        raise UserError(f"plan takes at most {MOST_LAYERS} layers, and this model has {config.model.n_blocks}")
    if config.train.micro_batch_size is None:  # `null` holds nothing
        arguments = [argument for argument in arguments if _key(argument) != "train.micro_batch_size"]
    given = set(map(_key, arguments))

    notes = []
    if "precision.recipe" not in given and _must_run_unquantized(config, device):
        recipe = config.precision.formats
        fallback, lacking = f"precision.recipe={recipe.unquantized.name}", recipe.weights.number_type.upper()
        arguments, config = [*arguments, fallback], with_overrides(config, fallback)
        notes.append(f"{device.name} has no {lacking}, so this plan and its command use {fallback}.")
    if not (vocabulary := config.model.vocab_size or prepared_vocabulary(config)):
        vocabulary = config.data.vocab_size
        notes.append(f"The vocabulary is data.vocab_size={vocabulary}; set model.vocab_size to change it.")
    config = config.with_keys("model", vocab_size=vocabulary)
    if held := sorted(given.intersection(SEARCHED_KEYS)):
        notes.append(f"Held as given: {', '.join(held)}.")
    if (key := fp32_gatherer(config)) and config.precision.formats.weights != FP32:
        notes.append(f"Under {key}, weights are gathered and held in FP32, not in the recipe's format.")

    recipe, why = config.precision.formats, why_unquantized_rate(device, config.precision)
    rates = assumed_rates(device, recipe, at_unquantized_rate=why is not None)
    if why:
        notes.append(f"{why}, so GEMMs are assumed to run at the rate of {recipe.dtype}.")
    measured: list[str] = []
    if doctor:
        rates, measured = measured_rates(doctor, rates, recipe)
    search = Search(config, device.memory, rates, given)
    layouts = [_estimate(job, rates, device, arguments) for job in search.ranked(gpus, top)]
    model = config.model
    plan = Plan(
        parameters=count_parameters(model),
        active_parameters=count_parameters(model, active=True),
        mtp_parameters=count_parameters(model, mtp=True) - count_parameters(model),
        tokens=config.train.samples_before(config.train.steps + 1) * config.data.seq_len,
        checkpoint_bytes=checkpoint_bytes(search.planned),
        gpus=gpus,
        device=device.model_dump(),
        layouts=layouts,
        command=layouts[0].command if layouts else None,
        assumptions=notes + _assumptions(config, device, rates, measured),
    )
    return plan if layouts else _with_nearest_misses(plan, search, device, arguments)


def _key(argument: str) -> str:
    return argument.partition("=")[0].strip()


def _must_run_unquantized(config: Config, device: Device) -> bool:
    """Whether the device has no GEMMs in the recipe's format, but has them in its unquantised one.

    A recipe with quantisation-aware training never falls back, since its rounding is what the run is for.
    """
    recipe = config.precision.formats
    return not recipe.qat and not device.tflops(recipe.weights) and bool(device.tflops(recipe.dtype))


def _with_nearest_misses(plan: Plan, search: Search, device: Device, arguments: Sequence[str]) -> Plan:
    """Adds to a plan without layouts why it has none, the leanest that is valid, and the fewest GPUs that would do."""
    if job := search.leanest(plan.gpus):
        problem = f"no layout fits in {device.memory_gb:g} GB"
        leanest = _estimate(job, search.rates, device, arguments)
    else:
        problem = f"no layout is valid: {layout_problem(search.planned.config, plan.gpus)}"
        leanest = None
    fewest = in_whole_nodes = search.fewest_ranks()
    if fewest and fewest > device.per_node and fewest % device.per_node:
        in_whole_nodes = search.fewest_ranks(multiple_of=device.per_node)
    return replace(
        plan, problem=problem, leanest=leanest, fewest_gpus=fewest, fewest_gpus_in_whole_nodes=in_whole_nodes
    )


def _estimate(job: Job, rates: Rates, device: Device, arguments: Sequence[str]) -> Estimate:
    config, layout = job.planned.config, job.layout
    searched = settings(job)
    searched.update(split=tuple(map(len, layout.stages)), shard_size=layout.shard_size)  # with defaults worked out
    searched.update(overlap=layout.parallel.overlaps and job.micro_batches > 1)
    pipeline_rank, memory = fullest_rank(job)
    step, seconds = step_time(job, rates), run_seconds(job, rates)
    tokens_per_s = job.batch_size * config.data.seq_len / step.seconds
    flops_per_gpu = tokens_per_s * training_flops(config.model, config.data.seq_len) / job.ranks
    return Estimate(
        **searched,
        dp=layout.dp,
        micro_batches=job.micro_batches,
        fullest_rank=pipeline_rank * job.ranks // layout.parallel.pp,
        memory_bytes={kind: round(size) for kind, size in (memory._asdict() | {"total": sum(memory)}).items()},
        bytes_per_token={kind: round(size) for kind, size in bytes_per_token(job)._asdict().items()},
        bubble=step.bubble,
        step_seconds=step.seconds,
        tokens_per_s=tokens_per_s,
        mfu=flops_per_gpu / device.bf16_tflops / 1e12 if device.bf16_tflops else None,
        days=seconds / 86400,
        gpu_hours=seconds * job.ranks / 3600,
        overrides=overrides(job),
        command=f"{_launcher(job.ranks, device.per_node)} {shlex.join([*arguments, *overrides(job)])}".rstrip(),
    )


def _launcher(gpus: int, per_node: int) -> str:
    """The words before the config in the command."""
    if gpus == 1:
        return "megatrain train"
    if gpus <= per_node and not LAUNCH_FOLDER.is_dir():  # a wheel has no scripts
        return f"torchrun --standalone --nproc-per-node {gpus} -m megatrain train"
    if gpus <= per_node:
        return f"NPROC_PER_NODE={gpus} {_launch_script('torchrun.sh')}"
    options = [f"--nodes={-(-gpus // per_node)}"]
    if gpus % per_node:
        options.append(f"--ntasks={gpus}")
    if per_node != SBATCH_GPUS_PER_NODE:
        options += [f"--ntasks-per-node={per_node}", f"--gres=gpu:{per_node}"]
    return f"sbatch {' '.join(options)} {_launch_script('slurm.sbatch')}"


def _launch_script(name: str) -> str:
    """Its path for a shell in this folder. A wheel has no scripts, so then it is the path in the source's folder."""
    here, installed = Path("launch", name), LAUNCH_FOLDER / name
    return shlex.quote(str(installed if installed.is_file() and not here.is_file() else here))


def _assumptions(config: Config, device: Device, rates: Rates, measured: list[str]) -> list[str]:
    """`measured` names the rates that come from doctor's report."""

    def describe(label: str, name: str, unit: str, scale: float) -> str:
        source = " (from doctor)" if name in measured else ""
        return f"{label} {getattr(rates, name) / scale:,.4g} {unit}{source}"

    arithmetic = {"products": "gemm", "head": "head", "attention": "attention"}
    described = [describe(label, name, "TFLOP/s", 1e12) for label, name in arithmetic.items()]
    described += [describe(name, name, "GB/s", GB) for name in ("memory", "link", "network")]
    notes = [
        "Speeds are estimates, and neither they nor the memory have been checked on a GPU.",
        f"Rates: {', '.join(described)}.",
        f"Unless measured, they are {GEMM_SHARE:.0%} of peak for GEMMs, {ATTENTION_SHARE:.0%} for "
        f"attention and {BANDWIDTH_SHARE:.0%} for bandwidths. A node has {device.per_node} GPUs.",
        f"Memory counts tensors, up to {device.memory_gb:g} × 10^9 bytes. CUDA, NCCL and fragmentation come on top.",
        "Experts are evenly loaded. Overlap covers their traffic; nothing covers tensor or context parallelism's.",
        f"GEMMs leave {MULTIPROCESSORS_FOR_NCCL} of {device.multiprocessors} SMs free if NCCL runs beside them.",
        "Tokens/s and MFU are at the largest batch, and MFU is of the BF16 peak.",
        "Days and GPU-hours follow the ramp, without validation, checkpoints or failures.",
    ]
    if not LAUNCH_FOLDER.is_dir():
        notes.append("The scripts in launch/ come with megatrain's source, and not with its wheel.")
    if config.parallel.engine != "torch":
        notes.append("Memory and traffic are the torch engine's; DeepSpeed's buffers and collectives differ.")
    of_layers = (note for layer in model_spec(config.model).layers for note in layer.plan_notes(config))
    return [*notes, *dict.fromkeys(of_layers)]
