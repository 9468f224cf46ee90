import io
import json
import socket
from contextlib import redirect_stdout
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from megatrain.cli import main
from megatrain.kernels import timing
from megatrain.parallel import diagnosis
from megatrain.precision.selfcheck import Check, Shapes
from tests.ranks import run_ranks


def _doctor(*arguments):
    with redirect_stdout(io.StringIO()) as out, pytest.raises(SystemExit) as exit:
        main(["doctor", *arguments])
    return exit.value.code, out.getvalue()


def test_json_is_one_object_that_plan_can_read(tmp_path):
    code, out = _doctor("--json")
    report = json.loads(out)
    assert code == 0 and report["ok"] and report["collectives_gb_per_s"] == {}
    assert {f"torch, {recipe}" for recipe in report["matmul_tflops"]} <= set(report["backends"])
    assert set(report["matmul_tflops"]) == {"fp32", "bf16", "fp8"}
    assert all(rate > 0 for rate in report["matmul_tflops"].values())
    (tmp_path / "doctor.json").write_text(out)
    with pytest.raises(SystemExit, match="0"):
        main(["plan", "tiny", "--gpus", "1", "--doctor", str(tmp_path / "doctor.json")])


def test_a_named_back_end_that_fails_exits_1_with_the_cause(monkeypatch):
    monkeypatch.setattr(diagnosis, "kernel_checks", lambda *_: iter([Check("gemm", 0.5, 0.004)]))
    code, out = _doctor("tiny", "precision.backend=triton", "data.seq_len=8")
    assert code == 1 and "FAILED: gemm is off by 0.5" in out and "fp8 on torch" in out


def test_a_bad_config_exits_2():
    assert _doctor("precision.backend=tritom") == (2, "")


def _on_two_nodes():
    """Every measurement takes one second, or two on rank 3."""
    rank, now = dist.get_rank(), [0]

    def clock():
        now[0] += 1 + (rank == 3)
        return now[0]

    socket.gethostname = lambda: f"node{rank // 2}"
    timing.time = SimpleNamespace(perf_counter=clock)
    diagnosis.ON_CPU = Shapes(8, 16, 8, 2, 1, (), (), (4, 4, 4))
    return _doctor("--json")


def test_rates_are_the_slowest_ranks_and_collectives_are_bus_bandwidths():
    (code, out), *others = run_ranks(4, _on_two_nodes)
    report, message = json.loads(out), 4 * 2**20 / 1e9
    assert code == 0 and others == [(0, "")] * 3
    assert {row["slowest_rank"] for row in report["kernels"]["fp8"]} == {3}
    assert report["matmul_tflops"]["bf16"] == pytest.approx(2 * 8 * 16 * 16 / 2 / 1e12, abs=0)
    for span, share in (("node", 1 / 2), ("world", 3 / 4)):
        want = dict.fromkeys(["all_gather", "reduce_scatter", "all_to_all"], share * message / 2)
        assert report["collectives_gb_per_s"][span] == pytest.approx(want | {"all_reduce": share * message})
