"""The token embedding's lookup and its gradient, defined in plain torch."""

import torch.nn.functional as F
from torch import Tensor

from megatrain.kernels.definitions.linear import LinearDefinitions
from megatrain.kernels.rows import add_rows


class EmbeddingDefinitions(LinearDefinitions):
    """`model/embedding.py` calls these."""

    def look_up(self, table: Tensor, ids: Tensor) -> Tensor:
        """The rows of `table` [V, d] for `ids` [T], in the activations' dtype."""
        return F.embedding(ids, table).to(self.dtype)

    def add_rows(self, table: Tensor, ids: Tensor, rows: Tensor) -> None:
        """Adds `rows` [T, d] to those of the FP32 `table` [V, d] that `ids` [T] name, in a fixed order."""
        add_rows(table, ids, rows)
