"""Tokenizes raw inputs into a prepared folder: Megatron shards, their tokenizer and a manifest.

| File | Job |
|---|---|
| `folder.py` | `prepare`: plans the shards, has them written, and publishes the folder |
| `shard_writer.py` | Writes one shard, and saves its place so that a rerun goes on from there |
| `workers.py` | Tokenizes batches in a pool of processes |
| `tokenizer_training.py` | Trains a tokenizer on a sample of the inputs |
| `run_cache.py` | Prepares a run's raw text once, under `run.dir/data`, for all ranks and resumes |
| `progress.py` | Shows how far the work is |
"""
