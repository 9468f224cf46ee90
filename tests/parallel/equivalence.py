"""Compares any layout with one process."""

import math
from functools import cache
from unittest import mock

import torch

from megatrain.config import with_overrides
from tests import small
from tests.parallel.fp64 import in_fp64, record_in_fp64
from tests.ranks import run_ranks
from tests.small import EOS, assemble, record_training, relative_error, small_config, worst_error


@cache
def _one_process(shared, record):
    return run_ranks(1, record, small_config(*shared.split()))[0]


def worst_errors(ranks, layout, shared="", record=record_training):
    """The worst relative error of each kind, and where. `layout` has parallel keys; `shared` applies to both runs."""
    want = _one_process(shared, record)
    keys = [key if "." in key.partition("=")[0] else f"parallel.{key}" for key in layout.split()]
    got = run_ranks(ranks, record, with_overrides(small_config(*shared.split()), *keys))

    def worst(pick):
        return worst_error(assemble(*map(pick, got)), assemble(pick(want)))

    errors = {"initial": worst(lambda r: r["initial"]), "final": worst(lambda r: r["final"])}
    errors["validation"] = (max(relative_error(r["validation"], want["validation"]) for r in got), "")
    for step, expected in enumerate(want["tallies"]):
        outcome = got[0]["tallies"][step]
        assert all(torch.equal(r["tallies"][step].tally.all, outcome.tally.all) for r in got), "ranks disagree"
        errors[f"gradient {step + 1}"] = worst(lambda r, step=step: r["grads"][step])
        errors[f"norm {step + 1}"] = (relative_error(outcome.grad_norm, expected.grad_norm), "")
        for name in ("loss", "z_loss", "balance", "load", "correct"):
            errors[f"{name} {step + 1}"] = (relative_error(*(getattr(o.tally, name) for o in (outcome, expected))), "")
        for name, total in expected.tally.auxiliary_losses.items():
            errors[f"{name} {step + 1}"] = (relative_error(outcome.tally.auxiliary_losses[name], total), "")
    return errors


def assert_matches_one_process(ranks, layout, shared="", record=record_training, bound=1e-5):
    errors = worst_errors(ranks, layout, shared, record)
    assert errors["initial"][0] == 0
    too_large = {kind: (error, name) for kind, (error, name) in errors.items() if not error <= bound}
    assert not too_large, too_large


def assert_matches_one_process_in_fp64(ranks, layout, shared=""):
    """For models that magnify FP32's rounding past 1e-5. What is left of it in FP64 is below 1e-13."""
    assert_matches_one_process(ranks, layout, shared, record_in_fp64, bound=1e-11)


def _samples_with_awkward_documents(config, step=1, samples_of=small.samples_of):
    """Against the chunks of cp=2 and cp=4 alike, the first four sequences have these documents."""
    samples, quarter = samples_of(config, step), config.data.seq_len // 4
    separators = (
        [quarter - 1, 2 * quarter - 1],  # the next ones start on a chunk's first token
        [quarter - 2, 3 * quarter - 2],  # on a chunk's last token
        [0, 3 * quarter + 1],  # one spans three chunks and more
        [],
    )
    for sample, places in zip(samples, separators, strict=False):
        sample.masked_fill_(sample == EOS, EOS + 1)[places] = EOS
    return samples


def _up_to_four_chunks(layers, length, masks_documents):
    """A rank of a real run has many chunks. Sequences as short as the tests' would give it only two."""
    multiple = math.lcm(*(layer.chunk_multiple for layer in layers))
    return next(chunks for chunks in (4, 3, 2) if length % (chunks * multiple) == 0)


def record_awkward_documents(config):
    with (
        mock.patch.object(small, "samples_of", _samples_with_awkward_documents),
        mock.patch("megatrain.model.model.chunks_per_rank", _up_to_four_chunks),
    ):
        return record_training(config)


def record_awkward_documents_in_fp64(config):
    with in_fp64():
        return record_awkward_documents(config)


def assert_matches_under_cp(shared="", cp=2, layout="", ranks=None, fp64=False):
    """One step, on sequences whose documents start at the chunks' edges. `layout` has further parallel keys."""
    shared = f"data.seq_len=24 train.steps=1 train.global_batch_size=4 {shared}"
    record, bound = (record_awkward_documents_in_fp64, 1e-11) if fp64 else (record_awkward_documents, 1e-5)
    assert_matches_one_process(ranks or cp, f"cp={cp} {layout}", shared, record, bound)
