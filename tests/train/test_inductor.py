"""`train.compile` through Inductor, whose C++ is built and run. Each case compiles a single block, to stay short."""

import shutil

import pytest
import torch
from torch._inductor import metrics

from megatrain.config import with_overrides
from tests.small import assemble, new_trainer, relative_error, share, small_config, snapshot, worst_error

pytestmark = pytest.mark.skipif(not any(map(shutil.which, ["g++", "clang++"])), reason="Inductor needs a C++ compiler")

# The rate is so high that a second step on the first step's weights would be far off.
ONE_BLOCK = "model.num_hidden_layers=1 model.num_nextn_predict_layers=0 train.micro_batch_size=4 optimizer.lr=0.05"


def assert_compiled_steps_match_eager_ones(config, bound):
    """Two steps of two micro-batches. Both models take the eager update, so that Adam magnifies no difference."""
    torch.compiler.reset()
    metrics.reset()
    eager, compiled = new_trainer(config), new_trainer(with_overrides(config, "train.compile=true"))
    for step in (1, 2):
        want, got = (trainer.forward_backward(share(trainer, step)) for trainer in (eager, compiled))
        error, name = worst_error(*(assemble(snapshot(trainer, grads=True)) for trainer in (compiled, eager)))
        assert error < bound, (step, name)
        assert relative_error(got.losses, want.losses) < bound
        eager.update(want, skip=torch.tensor(False))
        compiled.model.load_state_dict(eager.model.state_dict())
        compiled.engine.weights_changed()
    assert metrics.generated_kernel_count > 0, "Inductor did not run"


def test_a_dense_block_in_fp32():
    assert_compiled_steps_match_eager_ones(small_config(*ONE_BLOCK.split()), 1e-5)


@pytest.mark.xfail(torch.__version__ < "2.13", reason="an older Inductor's C++ still skips some roundings to BF16")
def test_a_block_of_experts_in_fp8():
    """Compiled blocks keep every rounding to BF16; without those, gradients are 10% from the eager ones.

    Only the order of FP32 sums then differs: about 3e-7. The bound leaves room for such a sum to tip a rounding of one
    token on another CPU.
    """
    config = small_config(*ONE_BLOCK.split(), "model.first_k_dense_replace=0", "precision.recipe=fp8")
    assert_compiled_steps_match_eager_ones(config, 2**-6)
