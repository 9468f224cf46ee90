"""Launches the kernels of the token embedding, for the operations of `definitions/embedding.py`."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from megatrain.kernels.triton.backend.linear import LinearLaunches
from megatrain.kernels.triton.launch import launch


class EmbeddingLaunches(LinearLaunches):
    """One program for each token and run of columns."""

    def look_up(self, table: Tensor, ids: Tensor) -> Tensor:
        (vocabulary, n), width = table.shape, 1024
        out = table.new_empty((len(ids), n), dtype=self.dtype)
        grid = (len(ids), cdiv(n, width))
        launch("look_up", grid, {"TABLE": table, "IDS": ids}, {"OUT": out}, V=vocabulary, N=n, WIDTH=width)
        return out

    def add_rows(self, table: Tensor, ids: Tensor, rows: Tensor) -> None:
        """It leaves out the rows whose id is negative."""
        (vocabulary, n), width = table.shape, min(512, next_power_of_2(table.shape[1]))
        sorted_ids, order = ids.sort(stable=True)
        reads = {"ROWS": rows, "IDS": sorted_ids, "ORDER": order}
        if len(ids) > vocabulary:
            every_id = torch.arange(vocabulary, dtype=ids.dtype, device=ids.device)
            reads["PLACES"] = torch.searchsorted(sorted_ids, every_id, out_int32=True)
        sizes = {"M": len(ids), "V": vocabulary, "N": n, "HEIGHT": 8, "WIDTH": width}
        launch("add_rows", (min(len(ids), vocabulary), cdiv(n, width)), reads, {"TABLE": table}, **sizes)
