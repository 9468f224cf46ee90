import pytest
import torch
from torch.nn.functional import cross_entropy

from tests.parallel.equivalence import assert_matches_one_process
from tests.recovery.runs import rows, train
from tests.small import batch, new_trainer, relative_error, small_config

KEYS = "train.z_loss_weight=0.05 train.balance_weight=0 data.mask_documents=false"


def test_the_gradients_are_those_of_the_formula_and_the_logged_loss_leaves_it_out():
    config = small_config(*KEYS.split(), "train.micro_batch_size=2")
    trainer, plain, whole = new_trainer(config), new_trainer(config).model, batch(config)
    outcome, out = trainer.forward_backward(whole), plain(whole.ids)
    logits = [x.flatten(0, 1) for x in (out.logits, *out.mtp_logits)]
    losses = torch.stack([cross_entropy(x, whole.targets[k, :, : 12 - k].flatten()) for k, x in enumerate(logits)])
    z_losses = torch.stack([x.logsumexp(1).square().mean() for x in logits])
    ((losses + 0.05 * z_losses) @ torch.tensor([1, 0.15, 0.15])).backward()
    assert relative_error(outcome.losses, losses) < 1e-5
    assert relative_error(outcome.tally.z_loss / outcome.targets, z_losses) < 1e-5
    for (name, got), want in zip(trainer.model.named_parameters(), plain.parameters(), strict=True):
        assert relative_error(got.grad, want.grad) < 1e-5, name


def test_a_vocabulary_that_is_cut_gives_the_same():
    assert_matches_one_process(2, "tp=2", KEYS)


def test_it_is_logged(tmp_path):
    train(tmp_path / "run", "train.z_loss_weight=1e-4 train.steps=1")
    (row,) = rows(tmp_path / "run")
    assert row["z_loss"] == pytest.approx(row["loss"] ** 2, rel=0.02)  # at the start, all logits are near 0
