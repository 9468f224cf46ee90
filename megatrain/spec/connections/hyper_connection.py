"""The spec of DeepSeek-V4's manifold-constrained hyper-connections (mHC), which keep several residual streams."""

from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar

from pydantic import Field

from megatrain.schema.fields import NoneAsText, Positive, Size
from megatrain.schema.layer_keys import LayerKeys
from megatrain.schema.model import ModelConfig
from megatrain.spec.connection import ConnectionSpec, Site, StateShape
from megatrain.spec.costs import FP32_BYTES, Footprint, Workload
from megatrain.spec.layer import LayerCases
from megatrain.spec.parameters import MATRICES, SCALARS, Constant, Exported, Normal, ParameterSpec

INITIAL_SCALE = 0.01
"""The gates start almost independent of the token, as in the mHC paper. transformers starts the scales at 1."""


class HyperConnectionKeys(LayerKeys):
    extends = ModelConfig

    hc_mult: Annotated[Annotated[Size, Field(ge=2, le=8)] | None, NoneAsText] = None
    """Residual streams of [hyper-connections](residuals.md#hyper-connections); `null` is the plain residual."""
    hc_sinkhorn_iters: Annotated[Size, Field(le=100)] = 20
    """Rounds that make the streams' mixing matrix doubly stochastic."""
    hc_eps: Positive = 1e-6
    """Epsilon of those rounds and of the streams' gates."""


class HyperConnectionSpec(ConnectionSpec):
    module = "megatrain.model.connections.hyper_connection:HyperConnection"
    paths: ClassVar[Mapping[Site, str]] = {Site.ATTENTION: "attn_hc", Site.MLP: "ffn_hc", Site.OUTPUT: "hc_head"}
    config_keys = (HyperConnectionKeys,)
    feeds_mtp = True
    saves_update = True

    def __init__(self, model: ModelConfig, block: int, site: Site) -> None:
        super().__init__(model, block, site)
        self.keys = HyperConnectionKeys.of(model)
        assert self.keys.hc_mult is not None
        self.streams = n = self.keys.hc_mult
        self.gates = (n,) if site is Site.OUTPUT else (n, n, n * n)
        """How many it has of each sort: to read the streams, to write to them, and to mix them."""
        self.names = [f"hc_{name}" if site is Site.OUTPUT else name for name in ("fn", "base", "scale")]
        """Of its three tensors, as in transformers."""

    @classmethod
    def is_in(cls, model: ModelConfig) -> bool:
        return HyperConnectionKeys.of(model).hc_mult is not None

    @classmethod
    def check_model(cls, model: ModelConfig) -> None:
        if not cls.is_in(model) and (changed := HyperConnectionKeys.of(model).model_dump(exclude_defaults=True)):
            raise ValueError(f"{', '.join(changed)} has no effect without model.hc_mult; try model.hc_mult=4")

    @property
    def state(self) -> StateShape:
        return StateShape(1 if self.block == 0 and self.site is Site.ATTENTION else self.streams)

    def parameters(self) -> Sequence[ParameterSpec]:
        (fn, base, scale), gates = self.names, sum(self.gates)
        shape, normal = (gates, self.streams * self.model.hidden_size), Normal(self.model.initializer_range)
        return [
            ParameterSpec(fn, shape, normal, MATRICES, exported=Exported.FP32, unpublished_parts=self.gates),
            ParameterSpec(base, (gates,), Constant(0), SCALARS, exported=Exported.FP32),
            ParameterSpec(scale, (len(self.gates),), Constant(INITIAL_SCALE), SCALARS, exported=Exported.FP32),
        ]

    def kernel_cases(self) -> LayerCases:
        return LayerCases("megatrain.kernels.streams:gating_cases", (self.model.hidden_size, self.streams))

    def footprint(self, work: Workload) -> Footprint:
        """It saves the streams, the layer's output (an expert layer's has two parts) and Sinkhorn's divisors."""
        n, values = self.streams, work.own_tokens * self.model.hidden_size
        updates = {Site.ATTENTION: 1, Site.OUTPUT: 0}.get(self.site, 1 + self._has_two_updates)
        numbers = sum(self.gates) + (n * (n + 2 * self.keys.hc_sinkhorn_iters) if updates else 0)
        saved = (n + updates) * values * work.value_bytes + work.own_tokens * numbers * FP32_BYTES
        gradients = n * values * (work.value_bytes if work.gpu else 4 * FP32_BYTES)  # a CPU works on FP32 copies
        return Footprint(saved, saved + gradients, 0)

    def vectors_moved(self) -> float:
        """Each way, the streams pass the projection's GEMMs, the gates' kernel and the kernel that adds the update."""
        n = self.streams
        return 7 * n + 2 if self.site is Site.OUTPUT else 12 * n + 5 + 2 * self._has_two_updates

    @property
    def _has_two_updates(self) -> bool:
        return self.site is Site.MLP and self.model.is_moe(self.block) and self.model.n_shared_experts > 0
