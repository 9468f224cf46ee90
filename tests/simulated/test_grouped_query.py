"""Grouped-query attention on a simulated H100."""

import pytest
import torch

from megatrain.model import Model
from megatrain.precision import Precision
from megatrain.precision.selfcheck import Shapes, torch_checks
from megatrain.precision.tuning.operations import attention_operations
from tests.infer.models import save_model
from tests.kernels.attention_oracle import check
from tests.simulated.runs import TOY, rows, succeed
from tests.small import GROUPED, small_config, worst_error

ONE_BLOCK = "model.num_hidden_layers=1 model.num_nextn_predict_layers=0"


@pytest.mark.simulated
def test_the_kernels_give_a_cpus_gradients_and_are_checked_on_shared_heads(tmp_path):
    from tests.simulator.kernels import launches

    keys = f"{GROUPED} {ONE_BLOCK} model.attention_bias=true model.qk_norm=all_heads model.partial_rotary_factor=0.5"
    on_cpu, gpu = save_model(tmp_path / "run", *keys.split()).requires_grad_(), torch.device("cuda", 0)
    on_gpu = Model(on_cpu.config, Precision(on_cpu.precision.config.replace(backend="triton"), gpu)).to(gpu)
    on_gpu.load_state_dict(on_cpu.state_dict())
    for model in (on_cpu, on_gpu):
        model(torch.arange(8, device=model.precision.device)[None]).logits.square().sum().backward()
    gradients = ({name: each.grad.cpu() for name, each in model.named_parameters()} for model in (on_gpu, on_cpu))
    assert worst_error(*gradients)[0] < 1e-5 and launches["split_heads_backward"]

    config = small_config(*keys.split(), "precision.recipe=bf16", "data.mask_documents=false")
    precision, shapes = Precision(config.precision.replace(backend="torch"), gpu), Shapes.of(config, 1, gpu)
    assert shapes.group_size == 2 and next(torch_checks(precision, shapes)).passed
    (operation,) = attention_operations(config, 1, precision)
    for candidate in operation.candidates():
        (trial,) = operation.trials(candidate)
        found = trial.run()
        assert found[2].shape[1] == 2 and trial.error(found) < trial.tolerance


@pytest.mark.manual
@pytest.mark.simulated
def test_masked_attention_shares_its_keys():
    check((1, 2, 140), (128, 128), True, torch.bfloat16, 1e-2, "cuda", ends=0.02, group=3)


@pytest.mark.manual
@pytest.mark.simulated
@pytest.mark.parametrize("compile", [False, True])
def test_train_and_generate(compile, tmp_path, capsys):
    keys = f"{GROUPED} {ONE_BLOCK} model.head_dim=64 model.qk_norm=per_head train.steps=3 train.compile={compile}"
    log = succeed(capsys, "train", "tiny", *TOY, *keys.split(), f"run.dir={tmp_path / 'run'}")
    assert "fp8 on cuda, Triton back end" in log and "WARNING" not in log and "sample:" in log
    assert rows(tmp_path / "run")[-1]["step"] == 3
