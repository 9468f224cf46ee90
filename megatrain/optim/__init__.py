"""The optimizer. It updates the FP32 shards that an engine hands out, in the groups that the parameters' specs name.

Start at `optimizer.py`, which divides the weights between `adamw.py` and `muon.py`. `qk_clip.py` follows the update.
"""
