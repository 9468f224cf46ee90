"""Optimizers, which update FP32 shards."""
