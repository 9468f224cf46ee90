"""The whole config: one section for each part of a run, and the checks that span several sections."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

from pydantic import Field, model_validator

from megatrain.errors import UserError
from megatrain.schema.data import DataConfig
from megatrain.schema.fields import Section
from megatrain.schema.model import ModelConfig
from megatrain.schema.parallel import ParallelConfig
from megatrain.schema.precision import PrecisionConfig
from megatrain.schema.run import CheckpointConfig, RecoveryConfig, RunConfig
from megatrain.schema.training import OptimizerConfig, TrainConfig


class Config(Section):
    """Everything that describes a run."""

    layer_checks: ClassVar[list[Callable[["Config"], None]]] = []
    """`megatrain.spec.layer.register_layer` adds to these."""

    run: RunConfig = Field(default_factory=RunConfig)
    model: ModelConfig = Field(default_factory=ModelConfig)
    data: DataConfig = Field(default_factory=DataConfig)
    train: TrainConfig = Field(default_factory=TrainConfig)
    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig)
    precision: PrecisionConfig = Field(default_factory=PrecisionConfig)
    parallel: ParallelConfig = Field(default_factory=ParallelConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    recovery: RecoveryConfig = Field(default_factory=RecoveryConfig)

    @model_validator(mode="after")
    def _suits_own_model(self) -> Self:
        return self if self.train.init_from else self.suited_to_model()

    @property
    def last_step_before_decay(self) -> int | None:
        """The last step at the peak rate, if the schedule is `wsd` and decays within the run."""
        start = self.optimizer.decay_start(self.train.steps)
        return start if self.optimizer.schedule == "wsd" and 0 < start < self.train.steps else None

    def with_keys(self, section: str, **keys: Any) -> Self:
        """A copy with other values in one section, which are not checked."""
        return self.replace(**{section: getattr(self, section).replace(**keys)})

    def suited_to_model(self) -> Self:
        """Checks the other sections against the model, and returns the config.

        Under `train.init_from` this is called later, once the source has given the model's shape.
        """
        length, depth = self.data.seq_len, self.model.num_nextn_predict_layers
        if length > self.model.max_position_embeddings:
            raise UserError(
                f"data.seq_len={length} is more than model.max_position_embeddings="
                f"{self.model.max_position_embeddings}; try model.max_position_embeddings={length}"
            )
        if length <= depth:
            raise UserError(
                f"data.seq_len={length} leaves no target for model.num_nextn_predict_layers={depth}; "
                f"try data.seq_len={depth + 1} or more"
            )
        if self.train.freeze_trunk and not depth:
            raise UserError("train.freeze_trunk leaves nothing to train; try model.num_nextn_predict_layers=1")
        for check in self.layer_checks:
            check(self)
        return self
