"""One sharded checkpoint format, for every layout and engine. docs/recovery.md specifies it.

Each rank writes the rectangles of tensors that it owns into a safetensors file, and an index says where each lies in
its whole tensor. Any other layout can then read just the rectangles that it needs.

| Module | Job | Imports torch |
|---|---|---|
| `folder` | Finds, opens, renames and deletes checkpoints | No |
| `identity`, `logs` | Which run a checkpoint belongs to; the rows of that run's journal and metrics | No |
| `retention` | Which checkpoints stay | No |
| `tensors` | Writes and reads the tensors, with checksums | Yes |
| `writer`, `staging` | Saves in the background, from a copy in host memory | Yes |
"""
