"""A whole model with hyper-connections or with Kimi K3's parts, written from the papers' formulas, for use in FP64.

It shares no code with megatrain, takes one document at a time, and leaves all gradients to autograd. Its attention is
never rotated. `w` is a state_dict, and `c` a ModelConfig.
"""

import torch
import torch.nn.functional as F

from tests.model.moe_reference import mlp, moe


def rms(x, eps, weight=1):
    return weight * x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def latent_attention(x, w, at, c):
    heads, plain, length = c.num_attention_heads, c.qk_nope_head_dim, len(x)
    sizes = [c.q_lora_rank, c.kv_lora_rank, c.qk_rope_head_dim]
    q, kv, shared_key = F.linear(x, w[at + "latent_proj.weight"]).split(sizes, 1)
    q = F.linear(rms(q, 1e-6, w[at + "q_a_layernorm.weight"]), w[at + "q_proj.weight"]).view(length, heads, -1)
    kv = F.linear(rms(kv, 1e-6, w[at + "kv_a_layernorm.weight"]), w[at + "kv_b_proj.weight"]).view(length, heads, -1)
    k = torch.cat([kv[..., :plain], shared_key[:, None].expand(-1, heads, -1)], 2)
    scores = torch.einsum("ihc,jhc->hij", q, k) / q.shape[2] ** 0.5
    scores = scores.masked_fill(torch.ones(length, length, dtype=torch.bool).triu(1), -torch.inf)
    out = torch.einsum("hij,jhc->ihc", scores.softmax(2), kv[..., plain:]).flatten(1)
    if at + "g_proj.weight" in w:
        out = out * F.linear(x, w[at + "g_proj.weight"]).sigmoid()
    return F.linear(out, w[at + "o_proj.weight"])


def delta_attention(x, w, at, c):
    """With K3's bounded decay and full-rank gate, one token at a time."""
    heads, size, taps = c.linear_num_heads, c.linear_head_dim, c.linear_conv_kernel_dim
    qkv = F.pad(F.linear(x, w[at + "qkv_proj.weight"]).T, (taps - 1, 0))
    qkv = F.silu(F.conv1d(qkv, w[at + "conv_weight"][:, None], groups=len(qkv))).T
    q, k, v = qkv.reshape(len(x), 3, heads, size).unbind(1)
    q, k = (y / (y.square().sum(2, keepdim=True) + 1e-6).sqrt() for y in (q, k))
    low_rank, beta = F.linear(x, w[at + "latent_proj.weight"]).split([size, heads], 1)
    z = F.linear(low_rank, w[at + "f_b_proj.weight"], w[at + "dt_bias"]).view(-1, heads, size)
    alpha = (c.linear_lower_bound * (w[at + "A_log"].exp()[:, None] * z).sigmoid()).exp()
    memory, outputs = x.new_zeros(heads, size, size), []
    for t in range(len(x)):
        memory = alpha[t, :, :, None] * memory
        error = v[t] - torch.einsum("hk,hkv->hv", k[t], memory)
        memory = memory + torch.einsum("h,hk,hv->hkv", beta[t].sigmoid(), k[t], error)
        outputs.append(torch.einsum("hk,hkv->hv", q[t], memory) / size**0.5)
    out = rms(torch.stack(outputs), c.rms_norm_eps, w[at + "o_norm.weight"]).flatten(1)
    return F.linear(out * F.linear(x, w[at + "g_proj.weight"]).sigmoid(), w[at + "o_proj.weight"])


def sublayers(w, block, c):
    """A block's attention and its MLP, each with the norm before it."""
    at = f"layers.{block}."
    mix = delta_attention if at + "self_attn.A_log" in w else latent_attention
    feed = moe if at + "mlp.gate.weight" in w else mlp
    return (
        lambda x: mix(rms(x, c.rms_norm_eps, w[at + "input_layernorm.weight"]), w, at + "self_attn.", c),
        lambda x: feed(rms(x, c.rms_norm_eps, w[at + "post_attention_layernorm.weight"]), w, at + "mlp.", c),
    )


