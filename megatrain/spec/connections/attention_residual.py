"""The spec of Kimi K3's attention residuals, with which a layer attends over what earlier groups of blocks added."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from megatrain.schema.fields import OptionalSize
from megatrain.schema.layer_keys import LayerKeys
from megatrain.schema.model import ModelConfig
from megatrain.spec.connection import ConnectionSpec, Site, StateShape
from megatrain.spec.costs import FP32_BYTES, Footprint, Workload
from megatrain.spec.layer import LayerCases
from megatrain.spec.parameters import NORMS, SCALARS, Constant, ParameterSpec


class AttentionResidualKeys(LayerKeys):
    extends = ModelConfig

    attn_res_block_size: OptionalSize = None
    """Blocks in each group of [attention residuals](residuals.md#attention-residuals); `null` is the plain residual."""


class AttentionResidualSpec(ConnectionSpec):
    module = "megatrain.model.connections.attention_residual:AttentionResidual"
    paths: ClassVar[Mapping[Site, str]] = {
        Site.ATTENTION: "self_attention_res",
        Site.MLP: "mlp_res",
        Site.OUTPUT: "output_attn_res",
    }
    config_keys = (AttentionResidualKeys,)

    def __init__(self, model: ModelConfig, block: int, site: Site) -> None:
        super().__init__(model, block, site)
        group = AttentionResidualKeys.of(model).attn_res_block_size
        assert group is not None
        self.starts_group = site is Site.ATTENTION and block % group == 0
        """Whether the running sum is kept from here on, and a new one starts."""
        self.kept = block // group + 1 - self.starts_group

    @classmethod
    def is_in(cls, model: ModelConfig) -> bool:
        return AttentionResidualKeys.of(model).attn_res_block_size is not None

    @property
    def state(self) -> StateShape:
        return StateShape(1, self.kept)

    def parameters(self) -> Sequence[ParameterSpec]:
        """The query starts at 0, so a layer first reads the mean of the sums. Its norm makes that a plain residual."""
        width = self.model.hidden_size
        return [
            ParameterSpec("proj", (width,), Constant(0), SCALARS, published_shape=(1, width)),
            ParameterSpec("norm", (width,), Constant(1), NORMS),
        ]

    def kernel_cases(self) -> LayerCases:
        return LayerCases("megatrain.kernels.streams:pooling_cases", (self.model.hidden_size, self.kept))

    def footprint(self, work: Workload) -> Footprint:
        """It saves the running sum. The kept sums are saved once for all the blocks of a group, by its first."""
        values, vectors = work.own_tokens * self.model.hidden_size, self.state.vectors
        saved = (1 + vectors * self.starts_group) * values * work.value_bytes
        gradients = vectors * values * (work.value_bytes if work.gpu else 4 * FP32_BYTES)  # a CPU works on FP32 copies
        return Footprint(saved, saved + gradients, 0)

    def vectors_moved(self) -> float:
        """Forward reads each sum. Backward reads it again, and reads and writes its gradient."""
        return 4 * self.state.vectors + 5
