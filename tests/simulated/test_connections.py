"""Hyper-connections and Kimi K3's parts on the simulated GPU."""

import pytest

from tests.simulated.runs import TOY, rows, skip_kernel_checks, succeed


@pytest.mark.manual
@pytest.mark.simulated
@pytest.mark.parametrize(
    "model", ["tiny model.hc_mult=4", "tiny-k3 model.layer_types=[linear_attention,full_attention]"]
)
def test_it_trains_as_with_the_definitions_and_generates(model, tmp_path, capsys, monkeypatch):
    from megatrain.kernels.triton.launch import record_launches

    monkeypatch.setattr("megatrain.cli.train.LARGEST_SAMPLED_MODEL", 0)
    skip_kernel_checks(monkeypatch)
    keys = *model.split(), *TOY, "train.steps=2", "precision.recipe=bf16"
    with record_launches() as launches:
        log = succeed(capsys, "train", *keys, f"run.dir={tmp_path / 'run'}")
    assert "WARNING" not in log and any(launch.name.endswith("_streams_backward") for launch in launches)
    succeed(capsys, "generate", tmp_path / "run", "--prompt", "a", "--max-new-tokens", 3)
    succeed(capsys, "train", *keys, "precision.backend=torch", f"run.dir={tmp_path / 'plain'}")
    found, expected = (
        [row["grad_norm"] for row in rows(tmp_path / run) if "grad_norm" in row] for run in ("run", "plain")
    )
    assert len(found) == 2 and found == pytest.approx(expected, rel=2e-2)