def hyper_connected(layer, streams, w, at, c):
    """The streams [S, n, d] after one layer."""
    n, eps, scale, base = c.hc_mult, c.hc_eps, w[at + "scale"], w[at + "base"]
    h = F.linear(rms(streams.flatten(1), c.rms_norm_eps), w[at + "fn"])
    pre = (scale[0] * h[:, :n] + base[:n]).sigmoid() + eps
    post = 2 * (scale[1] * h[:, n : 2 * n] + base[n : 2 * n]).sigmoid()
    matrix = (scale[2] * h[:, 2 * n :] + base[2 * n :]).view(-1, n, n).softmax(2) + eps
    matrix = matrix / (matrix.sum(1, keepdim=True) + eps)
    for _ in range(c.hc_sinkhorn_iters - 1):
        matrix = matrix / (matrix.sum(2, keepdim=True) + eps)
        matrix = matrix / (matrix.sum(1, keepdim=True) + eps)
    update = layer(torch.einsum("si,sid->sd", pre, streams))
    return torch.einsum("sj,sd->sjd", post, update) + torch.einsum("sij,sid->sjd", matrix, streams)


def hyper_connected_depths(ids, w, c):
    """The head's input at each depth. Depth k has len(ids) − k rows."""
    eps, embedded, found = c.rms_norm_eps, w["embed_tokens.weight"][ids], []

    def run(streams, block):
        for layer, site in zip(sublayers(w, block, c), ("attn_hc", "ffn_hc"), strict=True):
            streams = hyper_connected(layer, streams, w, f"layers.{block}.{site}.", c)
        return streams

    def collapsed(streams, at):
        h = F.linear(rms(streams.flatten(1), eps), w[at + "hc_head.hc_fn"])
        pre = (w[at + "hc_head.hc_scale"] * h + w[at + "hc_head.hc_base"]).sigmoid() + c.hc_eps
        return rms(torch.einsum("si,sid->sd", pre, streams), eps, w[at + "norm.weight"])

    streams = torch.stack([embedded] * c.hc_mult, 1)
    for block in range(c.num_hidden_layers):
        streams = run(streams, block)
    found.append(collapsed(streams, ""))
    for depth, block in enumerate(range(c.num_hidden_layers, c.n_blocks), 1):
        at = f"layers.{block}."
        token = F.linear(rms(embedded[depth:], eps, w[at + "enorm.weight"]), w[at + "e_proj.weight"])
        state = F.linear(rms(streams[:-1], eps, w[at + "hnorm.weight"]), w[at + "h_proj.weight"])
        streams = run(token[:, None] + state, block)
        found.append(collapsed(streams, at))
    return found


def attention_residual_depths(ids, w, c):
    """As above. The MTP depths are DeepSeek-V3's, with plain residuals."""
    eps, embedded = c.rms_norm_eps, w["embed_tokens.weight"][ids]

    def mixed(sums, at):
        sums = torch.stack(sums)
        return ((rms(sums, eps, w[at + "norm"]) @ w[at + "proj"]).softmax(0)[..., None] * sums).sum(0)

    sums = [embedded]
    for block in range(c.num_hidden_layers):
        attention, feed = sublayers(w, block, c)
        update = attention(mixed(sums, f"layers.{block}.self_attention_res."))
        sums = [*sums[:-1], sums[-1] + update] if block % c.attn_res_block_size else [*sums, update]
        sums = [*sums[:-1], sums[-1] + feed(mixed(sums, f"layers.{block}.mlp_res."))]
    found = [rms(mixed(sums, "output_attn_res."), eps, w["norm.weight"])]
    for depth, block in enumerate(range(c.num_hidden_layers, c.n_blocks), 1):
        at = f"layers.{block}."
        both = rms(embedded[depth:], eps, w[at + "enorm.weight"]), rms(found[-1][:-1], eps, w[at + "hnorm.weight"])
        x = F.linear(torch.cat(both, 1), w[at + "eh_proj.weight"])
        for layer in sublayers(w, block, c):
            x = x + layer(x)
        found.append(rms(x, eps, w[at + "norm.weight"]))
    return found


def logits(ids, w, c):
    """Those of the trunk and of each MTP depth, for one document's ids [S]."""
    depths = hyper_connected_depths if c.hc_mult else attention_residual_depths
    return [F.linear(x, w["lm_head.weight"]) for x in depths(ids, w, c)]
