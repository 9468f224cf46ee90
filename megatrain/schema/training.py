"""The `train` and `optimizer` sections: steps, batch sizes, loss weights, and the learning rate's schedule.

Each schedule is a pure function of the step, which counts from 1, so a resumed run needs no state to follow it.
"""

import math
import re
from bisect import bisect_left
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from megatrain.schema.fields import (
    Amount,
    AnyCase,
    Count,
    NoneAsText,
    OptionalSize,
    Positive,
    Rate,
    Section,
    Size,
    StepwiseRate,
    value_at,
)
from megatrain.schema.layer_keys import ExtensibleSection


class BatchRamp(Section):
    """A global batch size that rises evenly at the start of a run."""

    start: Size
    """Sequences in the first step."""
    increment: Size
    """Sequences added at each rise."""
    every: Size
    """Steps between rises, until `global_batch_size` is reached."""


def _with_suffix(value: object) -> object:
    """Reads 500M, 10B and 14.8T."""
    if isinstance(value, str) and (match := re.fullmatch(r"(\d+\.?\d*) ?([KMBT])", value.upper())):
        return f"{match[1]}e{3 + 3 * 'KMBT'.index(match[2])}"
    return value


class TrainConfig(ExtensibleSection):
    steps: Size = 300
    """Optimizer steps in the whole run."""
    tokens: Annotated[OptionalSize, BeforeValidator(_with_suffix)] = None
    """A budget such as `10B`, in place of `steps`: the run ends with the step that reaches it."""
    global_batch_size: Size = 8
    """Sequences in one step, over all ranks."""
    micro_batch_size: OptionalSize = None
    """Sequences in one forward pass. The default is the largest that suits the layout, up to 4096 tokens."""
    batch_ramp: BatchRamp | None = None
    mtp_weight: StepwiseRate = Field(default={1: 0.3})
    """λ, the weight of the mean MTP loss."""
    balance_weight: Rate = 1e-4
    """α, the weight of the sequence-wise balance loss."""
    z_loss_weight: Rate = 0.0
    """The weight of the z-loss, the mean squared log-sum-exp of the logits, which keeps them from drifting."""
    bias_update_speed: StepwiseRate = Field(default={1: 1e-3})
    """γ, the step by which each router bias moves towards an even load."""
    recompute: Annotated[Literal["none", "projections", "blocks"], AnyCase] = "none"
    """What backward computes again to save memory: attention's up-projections, or whole blocks."""
    log_every: Size = 10
    """Steps between rows of metrics. The first and last step are always logged."""
    validate_every: Count = 100
    """Steps between validations, which also follow the first and last step; 0 turns them off."""
    validation_sequences: Size = 64
    """The most sequences that one validation reads of each source, and of their mixture."""
    init_from: str | None = None
    """A run, checkpoint, Hugging Face folder or hub name whose weights start this run."""
    resume_from: str | None = None
    """A checkpoint, or a run for its newest, that this run branches from: it takes its config, state and step."""
    freeze_trunk: bool = False
    """Train the MTP modules alone, which gives an existing model a draft head."""
    compile: bool = False
    """Run each block through `torch.compile`."""
    cuda_graphs: bool = True
    """On one GPU, replay the micro-batches as CUDA graphs where that is possible and gives the eager results."""
    profile: bool = False
    """Write a profiler trace of three early steps after the launch into the run's `profile` folder."""

    @model_validator(mode="after")
    def _ramp_reaches_the_batch_size(self) -> Self:
        ramp, final = self.batch_ramp, self.global_batch_size
        if ramp and (ramp.start > final or (final - ramp.start) % ramp.increment):
            raise ValueError(
                f"batch_ramp does not reach global_batch_size={final} from {ramp.start} in rises of {ramp.increment}; "
                f"try train.batch_ramp.start={(final - 1) % ramp.increment + 1} or train.batch_ramp=null"
            )
        return self

    @property
    def batch_sizes(self) -> range:
        """Every batch size of the run, in order."""
        ramp, final = self.batch_ramp, self.global_batch_size
        return range(ramp.start, final + 1, ramp.increment) if ramp else range(final, final + 1)

    def samples_before(self, step: int) -> int:
        """Sequences consumed by steps 1 to step − 1."""
        sizes, every = self.batch_sizes, self.batch_ramp.every if self.batch_ramp else 1
        rises = min((step - 1) // every, len(sizes) - 1)
        climbed = every * (rises * sizes.start + sizes.step * rises * (rises - 1) // 2)
        return climbed + (step - 1 - rises * every) * sizes[rises]

    def samples(self, step: int) -> range:
        """Indices of the sequences in this step's global batch."""
        return range(self.samples_before(step), self.samples_before(step + 1))

    def step_that_reaches(self, samples: int, after: int = 0) -> int:
        """The first step by whose end this many more sequences are consumed than by the end of step `after`."""
        total = self.samples_before(after + 1) + samples
        steps = range(after, after + max(samples, 0) + 1)
        return steps[bisect_left(steps, total, key=lambda step: self.samples_before(step + 1))]


Beta = Annotated[float, Field(ge=0, lt=1)]


class OptimizerConfig(ExtensibleSection):
    name: Annotated[Literal["adamw", "muon"], AnyCase] = "adamw"
    """`muon` updates the hidden matrices with [Muon](optimizers.md), and leaves the other weights to AdamW."""
    lr: Rate = 1e-3
    """Peak learning rate."""
    min_lr_ratio: Annotated[float, Field(ge=0, le=1)] = 0.1
    """The rate at the end of the decay, as a share of the peak."""
    warmup_steps: Count = 40
    """Steps of linear warm-up."""
    schedule: Annotated[Literal["cosine", "wsd", "linear", "constant"], AnyCase] = "cosine"
    """After the warm-up, `cosine` and `linear` decay at once, `wsd` only over the last `decay_steps`, and `constant`
    never."""
    decay_steps: OptionalSize = None
    """Length of the `wsd` decay. The default is a fifth of the run."""
    decay_end: OptionalSize = None
    """The step at which the decay ends. The default is the last."""
    lr_from_step: dict[Size, Rate] = Field(default={})
    """Constant rates that replace the schedule from a given step on, as `{step: rate}`."""
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    """AdamW's decay rates."""
    eps: Positive = 1e-8
    """AdamW's epsilon."""
    weight_decay: Amount = 0.1
    """Decoupled decay of every matrix."""
    decay_norm_weights: bool | None = None
    """Whether the norms' weights decay too. By default they do under Muon, as in Moonlight, and not under AdamW."""
    clip_norm: Amount = 1.0
    """Largest global gradient norm; 0 turns clipping off."""
    moments: Annotated[Literal["fp32", "bf16"], AnyCase] = "fp32"
    """Format in which AdamW's moments are stored."""
    muon_momentum: Beta = 0.95
    """μ, the decay rate of Muon's momentum."""
    muon_update_rms: Positive = 0.2
    """ρ, the RMS to which Muon's updates are scaled, before the learning rate. DeepSeek-V4 has 0.18."""
    muon_iteration: Annotated[Literal["moonlight", "deepseek_v4"], AnyCase] = "moonlight"
    """Muon's Newton-Schulz steps: Moonlight's five, or DeepSeek-V4's ten, which end closer to orthogonal."""
    muon_split_heads: bool = False
    """Orthogonalise each attention head's part of the query, key and value projections apart, as GLM-5 does."""
    qk_clip: Annotated[Positive | None, NoneAsText] = None
    """τ: after each step, scale back each latent-attention head whose largest logit exceeded it. Kimi K2 has 100."""

    @model_validator(mode="after")
    def _decay_steps_need_wsd(self) -> Self:
        if self.decay_steps and self.schedule != "wsd":
            raise ValueError("decay_steps has no effect without optimizer.schedule=wsd; try optimizer.decay_steps=null")
        if self.decay_end and self.schedule == "constant":
            raise ValueError("decay_end has no effect under optimizer.schedule=constant; try optimizer.decay_end=null")
        return self

    @model_validator(mode="after")
    def _muon_keys_need_muon(self) -> Self:
        changed = [key for key in self.model_dump(exclude_defaults=True) if key.startswith("muon_")]
        if changed and self.name != "muon":
            raise ValueError(f"{', '.join(changed)} has no effect without optimizer.name=muon")
        return self

    def decay_start(self, steps: int) -> int:
        """The last step at the peak rate, in a run of this many steps."""
        if self.schedule == "wsd":
            return max(self.warmup_steps, (self.decay_end or steps) - (self.decay_steps or steps // 5))
        return self.warmup_steps

    def lr_at(self, step: int, steps: int) -> float:
        """The learning rate at this step, in a run of this many steps."""
        if self.lr_from_step and step >= min(self.lr_from_step):
            return value_at(self.lr_from_step, step)
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        if self.schedule == "constant":
            return self.lr
        start, end = self.decay_start(steps), self.decay_end or steps
        progress = min(max((step - start) / max(end - start, 1), 0.0), 1.0)
        if self.schedule == "linear":
            return self.lr * (1 - (1 - self.min_lr_ratio) * progress)
        return self.lr * (self.min_lr_ratio + (1 - self.min_lr_ratio) * (1 + math.cos(math.pi * progress)) / 2)
