"""Generation and evaluation with a residual state that is wider than the model, over a pipeline."""

import pytest
import torch

from megatrain.data.loader.samples import Sample
from megatrain.infer import drafting, scheduler
from megatrain.infer.evaluation import evaluate
from megatrain.infer.generation import Options
from megatrain.infer.saved import open_model
from megatrain.infer.sequences import EvalData, EvalSample
from megatrain.parallel.world import join
from tests.hf.oracle import IDS, worst_error
from tests.infer.models import letters, save_model
from tests.infer.test_generation import NEW, PROMPTS, VOCAB, run, tokens
from tests.ranks import run_ranks
from tests.small import HYPER, K3

CHOSEN = (1, 3, 6)


def generate_and_evaluate(path):
    with join() as world:
        saved, options = open_model(path), Options(draft_depth=2, batch_size=2, layers=(1, 2, 0))
        data = EvalData([EvalSample(Sample(ids), 0, True) for ids in IDS.numpy()], 24, ["ids"])
        return run(saved, options, world=world, chosen=CHOSEN), evaluate(saved, letters(), data, world, 3)


@pytest.mark.parametrize("keys", [HYPER, K3], ids=["hyper-connections", "Kimi K3"])
def test_tokens_drafts_and_loss_are_those_of_the_training_forward(keys, tmp_path, monkeypatch):
    model = save_model(tmp_path / "run", "model.initializer_range=0.3", "data.mask_documents=false", *keys.split())
    expected = []
    for number in CHOSEN:
        ids = list(PROMPTS[number])
        for _ in range(NEW[number]):
            ids.append(int(model(torch.tensor([ids])).logits[0, -1, :VOCAB].argmax()))
        expected.append(ids[-NEW[number] :])
    assert len({token for output in expected for token in output}) > 2

    def checked(stage, requests, depth, *rest):
        drafts, weights = drafting.draft(stage, requests, depth, *rest)
        for request, draft, got in zip(requests, drafts, weights, strict=True):
            want = model(torch.tensor([request.tokens + draft])).mtp_logits[:depth]
            errors.append(worst_error(got, torch.stack([logits[0, request.cached - 1, :VOCAB] for logits in want])))
        return drafts, weights

    errors = []
    monkeypatch.setattr(scheduler, "draft", checked)
    assert tokens(run(open_model(tmp_path / "run"), Options(draft_depth=2), chosen=CHOSEN)) == expected
    assert errors and all(error < 1e-4 for error in errors)

    report, scores = run_ranks(3, generate_and_evaluate, tmp_path / "run")[0]
    assert tokens(report) == expected
    loss = torch.nn.functional.cross_entropy(model(IDS).logits[:, :-1].flatten(0, 1), IDS[:, 1:].flatten())
    assert scores.loss == pytest.approx(loss.item(), rel=1e-5)
