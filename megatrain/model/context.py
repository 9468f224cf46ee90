"""What the layers need to know of a micro-batch besides its hidden states. It is made once, and all blocks share it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from megatrain.kernels.attention import DocumentMask
from megatrain.kernels.rotation import Rotation
from megatrain.model.batch import Batch
from megatrain.model.context_parallel import ContextParallel
from megatrain.model.kv_cache import Window


@dataclass(frozen=True)
class Context:
    """For B whole sequences of length S, or in generation for the next S tokens of each. `Batch` has more on shapes.

    Under context parallelism, S and every tensor here but `whole` cover only this rank's tokens of each sequence.
    """

    ids: Tensor
    """[B, S]"""
    rotate: Rotation
    """The rotary embedding at the tokens' positions."""
    future_ids: Tensor | None = None
    padding: Tensor | None = None
    """These two are as in `Batch`. Generation has neither."""
    documents: Tensor | None = None
    """[B, S]. If it is set, no layer may look back past the start of a token's document."""
    mask: "DocumentMask | None" = None
    """`documents`, in the form that the attention kernel takes. Under context parallelism there always is one."""
    recompute: str = "none"
    """`train.recompute`"""
    window: Window | None = None
    """Set in generation, where the earlier tokens are in the KV cache."""
    whole: Batch | None = None
    """The sequences with the tokens of all context-parallel ranks. Generation has none."""
    context_parallel: ContextParallel = field(default_factory=ContextParallel)
    query_positions: Tensor | None = None
    """Under context parallelism, [S]: where this rank's tokens lie in the whole sequences."""

    @property
    def shape(self) -> tuple[int, int]:
        """(B, S)"""
        return self.ids.shape[0], self.ids.shape[1]

    def look_back(self, function: Callable[[Tensor, Tensor | None], Tensor], x: Tensor, rows: int) -> Tensor:
        """function(x, documents) for x [B, S, ...], where each token reads at most `rows` before it in its document.

        Under context parallelism, each chunk is handed over as a sequence, after those rows.
        """
        if self.context_parallel.size == 1:
            return function(x, self.documents)
        result = function(self.context_parallel.with_rows_before(x, rows), self.chunk_documents(rows))
        return result[:, rows:].unflatten(0, (len(x), -1)).flatten(1, 2)

    def chunk_documents(self, rows: int) -> Tensor:
        """Under context parallelism: the documents of each chunk and the `rows` before it, -1 before the sequence."""
        assert self.whole is not None
        documents = torch.zeros_like(self.whole.ids) if self.whole.documents is None else self.whole.documents
        return self.context_parallel.windows(documents, rows, fill=-1)
