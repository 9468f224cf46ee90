"""The answer of `megatrain plan`."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from megatrain.config import Config, with_overrides
from megatrain.config.layout import layout_problem
from megatrain.errors import UserError
from megatrain.files import expand_home
from megatrain.plan import speed
from megatrain.plan.devices import GB, Device
from megatrain.plan.job import Job
from megatrain.plan.memory import fullest_rank
from megatrain.plan.search import MOST_GPUS, MOST_LAYERS, SEARCHED, Search, overrides, settings
from megatrain.plan.traffic import bytes_per_token
from megatrain.spec.model import count_parameters, training_flops


@dataclass(frozen=True)
class Estimate:
    tp: int
    ep: int
    pp: int
    schedule: str
    split: tuple[int, ...]
    zero_stage: int
    shard_size: int
    micro_batch_size: int
    recompute: str
    dp: int
    micro_batches: int
    fullest_rank: int
    memory_bytes: dict[str, int]
    bytes_per_token: dict[str, int]
    bubble: float
    step_seconds: float
    tokens_per_s: float
    mfu: float | None
    gpu_hours: float
    overrides: list[str]
    command: str


@dataclass(frozen=True)
class Plan:
    parameters: int
    active_parameters: int
    mtp_parameters: int
    tokens: int
    gpus: int
    device: dict[str, object]
    layouts: list[Estimate]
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
    size = config.model.vocab_size or prepared_vocabulary(config) or config.data.vocab_size
    return config.with_keys("model", vocab_size=size)


def plan_training(
    config: Config, arguments: Sequence[str], gpus: int, device: Device, doctor: Path | None = None, top: int = 8
) -> Plan:
    """`config` was resolved from `arguments`. A key that the search varies is held if the arguments give it."""
    if not 1 <= gpus <= MOST_GPUS:
        raise UserError(f"--gpus must be from 1 to {MOST_GPUS:,}, not {gpus}")
    notes = []
    if config.train.micro_batch_size is None:  # `null` holds nothing
        arguments = [argument for argument in arguments if _key(argument) != "train.micro_batch_size"]
    given = set(map(_key, arguments))
    if config.model.n_blocks > MOST_LAYERS:
        raise UserError(f"plan takes at most {MOST_LAYERS} layers, and this model has {config.model.n_blocks}")
    lacks_fp8 = device.bf16_tflops and not device.fp8_tflops
    if config.precision.recipe == "fp8" and lacks_fp8 and "precision.recipe" not in given:
        arguments, config = [*arguments, "precision.recipe=bf16"], with_overrides(config, "precision.recipe=bf16")
        notes.append(f"{device.name} has no FP8, so this plan and its command use precision.recipe=bf16.")
    if size := config.model.vocab_size or prepared_vocabulary(config):
        config = config.with_keys("model", vocab_size=size)
    else:
        notes.append(f"The vocabulary is data.vocab_size={config.data.vocab_size}; set model.vocab_size to change it.")
    if held := sorted(given.intersection(SEARCHED)):
        notes.append(f"Held as given: {', '.join(held)}.")
    config = with_vocabulary(config)
    rates, measured = speed.assumed_rates(device, config.precision.recipe), list[str]()
    if doctor:
        rates, measured = speed.measured_rates(doctor, rates, config.precision.recipe)
    search = Search(config, device.memory, rates, given)
    layouts = [_estimate(job, rates, device, arguments) for job in search.ranked(gpus, top)]
    model = config.model
    plan = Plan(
        parameters=count_parameters(model),
        active_parameters=count_parameters(model, active=True),
        mtp_parameters=count_parameters(model, mtp=True) - count_parameters(model),
        tokens=config.train.samples_before(config.train.steps + 1) * config.data.seq_len,
        gpus=gpus,
        device=device.model_dump(),
        layouts=layouts,
        command=layouts[0].command if layouts else None,
        assumptions=notes + _assumptions(config, device, rates, measured),
    )
    if layouts:
        return plan
    lean, fewest = search.leanest(gpus), search.fewest_ranks()
    ragged = fewest and fewest > device.per_node and fewest % device.per_node
    whole = search.fewest_ranks(device.per_node) if ragged else fewest
    invalid = f"no layout is valid: {layout_problem(config, gpus)}"
    problem = f"no layout fits in {device.memory_gb:g} GB" if lean else invalid
    leanest = _estimate(lean, rates, device, arguments) if lean else None
    return replace(plan, problem=problem, leanest=leanest, fewest_gpus=fewest, fewest_gpus_in_whole_nodes=whole)


def _key(argument: str) -> str:
    return argument.partition("=")[0].strip()


def _estimate(job: Job, rates: speed.Rates, device: Device, arguments: Sequence[str]) -> Estimate:
    config, layout, step = job.shape.config, job.layout, speed.step_time(job, rates)
    (rank, memory), chosen = fullest_rank(job), {key.partition(".")[2]: value for key, value in settings(job).items()}
    chosen.update(split=tuple(map(len, layout.stages)), shard_size=layout.shard_size)
    tokens_per_s = job.batch_size * config.data.seq_len / step.seconds
    flops = tokens_per_s * training_flops(config.model, config.data.seq_len) / job.ranks
    return Estimate(
        **chosen,
        dp=layout.dp,
        micro_batches=job.micro_batches,
        fullest_rank=rank * job.ranks // layout.parallel.pp,
        memory_bytes={kind: round(size) for kind, size in (memory._asdict() | {"total": sum(memory)}).items()},
        bytes_per_token={kind: round(size) for kind, size in bytes_per_token(job)._asdict().items()},
        bubble=step.bubble,
        step_seconds=step.seconds,
        tokens_per_s=tokens_per_s,
        mfu=flops / device.bf16_tflops / 1e12 if device.bf16_tflops else None,
        gpu_hours=speed.run_seconds(job, rates) * job.ranks / 3600,
        overrides=overrides(job),
        command=f"{_launcher(job.ranks, device.per_node)} {shlex.join(['train', *arguments, *overrides(job)])}",
    )


def _launcher(gpus: int, per_node: int) -> str:
    if gpus <= per_node:
        return "megatrain" if gpus == 1 else f"torchrun --standalone --nproc-per-node {gpus} -m megatrain"
    nodes = f"--nodes {-(-gpus // per_node)} --ntasks {gpus} --ntasks-per-node {per_node} --gpus-per-node {per_node}"
    return f"srun {nodes} megatrain"


def _assumptions(config: Config, device: Device, rates: speed.Rates, measured: list[str]) -> list[str]:
    def rate(name: str) -> str:
        value, flops = getattr(rates, name), name in ("products", "head", "attention")
        text = f"{value / (1e12 if flops else GB):,.4g} {'TFLOP/s' if flops else 'GB/s'}"
        return f"{name} {text}{' (from doctor)' * (name in measured)}"

    notes = [
        "Speeds are estimates, and neither they nor the memory have been checked on a GPU.",
        f"Rates: {', '.join(map(rate, ('products', 'head', 'attention', 'memory', 'link', 'network')))}.",
        f"Unless measured, they are {speed.PRODUCT_SHARE:.0%} of peak for products, {speed.ATTENTION_SHARE:.0%} for "
        f"attention and {speed.BANDWIDTH_SHARE:.0%} for bandwidths. A node has {device.per_node} GPUs.",
        f"Memory counts tensors, up to {device.memory_gb:g} × 10^9 bytes. CUDA, NCCL and fragmentation come on top.",
        "Experts are evenly loaded. Only the shared expert overlaps their traffic; nothing overlaps tensor traffic.",
        "Tokens/s is at the largest batch. GPU-hours follow the ramp, without validation, checkpoints or failures.",
    ]
    if config.parallel.engine != "torch":
        notes.append("Memory and traffic are the torch engine's; DeepSpeed's buffers and collectives differ.")
    if config.train.indexer_stage == "warmup":
        notes.append("The indexers' warm-up is counted as a forward pass alone, which understates it.")
    return notes
