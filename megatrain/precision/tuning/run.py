"""Tunes a training run: first its GEMMs and attention, then, with those, which back end runs each dense layer."""

from collections.abc import Callable
from functools import partial

import torch

from megatrain.config import Config
from megatrain.precision.state import Precision
from megatrain.precision.tuning.checks import Operation
from megatrain.precision.tuning.operations import attention_operations, gemm_operations, layer_operations
from megatrain.precision.tuning.table import OURS, TRANSFORMER_ENGINE, Decision, summarise
from megatrain.precision.tuning.tuner import BUDGET_VARIABLE, Gather, Tuner, TuningOptions


def tune(
    precision: Precision,
    transformer_engine: Callable[[], Precision] | None,
    config: Config,
    micro_batch_size: int,
    gather: Gather,
    options: TuningOptions,
) -> None:
    """Chooses the kernels of a `precision` that has passed its self-check. All ranks call this together.

    If it has Transformer Engine's layers, `transformer_engine` makes another like it.
    """
    device, settings = precision.device, precision.config
    tuner = Tuner(device, gather, f"{settings.formats.gemm_formats} {settings.power_of_two_scales}", options)
    operations: list[Operation] = [*attention_operations(config, micro_batch_size, precision)]
    if settings.backend == "triton":
        operations += gemm_operations(config, micro_batch_size, precision)
    table = tuner.choose(operations)

    if settings.formats.transformer_engine:  # even without it, so that installing it later changes no run
        builders: dict[str, Callable[[], Precision]] = {}
        if transformer_engine:
            builders[TRANSFORMER_ENGINE] = partial(_with_kernels, transformer_engine, table)
        builders[OURS] = partial(_with_kernels, partial(Precision, settings, device), table)
        table = table + tuner.choose([*layer_operations(config, micro_batch_size, device, builders)])

    precision.adopt(table)
    precision.notes += [*summarise(table), *tuner.notes]
    if tuner.out_of_time:
        precision.notes.append(
            f"the {tuner.out_of_time} smallest operations were not timed; raise {BUDGET_VARIABLE} for a new run"
        )
    torch.cuda.reset_peak_memory_stats(device)  # the run reports its own peak


def _with_kernels(build: Callable[[], Precision], table: list[Decision]) -> Precision:
    precision = build()
    precision.adopt(table)
    return precision
