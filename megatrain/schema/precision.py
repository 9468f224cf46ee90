"""Number formats and back ends."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from megatrain.schema.fields import AnyCase, Section, Size


class PrecisionConfig(Section):
    recipe: Annotated[Literal["fp32", "bf16", "fp8", "fp4_qat"], AnyCase] = "fp8"
    """Format of the linear layers' operands. Master weights and their gradients are always FP32.
    `fp4_qat` is `fp8` with the routed experts' weights, and the indexer, rounded to MXFP4."""
    fp4_from_step: Size = 1
    """Under `fp4_qat`, the first step in FP4. Earlier steps are plain `fp8`."""
    fp4_indexer: bool | None = None
    """Round the indexer's queries and keys to MXFP4. By default it follows the experts."""
    backend: Annotated[Literal["auto", "torch", "triton", "transformer_engine"], AnyCase] = "auto"
    """What runs the layers. `auto` prefers Transformer Engine, then Triton, then torch, and takes the first that
    passes a self-check; it does not time them. One that is named must pass."""
    power_of_two_scales: bool = True
    """Round each FP8 scale up to a power of two."""

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.backend == "transformer_engine" and self.recipe != "fp8":
            raise ValueError("backend=transformer_engine runs only precision.recipe=fp8; try precision.backend=auto")
        if self.recipe == "fp4_qat" and not self.power_of_two_scales:
            raise ValueError("FP4 fits into FP8 exactly only with precision.power_of_two_scales=true")
        if self.recipe != "fp4_qat" and self.fp4_from_step > 1:
            raise ValueError("fp4_from_step has no effect without precision.recipe=fp4_qat")
        return self

    @property
    def rounds_indexer(self) -> bool:
        return self.recipe == "fp4_qat" if self.fp4_indexer is None else self.fp4_indexer

    def at_step(self, step: int) -> Self:
        """The recipe in force at this step, which is also that of a checkpoint made after it."""
        early = self.recipe == "fp4_qat" and max(step, 1) < self.fp4_from_step
        return self.replace(recipe="fp8" if early else self.recipe, fp4_from_step=1)
