"""Very small shapes of DeepSeek-V4, as overrides of `small_config`."""

COMPRESSED = """
    model.layer_types=[sliding_attention,compressed_sparse_attention,heavily_compressed_attention]
    model.head_dim=8 model.o_lora_rank=5 model.sliding_window=4 model.compress_rate_csa=2 model.compress_rate_hca=3
    model.compress_rope_theta=300 model.index_topk=3 model.index_n_heads=3 model.index_head_dim=8
"""
V4 = f"""{COMPRESSED}
    model.hc_mult=3 model.first_k_dense_replace=0 model.num_hash_layers=1 model.scoring_func=sqrtsoftplus
    model.swiglu_limit=0.8 model.n_group=1 model.topk_group=1
"""
