"""Cuts the model over the ranks of a job, from outside, and runs it on a batch. There is no global parallel state.

`world.py` joins the ranks, and `mesh.py` arranges them in process groups. `tensor.py` and `expert.py` cut the layers,
and `pipeline.py` runs micro-batches through a rank's stages. An engine (`engine.py`) adds data parallelism, with FSDP2
or with DeepSpeed, and hands each rank's shards of the weights and gradients to the optimizer.
"""
