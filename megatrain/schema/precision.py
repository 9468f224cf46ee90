"""The `precision` section of the config: which recipe of `recipes.py` a run uses, and which back end runs it."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from megatrain.recipes import RECIPES, Recipe, RecipeName
from megatrain.schema.fields import AnyCase, Size
from megatrain.schema.layer_keys import ExtensibleSection


class PrecisionConfig(ExtensibleSection):
    recipe: Annotated[RecipeName, AnyCase] = "fp8"
    """Format of the linear layers' operands. Master weights and their gradients are always FP32.
    `mxfp8` is FP8 with a one-byte scale for each 32 values, and is emulated before Blackwell.
    `fp4_qat` is `fp8` with the routed experts' weights rounded to MXFP4."""
    fp4_from_step: Size = 1
    """Under `fp4_qat`, the first step in FP4. Earlier steps are plain `fp8`."""
    backend: Annotated[Literal["auto", "torch", "triton", "transformer_engine"], AnyCase] = "auto"
    """What runs the layers. `auto` takes those that pass a self-check, and in training on a GPU times their
    kernels and takes the fastest for each operation. One that is named must pass, and is not timed."""
    power_of_two_scales: bool = True
    """Round each FP8 scale up to a power of two."""
    hardware_scales: bool = True
    """On Blackwell, our GEMMs hand such scales to the tensor cores. Turned off, they run as on older GPUs, at about
    half the speed. That also happens by itself if they fail the self-check."""

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.backend == "transformer_engine" and not self.formats.transformer_engine:
            able = " or ".join(name for name, recipe in RECIPES.items() if recipe.transformer_engine)
            raise ValueError(
                f"backend=transformer_engine runs only precision.recipe={able}; try precision.backend=auto"
            )
        if self.formats.qat and not self.power_of_two_scales:
            raise ValueError("FP4 fits into FP8 exactly only with precision.power_of_two_scales=true")
        if self.formats.microscaled and not self.power_of_two_scales:
            raise ValueError(f"{self.recipe} has only scales that are powers of two; remove power_of_two_scales=false")
        if self.formats.before_qat is None and self.fp4_from_step > 1:
            able = " or ".join(name for name, recipe in RECIPES.items() if recipe.before_qat)
            raise ValueError(f"fp4_from_step has no effect without precision.recipe={able}")
        return self

    @property
    def formats(self) -> Recipe:
        """The recipe that `recipe` names. For the one in force before `fp4_from_step`, ask `at_step` first."""
        return RECIPES[self.recipe]

    def at_step(self, step: int) -> Self:
        """The settings in force at this step, which are also those of a checkpoint made after it."""
        if max(step, 1) < self.fp4_from_step:
            return self.replace(recipe=self.formats.before_qat, fp4_from_step=1)
        return self.replace(fp4_from_step=1)
