"""The optimizer. It updates the FP32 shards that an engine hands out, in the groups that the parameters' specs name."""
