"""transformers, as the reference."""

import json

import torch
import transformers
from safetensors.torch import load_file
from transformers.modeling_layers import MtpModel

import megatrain
from megatrain.export_formats import EXPORT_FORMATS
from megatrain.hf.writer import write_model
from tests.small import relative_error

IDS = torch.randint(0, 60, (2, 24), generator=torch.Generator().manual_seed(0))
SHAPE = {
    **{"vocab_size": 67, "hidden_size": 24, "intermediate_size": 40, "moe_intermediate_size": 12},
    **{"num_hidden_layers": 2, "first_k_dense_replace": 1, "num_attention_heads": 4, "num_key_value_heads": 4},
    **{"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, "n_shared_experts": 2},
    **{"q_lora_rank": 14, "kv_lora_rank": 10, "qk_nope_head_dim": 6, "qk_rope_head_dim": 8, "v_head_dim": 5},
    **{"initializer_range": 0.15, "routed_scaling_factor": 1.7, "rms_norm_eps": 1e-2},
}


def theirs(name="DeepseekV3", **settings):
    """A random model of transformers' own making."""
    torch.manual_seed(0)
    config = getattr(transformers, f"{name}Config")(**SHAPE | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for tensor in model.state_dict().values():
        if tensor.ndim == 1:
            tensor.add_(torch.randn_like(tensor), alpha=0.1)
    return model


def open_stock(folder):
    """Every tensor must find its place, but for the MTP layers, which transformers loads apart."""
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
    )
    assert not info["missing_keys"] and not info["mismatched_keys"]
    assert all(int(key.split(".")[2]) >= model.config.num_hidden_layers for key in info["unexpected_keys"])
    return model.float().requires_grad_(False)  # it leaves the unquantised experts of an FP8 folder in BF16


def tensors_in(folder):
    return {name: t for path in folder.glob("*.safetensors") for name, t in load_file(path).items()}


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def worst_error(got, want):
    """Relative, at the worst position."""
    return ((got.double() - want.double()).norm(dim=-1) / want.double().norm(dim=-1)).max().item()


def assert_imports(stock, folder, ids=IDS):
    """transformers saves its model, and what we load from that has its logits and gradients. Returns our model."""
    stock.save_pretrained(folder / "theirs")
    model = megatrain.load(folder / "theirs")
    _assert_same(model, stock, None, folder, ids)
    return model


def assert_exports(model, folder, architecture, mtp=False, ids=IDS):
    """We write our model in FP32, and what transformers loads from that has our logits and gradients.

    With `mtp`, so has each depth. Returns what was written.
    """
    written = _write(model, model.state_dict(), folder / "ours")
    assert written.architecture == architecture, written.notes
    _assert_same(model, *_open(folder / "ours", mtp), folder, ids)
    return written


def _write(model, tensors, folder):
    def read(name, rows):
        return tensors[name][rows.start : rows.stop]

    folder.mkdir(parents=True)
    return write_model(folder, model.config, model.precision.config, read, EXPORT_FORMATS["fp32"], 10**9, {})


def _open(folder, mtp):
    stock = open_stock(folder)
    if not mtp:
        return stock, None
    trunk = stock.config.num_hidden_layers
    depths = stock.config.num_mtp_layers = stock.config.num_nextn_predict_layers
    stock._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{trunk + depth}\..*" for depth in range(depths)]
    return stock, MtpModel.from_pretrained(stock)


def _named_parameters(stock, chain):
    return dict(stock.named_parameters()) | (dict(chain.layers.named_parameters("mtp")) if chain else {})


def _assert_same(model, stock, chain, folder, ids):
    """Our gradients are exported as if they were weights, so that transformers itself puts each beside its own."""
    parameters = _named_parameters(stock, chain)
    for parameter in (*parameters.values(), *model.parameters()):
        parameter.requires_grad_().grad = None
    wanted = [stock(ids, use_cache=False).logits]
    hidden = stock.model(ids, use_cache=False).last_hidden_state if chain else None
    for depth in range(1, len(chain.layers) + 1 if chain else 0):
        positions = torch.arange(depth, ids.shape[1])[None]
        hidden = chain.forward_layer(depth - 1, hidden[:, :-1], positions, None, input_ids=ids[:, depth:])
        wanted.append(stock.lm_head(hidden))
    out = model(ids)
    found = [out.logits, *(out.mtp_logits if chain else [])]
    for got, want in zip(found, wanted, strict=True):
        assert worst_error(got, want) < 1e-5

    for logits in (found, wanted):
        sum(torch.nn.functional.cross_entropy(x[:, :-1].mT, ids[:, 1 - x.shape[1] :]) for x in logits).backward()
    gradients = model.state_dict() | {name: _gradient(parameter) for name, parameter in model.named_parameters()}
    _write(model, gradients, folder / "gradients")
    ours = _named_parameters(*_open(folder / "gradients", chain is not None))
    assert ours.keys() == parameters.keys()
    errors = {name: relative_error(ours[name], _gradient(parameter)) for name, parameter in parameters.items()}
    # The gradient of a hyper-connection's scale is a sum that nearly cancels, so in FP32 transformers itself is up to
    # 3e-5 from its FP64. test_deepseek_v4.py measures that, and holds each to 1e-11 in FP64.
    bounds = {name: 1e-4 if name.endswith(("_hc.scale", ".hc_scale")) else 1e-5 for name in errors}
    assert {name: error for name, error in errors.items() if error >= bounds[name]} == {}


def _gradient(parameter):
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
