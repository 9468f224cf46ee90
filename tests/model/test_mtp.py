import math

import pytest
import torch

from megatrain.config import load_config
from tests.model.reference import random_model
from tests.small import EOS, as_batch, batch, new_trainer, samples_of, small_config


@pytest.mark.parametrize("tied", ["true", "false"])
@pytest.mark.parametrize("recipe", ["fp32", "bf16", "fp8"])
def test_shapes_and_initial_losses(recipe, tied):
    keys = "model.vocab_size=1000 model.num_nextn_predict_layers=3 data.seq_len=20 train.global_batch_size=2"
    keys += " model.initializer_range=0.02"
    config = load_config([*keys.split(), f"precision.recipe={recipe}", f"model.tie_word_embeddings={tied}"])
    trainer, samples = new_trainer(config), samples_of(config)
    out = trainer.model(samples[:, :-1])
    assert [tuple(x.shape) for x in [out.logits, *out.mtp_logits]] == [(2, n, 1000) for n in (20, 19, 18, 17)]
    assert trainer.forward_backward(as_batch(config, samples)).losses.tolist() == pytest.approx([6.91] * 4, abs=0.15)


@pytest.mark.parametrize("changed", [0, 2, 7, 12])
@pytest.mark.parametrize("style", ["chain", "parallel"])
def test_a_token_reaches_depth_k_of_the_chain_k_positions_earlier_and_no_parallel_head_early(changed, style):
    config = small_config("model.num_nextn_predict_layers=3", f"model.mtp_style={style}")
    model, ids = random_model(config), samples_of(config)[:2]
    other = ids.clone()
    other[:, changed] = (ids[:, changed] + 1) % config.model.vocab
    with torch.no_grad():
        a, b = model(ids), model(other)
    for depth, (x, y) in enumerate(zip([a.logits, *a.mtp_logits], [b.logits, *b.mtp_logits], strict=True)):
        assert x.isfinite().all() and y.isfinite().all()  # a NaN would count as a logit that has not moved
        moved = ((x - y).abs().amax((0, 2)) > 1e-4).nonzero()
        first = max(changed - depth * (style == "chain"), 0)
        assert moved[:1].tolist() == [[first]] * (first < x.shape[1])


def test_a_sequence_shorter_than_the_chain_has_empty_deep_logits():
    out = random_model(small_config("model.num_nextn_predict_layers=3"))(torch.tensor([[5, 6]]))
    assert [x.shape[1] for x in out.mtp_logits] == [1, 0, 0]


def test_masked_documents_score_as_they_do_alone():
    trainer = new_trainer(small_config("train.global_batch_size=1"))
    documents = [[9, 8, 7, 6, EOS], [20, 21, 22, 23, 24, 25, 26, EOS]]
    expected = torch.zeros(3)
    with torch.no_grad():
        for ids in map(torch.tensor, documents):
            out = trainer.model(ids[None, :-1])
            for depth, logits in enumerate([out.logits, *out.mtp_logits]):
                expected[depth] += torch.nn.functional.cross_entropy(logits[0], ids[depth + 1 :], reduction="sum")
        outcome = trainer.forward_backward(as_batch(trainer.config, torch.tensor([documents[0] + documents[1]])))
    assert outcome.targets.tolist() == [11, 9, 7]
    torch.testing.assert_close(outcome.tally.loss.float(), expected, rtol=1e-5, atol=0)


def test_uniform_logits_give_lambda_times_log_vocabulary():
    config = small_config("train.balance_weight=0")
    trainer, totals = new_trainer(config), []
    trainer.model.lm_head.weight.data.zero_()
    trainer.engine.part.objective.register_forward_hook(lambda _, __, out: totals.append(out[1].item()))
    trainer.forward_backward(batch(config))
    assert sum(totals) == pytest.approx(1.3 * math.log(config.model.vocab), rel=1e-6)
