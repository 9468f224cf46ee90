"""Compares any layout with one process."""

from functools import cache

import torch

from megatrain.config import with_overrides
from tests.ranks import run_ranks
from tests.small import assemble, record_training, relative_error, small_config, worst_error


@cache
def _one_process(shared, record):
    return record(small_config(*shared.split()))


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
        for name in ("loss", "balance", "load", "correct"):
            errors[f"{name} {step + 1}"] = (relative_error(*(getattr(o.tally, name) for o in (outcome, expected))), "")
    return errors


def assert_matches_one_process(ranks, layout, shared="", record=record_training):
    errors = worst_errors(ranks, layout, shared, record)
    assert errors["initial"][0] == 0
    assert all(error <= 1e-5 for error, _ in errors.values()), {k: v for k, v in errors.items() if not v[0] <= 1e-5}
