"""The `parallel` section: how the work is split over ranks. `config/layout.py` checks that a split is possible."""

from typing import Annotated, Literal

from pydantic import Field

from megatrain.schema.fields import AnyCase, OptionalSize, Section, Size


class ParallelConfig(Section):
    engine: Annotated[Literal["torch", "deepspeed"], AnyCase] = "torch"
    """What shards the weights and reduces the gradients."""
    tp: Size = 1
    """Tensor parallelism, with sequence parallelism and a vocabulary-parallel loss."""
    cp: Size = 1
    """Context parallelism: the ranks that share each sequence. `data.seq_len` must be a multiple of 2 × `cp`."""
    ep: Size = 1
    """Expert parallelism. It takes no ranks of its own: it splits the experts over the ranks of one stage."""
    node_size: OptionalSize = None
    """Ranks that fast links join; by default those of the launcher's nodes. A token crosses to a node only once."""
    pp: Size = 1
    """Pipeline parallelism. Data parallelism takes the ranks that `tp`, `cp` and `pp` leave."""
    schedule: Annotated[Literal["1f1b", "interleaved", "zero_bubble", "dualpipev"], AnyCase] = "1f1b"
    """Pipeline schedule. All but `1f1b` give each rank two stages."""
    overlap: bool = True
    """With `ep` > 1, run one micro-batch's expert exchanges under another's computation. Results are bit-equal."""
    split: tuple[Size, ...] | None = None
    """Units in each stage, out of: embedding, each block, the head, each MTP depth. The default balances cost."""
    zero_stage: Annotated[int, Field(ge=1, le=3)] = 1
    """What data parallelism shards during a step: 1 the optimizer's state, 2 also gradients, 3 also weights."""
    shard_size: OptionalSize = None
    """Hybrid sharding: shard over this many of the data- and context-parallel ranks, and replicate over the rest."""
    max_merged_wgrads: Annotated[int, Field(ge=1, le=4)] = 4
    """The most micro-batches that share a weight-gradient GEMM of experts with few tokens. Fewer take less memory."""

    @property
    def token_shares(self) -> int:
        """The ranks among which a micro-batch's tokens are divided between layers."""
        return self.tp * self.cp

    @property
    def overlap_obstacle(self) -> str | None:
        """Why expert exchanges cannot run under another micro-batch's computation in this layout, if they cannot."""
        if self.engine == "deepspeed":
            return "parallel.engine=deepspeed runs one pass at a time"
        if self.zero_stage == 3:
            return "under parallel.zero_stage=3 one pass would free the weights that the other is using"
        if self.pp > 1 and self.schedule == "zero_bubble":
            return "parallel.schedule=zero_bubble pairs no forward with a backward, as dualpipev does"
        return None

    @property
    def overlaps(self) -> bool:
        """Whether forwards and backwards run in pairs, each hiding the other's expert exchanges."""
        return self.overlap and self.ep > 1 and self.overlap_obstacle is None

    @property
    def delays_paired_wgrads(self) -> bool:
        """Whether a pair may run the experts' wgrads after their dgrad. ZeRO 2 reduces the gradients before that."""
        return self.zero_stage == 1

    @property
    def stages(self) -> int:
        """The pipeline's stages, over all ranks."""
        return self.pp if self.pp == 1 or self.schedule == "1f1b" else 2 * self.pp

    @property
    def splits_backward(self) -> bool:
        """Whether the schedule runs the weight gradients (wgrad) later than the input gradients (dgrad).

        These schedules also lay the stages out as a V, so that the first rank holds the first stage and the last.
        """
        return self.pp > 1 and self.schedule in ("zero_bubble", "dualpipev")
