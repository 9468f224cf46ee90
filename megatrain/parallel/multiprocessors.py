"""Divides a GPU's multiprocessors (SMs) between our persistent GEMMs and the collectives that run beside them.

A persistent GEMM deals its tiles to one program on each SM. If NCCL holds one of those, that program starts only when
another has ended, and the GEMM takes twice as long. So the GEMMs leave some SMs free, and NCCL is told to stay within
them. `config/layout.py` says in which layouts.
"""

import os

from megatrain.config import Config
from megatrain.config.layout import reserved_multiprocessors, resolve_layout

NCCL_BLOCKS = 16
"""The most thread blocks of one collective. The other free SMs are for a pipeline's transfers, which run beside it."""
NCCL_LIMITS = ("NCCL_MAX_CTAS", "NCCL_MIN_CTAS", "NCCL_MAX_NCHANNELS", "NCCL_MIN_NCHANNELS")


def multiprocessors_for_nccl(config: Config, ranks: int) -> int:
    """How many SMs the GEMMs of this run leave free."""
    layout = resolve_layout(config, ranks)
    return reserved_multiprocessors(layout, config.train.global_batch_size // (layout.dp * layout.micro_batch_size))


def limit_nccl(config: Config, ranks: int) -> None:
    """Keeps NCCL within the free SMs, unless the user has set its limits. Call it before the ranks join."""
    if multiprocessors_for_nccl(config, ranks) and not any(name in os.environ for name in NCCL_LIMITS):
        os.environ["NCCL_MAX_CTAS"] = str(NCCL_BLOCKS)
