"""Estimates of memory, traffic and speed from a config alone, for training and for inference. Nothing imports torch.

All that is known here of a layer comes from its spec in `megatrain.spec`.

`megatrain plan` is `training.py`. It has `search.py` try layouts; each is a `job.py`, whose costs come from
`memory.py`, `traffic.py` and `speed.py`. `megatrain place` is `placement.py`, which packs layers onto devices, and
`serving.py`, which says what a packing can serve.
"""

from megatrain.plan.devices import peak_flops
from megatrain.plan.memory_check import check_memory, settle_merged_wgrads, settle_overlap
from megatrain.plan.placement import split_units

__all__ = ["check_memory", "peak_flops", "settle_merged_wgrads", "settle_overlap", "split_units"]
