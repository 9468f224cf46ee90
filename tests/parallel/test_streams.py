"""The engines' side streams are ordered against the optimizer, the gradient norm, loading and saving."""

import pytest
import torch

from tests.ranks import run_ranks
from tests.small import new_trainer, share, small_config
from tests.streams import COMPUTE, RaceDetector, Stream, deepspeed_streams, fsdp_streams, on_stream


@pytest.mark.parametrize(("waits", "rows", "races"), [(False, 0, True), (True, 0, False), (False, 1, False)])
def test_the_detector_finds_a_read_that_does_not_wait_for_a_write(waits, rows, races):
    weights, side = torch.ones(2, 4), Stream()
    with RaceDetector() as detector:
        weights[0].add_(1)
        if waits:
            side.wait_stream(COMPUTE)
        with on_stream(side):
            weights[rows].sum()
    assert bool(detector.races) == races


def _races(config):
    detector = RaceDetector()
    streams = deepspeed_streams if config.parallel.engine == "deepspeed" else fsdp_streams
    with streams(detector), detector:
        trainer = new_trainer(config)
        for step in (1, 2):
            trainer.step(share(trainer, step))
        with torch.no_grad():
            trainer.forward_backward(share(trainer))
        saved = [piece.data.clone() for piece in trainer.pieces()]
        trainer.step(share(trainer))
        for piece, data in zip(trainer.pieces(), saved, strict=True):  # a rollback
            piece.data.copy_(data)
        trainer.engine.weights_changed()
        trainer.step(share(trainer))
    return detector.races, len(detector.streams)


@pytest.mark.parametrize(
    ("ranks", "layout", "has_side_streams"),
    [
        (2, "engine=deepspeed zero_stage=1", False),
        (2, "engine=deepspeed zero_stage=2 ep=2", False),
        (2, "engine=deepspeed zero_stage=3", True),
        (2, "zero_stage=1", True),
        (4, "zero_stage=3 ep=2", True),
        (2, "zero_stage=2 ep=2", True),  # two passes take turns
        (2, "zero_stage=3 precision.recipe=fp8 model.num_hidden_layers=1 model.num_nextn_predict_layers=0", True),
        (4, "zero_stage=1 pp=2 schedule=zero_bubble", True),
    ],
)
def test_no_stream_races_with_another(ranks, layout, has_side_streams):
    keys = [key if "." in key else f"parallel.{key}" for key in layout.split()]
    config = small_config(*keys, "train.global_batch_size=8", f"train.micro_batch_size={4 // ranks}")
    for races, streams in run_ranks(ranks, _races, config):
        assert not races, "\n".join(f"{race}\n{stack}" for race, stack in races.items())
        assert (streams > 1) == has_side_streams
