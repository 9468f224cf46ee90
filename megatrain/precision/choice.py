"""Chooses the back end that a command runs on: the most preferred one that passes its self-check on every rank.

`auto` prefers Transformer Engine for the dense layers of training, then Triton, then plain torch. In training on a GPU,
`tuning/` then picks each operation's kernel by measuring. A back end that the user names runs its default kernels, and
must pass, or the command stops.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import torch

from megatrain.config import Config, ModelConfig
from megatrain.errors import UserError
from megatrain.precision import selfcheck
from megatrain.precision.backends import TRY_AUTO, cannot_run, gains_from_triton, hands_over_scales, triton_obstacle
from megatrain.precision.selfcheck import (
    Check,
    Shapes,
    first_problem,
    kernel_checks,
    layer_checks,
    torch_checks,
    turn_off_tf32,
)
from megatrain.precision.state import Precision
from megatrain.precision.tuning.run import tune
from megatrain.precision.tuning.tuner import Gather, TuningOptions
from megatrain.schema.precision import PrecisionConfig

TOKENS_CHECKED_FOR_INFERENCE = 160  # more than one tile, and a partial one


def accelerates(device: torch.device) -> bool:
    """Whether `auto` looks beyond the torch definitions on this device."""
    return device.type == "cuda"


def checked_precision(
    config: Config, micro_batch_size: int, device: torch.device, gather: Gather, tuning: TuningOptions | None = None
) -> Precision:
    """The `Precision` of a training run, on the chosen back end. All ranks call this together."""
    if not _needs_checks(config.precision, device):
        return Precision(config.precision, device)
    choice = _Choice(config.precision, Shapes.of(config, micro_batch_size, device), device, gather)
    kernels = choice.kernels()
    transformer_engine = choice.transformer_engine(kernels, config)
    precision = transformer_engine() if transformer_engine else Precision(kernels, device)
    precision.notes += choice.notes
    if config.precision.backend == "auto" and device.type == "cuda":
        tune(precision, transformer_engine, config, micro_batch_size, gather, tuning or TuningOptions())
    torch.cuda.empty_cache()
    return precision


def checked_backend(
    settings: PrecisionConfig, model: ModelConfig, device: torch.device, masks_documents: bool = False
) -> PrecisionConfig:
    """For a saved model: the settings, with the back end settled. Why one was passed over goes to standard error."""
    if not _needs_checks(settings, device):
        return settings
    shapes = Shapes.of_model(model, device, 1, min(model.max_position_embeddings, TOKENS_CHECKED_FOR_INFERENCE))
    choice = _Choice(settings, replace(shapes, masks_documents=masks_documents), device, lambda value: [value])
    with torch.inference_mode(False):
        kernels = choice.kernels()
    for note in choice.notes:
        print(note, file=sys.stderr)
    torch.cuda.empty_cache()
    return kernels


def _needs_checks(settings: PrecisionConfig, device: torch.device) -> bool:
    """The definition on a CPU has nothing to be compared with, and tensors without values cannot be compared."""
    is_definition = not accelerates(device) and settings.backend in ("auto", "torch")
    return not is_definition and selfcheck.has_values(device)


class _Choice:
    """Tries the back ends on all ranks together, and collects a note for each one that it passes over."""

    def __init__(self, asked: PrecisionConfig, shapes: Shapes, device: torch.device, gather: Gather) -> None:
        self.asked, self.shapes, self.device, self.gather = asked, shapes, device, gather
        self.notes: list[str] = []
        if device.type == "cuda":
            turn_off_tf32()

    def kernels(self) -> PrecisionConfig:
        """The settings with `triton` or `torch` as their back end."""
        named, device, shapes = self.asked.backend, self.device, self.shapes
        plain, triton = self.asked.replace(backend="torch"), self.asked.replace(backend="triton")
        definition = Precision(plain, device)
        self._passes("torch", lambda: torch_checks(definition, shapes), needed=True)
        considered = named != "torch" and accelerates(device) and gains_from_triton(definition.recipe)
        if not (named == "triton" or considered):
            return plain
        if obstacle := self._on_any_rank(triton_obstacle(device, definition.recipe)):
            if named == "triton":
                raise cannot_run("triton", obstacle)
            self.notes.append(f"WARNING: running {self.asked.recipe} slowly, in plain torch, because {obstacle}")
            return plain

        def checks() -> Iterator[Check]:
            return kernel_checks(Precision(triton, device), shapes)

        # Blackwell's GEMMs use instructions of their own, and a fault there need not cost the whole back end.
        if device.type == "cuda" and any(self.gather(hands_over_scales(triton, device))):
            if self._passes("triton with hardware_scales", checks, needed=False):
                return triton
            triton = triton.replace(hardware_scales=False)
        return triton if self._passes("triton", checks, named == "triton") else plain

    def transformer_engine(self, kernels: PrecisionConfig, config: Config) -> Callable[[], Precision] | None:
        """What builds its layers on top of these kernels, if it is wanted and works. `auto` gives it no experts."""
        named, shapes = self.asked.backend == "transformer_engine", self.shapes
        # Under torch.compile each of its layers would break the graph, so there it runs only when named.
        wanted = self.asked.backend == "auto" and self.asked.formats.transformer_engine and not config.train.compile
        if not (named or (wanted and any(self.gather(find_spec("transformer_engine") is not None)))):
            return None
        from megatrain.precision import transformer_engine  # it imports the compiler, which takes a second

        if obstacle := self._on_any_rank(transformer_engine.obstacle(self.device, self.asked.formats)):
            if named:
                raise cannot_run("transformer_engine", obstacle)
            return None
        layers = [("linear", *sizes) for sizes in shapes.linears]
        layers += [("MLP", shapes.hidden, width) for width in shapes.mlp_widths]
        if named:
            layers.append(("experts", shapes.hidden, shapes.expert_width))
        left_out = [f"{name} {a} → {b}" for name, a, b in layers if not transformer_engine.fits(a, b)]
        if len(left_out) == len(layers):
            if named:
                raise UserError(
                    "precision.backend=transformer_engine takes only weights whose sizes are multiples of 128, and "
                    f"this model has none ({', '.join(left_out)}); {TRY_AUTO}"
                )
            return None
        keeps_weights = config.parallel.zero_stage < 3
        build = partial(transformer_engine.TransformerEnginePrecision, kernels, self.device, named, keeps_weights)
        if not self._passes("transformer_engine", lambda: layer_checks(build(), shapes), named):
            return None
        if left_out:
            self.notes.append(f"our kernels run {', '.join(left_out)}: not in multiples of 128")
        return build

    def _on_any_rank(self, obstacle: str | None) -> str | None:
        return next(filter(None, self.gather(obstacle)), None)

    def _passes(self, backend: str, checks: Callable[[], Iterator[Check]], needed: bool) -> bool:
        """Whether every rank passes the checks. If not, and the back end is `needed`, the command stops."""
        problems = self.gather(first_problem(checks))
        if not (ranks := [rank for rank, problem in enumerate(problems) if problem]):
            return True
        where = f" on {len(ranks)} of {len(problems)} ranks, first on rank {ranks[0]}" if len(problems) > 1 else ""
        message = f"{backend} failed its self-check{where}: {problems[ranks[0]]}"
        if needed:
            raise UserError(f"{message}; {'try megatrain doctor' if backend == 'torch' else TRY_AUTO}")
        self.notes.append(f"WARNING: passing over a faster back end, because {message}")
        return False
