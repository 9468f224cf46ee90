"""The FP32 products that go to oneDNN, on any CPU: each test sends it even the smallest."""

from importlib import import_module

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megatrain.config import load_config
from megatrain.kernels.definitions.linear import _grouped_gemm, _grouped_wgrad
from megatrain.kernels.matmul import matmul_into
from megatrain.parallel.world import World
from megatrain.train.batches import build_batch
from megatrain.train.trainer import Trainer
from tests.small import relative_error

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
SETTING = torch.backends.mkldnn.matmul


@pytest.fixture(autouse=True)
def always_onednn(monkeypatch):
    settings = {"PREFERS_ONEDNN": True, "CPU_HAS_BF16": True, "FEWEST_MULTIPLICATIONS": 1, "SIDE_AT_ONCE": 32}
    for name, value in settings.items():
        monkeypatch.setattr(import_module("megatrain.kernels.matmul"), name, value)


class RoundingChangesNothing(TorchDispatchMode):
    """Rounds the operands of each product under the setting, as AMX would, and compares."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if SETTING.fp32_precision == "bf16":
            self.seen.add(function.__name__)
            assert all(torch.equal(x, x.bfloat16().float()) for x in args[1:3])
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("keys", "seen"),
    [
        ("precision.recipe=bf16", {"addmm_.default", "baddbmm_.default"}),
        ("precision.recipe=fp8", {"addmm_.default", "baddbmm_.default"}),
        ("precision.recipe=fp32", set()),
    ],
)
def test_only_bf16_values_are_multiplied_under_the_setting(keys, seen, monkeypatch):
    attention = import_module("megatrain.kernels.blocked_attention")  # a mode does not see inside an operation
    backward = attention._gradients
    monkeypatch.setattr(attention, "_gradients_op", backward)
    small = "tiny model.num_hidden_layers=2 model.vocab_size=64 data.seq_len=32 train.global_batch_size=1"
    config = load_config([*small.split(), "train.micro_batch_size=1", keys])
    trainer = Trainer(config, World(0, 1, torch.device("cpu")))
    trainer.initialise()
    samples = torch.randint(64, (1, 33 + config.model.num_nextn_predict_layers))
    before = SETTING.fp32_precision
    with RoundingChangesNothing() as mode:
        trainer.forward_backward(build_batch(config, samples, eos_id=-1))
    assert mode.seen == seen
    assert SETTING.fp32_precision == before


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(70, 40), (40, 70)])
def test_sums_have_all_of_fp32s_bits_and_ignore_unwritten_memory(dtype, shape):
    torch.manual_seed(0)
    a, b = torch.randn(90, shape[0]).to(dtype).T, torch.randn(90, shape[1]).to(dtype)
    out, expected = torch.full(shape, torch.nan), a.double() @ b.double()
    assert relative_error(matmul_into(out, a, b), expected) < 1e-6
    assert relative_error(matmul_into(out, a, b, accumulate=True), 2 * expected) < 1e-6


def test_the_setting_is_put_back_after_an_error():
    before = SETTING.fp32_precision
    with pytest.raises(RuntimeError):
        matmul_into(torch.empty(3, 3), torch.ones(32, 32).bfloat16(), torch.ones(32, 32).bfloat16())
    assert SETTING.fp32_precision == before


def test_an_experts_spare_rows_change_nothing():
    torch.manual_seed(0)
    starts, counts = torch.tensor([0, 65, 68, 68, 140, 210]), torch.tensor([65, 3, 0, 67, 66])
    x, grad, weight = torch.randn(210, 24), torch.randn(210, 20), torch.randn(5, 24, 20)
    out, wgrad, expected = torch.full((210, 20), torch.nan), torch.full((5, 20, 24), torch.nan), torch.zeros(210, 20)
    _grouped_gemm(out, x, weight, starts, counts)
    _grouped_wgrad(wgrad, grad, x, starts, counts, False)
    for expert, (start, count) in enumerate(zip(starts, counts, strict=False)):
        rows = slice(start, start + count)
        expected[rows] = x[rows] @ weight[expert]
        torch.testing.assert_close(wgrad[expert], grad[rows].T @ x[rows], atol=1e-4, rtol=0)
    torch.testing.assert_close(out, expected, atol=1e-4, rtol=0)
