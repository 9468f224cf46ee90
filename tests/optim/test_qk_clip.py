import re
import subprocess
from dataclasses import replace
from unittest import mock

import pytest
import torch

from megatrain.config import load_config
from megatrain.errors import UserError
from megatrain.kernels.definitions import TorchKernels
from megatrain.model.layers import latent_attention
from megatrain.optim.qk_clip import QKClip
from megatrain.recipes import RECIPES
from megatrain.spec.layers.latent_attention import LatentAttentionSpec
from megatrain.spec.parameters import HeadPart
from tests.small import LINEAR, SPARSE, assemble, batch, new_trainer, small_config, snapshot

STILL = "optimizer.lr=0 train.bias_update_speed=0"


def largest_by_loop(q, k, documents):
    found = torch.full((q.shape[1],), -torch.inf, dtype=torch.float64)
    for sequence in range(q.shape[0]):
        for query in range(q.shape[2]):
            seen = [key for key in range(query + 1) if documents[sequence, key] == documents[sequence, query]]
            scores = k[sequence, :, seen].double() @ q[sequence, :, query, :, None].double()
            found = found.maximum(scores.amax((1, 2)))
    return found.float()


@pytest.mark.parametrize(("length", "size", "masked"), [(150, 24, True), (70, 10, False), (1, 192, True)])
def test_the_largest_logit_counts_only_visible_pairs(length, size, masked):
    triton = pytest.importorskip("megatrain.kernels.triton.backend")
    generator = torch.Generator().manual_seed(0)
    q, k = torch.randn(2, 2, 6, length, size, generator=generator)
    q[:, 0], k[:, 0] = q[:, 0].abs(), -k[:, 0].abs()  # every logit of this head is negative
    documents = (torch.rand(2, length, generator=generator) < 0.1 * masked).cumsum(1)
    for kernels in (TorchKernels(RECIPES["fp32"]), triton.TritonKernels(RECIPES["fp32"])):
        found = kernels.largest_logits(q, k, documents if masked else None)
        torch.testing.assert_close(found, largest_by_loop(q, k, documents))


@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 256), (torch.float32, 32), (torch.float32, 96)])
def test_the_kernel_fits_the_smallest_shared_memory_and_spills_nothing(dtype, size, tmp_path):
    triton = pytest.importorskip("triton")
    from megatrain.kernels.triton import backend, launch, triton_private

    q, documents = torch.empty(1, 2, 4096, size, dtype=dtype, device="meta"), torch.empty(1, 4096, device="meta").long()
    with launch.record_launches() as launches:
        backend.TritonKernels(RECIPES["fp32"]).largest_logits(q, q, documents)
    binary = triton_private.compile_for(89, launch.find_kernel("largest_logits"), launches[0].arguments())
    (tmp_path / "kernel.cubin").write_bytes(binary.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin"])
    assert re.search(rb"STACK:0\b", usage) and binary.metadata.shared <= 101_376


@pytest.mark.parametrize("keys", ["", "train.recompute=projections", "train.recompute=blocks"])
def test_it_records_the_softmaxs_largest_input_over_all_micro_batches_and_no_validation(keys):
    config = small_config(*f"{STILL} {keys} optimizer.qk_clip=1000 train.micro_batch_size=2".split())
    trainer, seen, attention = new_trainer(config), [], latent_attention.attention

    def watched(q, k, v, scale, mask, kernel):
        seen.append(scale * largest_by_loop(q, k, mask.documents))
        return attention(q, k, v, scale, mask, kernel)

    with torch.no_grad():
        with mock.patch.object(latent_attention, "attention", watched):
            trainer.forward_backward(batch(config))
        trainer.forward_backward(batch(config, 2))
    trainer.step(batch(config))
    torch.testing.assert_close(trainer.qk_clip.largest, torch.stack(seen).view(4, 5, 4).amax(0))


def test_sparse_attention_that_selects_every_key_has_dense_attentions_logits():
    def largest(*keys):
        trainer = new_trainer(small_config(*STILL.split(), "optimizer.qk_clip=1000", *keys))
        trainer.step(batch(trainer.config))
        return trainer.qk_clip.largest

    dense, few = largest(), largest(*SPARSE.split(), "model.index_topk=1")
    torch.testing.assert_close(largest(*SPARSE.split(), "model.index_topk=12"), dense)
    assert (few[0] <= dense[0] + 1e-6).all() and (few[0] < dense[0] - 0.01).any()


def test_the_worked_factors_and_logits_that_are_not_positive():
    trainer = new_trainer(small_config(*LINEAR.split(), "optimizer.qk_clip=100"))
    before, layer = assemble(snapshot(trainer)), trainer.model.layers["1"].self_attn
    for skip in (True, False):
        layer.largest_logits.copy_(torch.tensor([400, 0, -5, 100]))
        trainer.qk_clip.step(trainer.engine.shards(), torch.tensor(skip))
    factors = {
        "layers.1.self_attn.q_proj.weight": [0.5] * 6 + [0.25] * 4 + [1] * 30,
        "layers.1.self_attn.kv_b_proj.weight": [0.5] * 6 + [1] * 50,
    }
    for name, tensor in assemble(snapshot(trainer)).items():
        assert torch.equal(tensor, before[name] * (torch.tensor(factors[name])[:, None] if name in factors else 1)), (
            name
        )


def test_after_the_clip_the_same_batch_has_the_threshold_as_its_largest_logit():
    trainer = new_trainer(small_config(*STILL.split(), "optimizer.qk_clip=0.3"))
    trainer.step(batch(trainer.config))
    assert (trainer.qk_clip.largest[0] > 0.4).all()
    trainer.step(batch(trainer.config))
    assert trainer.qk_clip.largest[0].tolist() == pytest.approx([0.3] * 4, rel=1e-5)  # later blocks have new inputs


def test_it_needs_latent_attention():
    with pytest.raises(UserError, match="no block has latent attention"):
        load_config(
            ["optimizer.qk_clip=100", "model.layer_types=[linear_attention]", "model.num_nextn_predict_layers=0"]
        )


@pytest.mark.parametrize(("parts", "error"), [((), "has a clip exponent"), ((HeadPart(1, 0.5),), "into 4 heads")])
def test_a_layer_whose_spec_does_not_say_which_rows_to_scale_is_refused(parts, error, monkeypatch):
    trainer, listed = new_trainer(small_config()), LatentAttentionSpec.parameters
    monkeypatch.setattr(
        LatentAttentionSpec, "parameters", lambda spec: [replace(p, head_parts=parts) for p in listed(spec)]
    )
    with pytest.raises(TypeError, match=error):
        QKClip(100, trainer.model, trainer.world)
