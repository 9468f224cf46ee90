"""Chooses a run's kernels by timing them on its own GPUs and shapes.

`run.py` is the way in. `operations.py` lists what there is to choose, and the candidates for each. `checks.py` compares
a candidate with the definition, and `child.py` does that in another process. `tuner.py` times those that pass, and has
all ranks agree. `cache.py` keeps the times for later runs, and `table.py` holds the outcome and puts it into words.
"""
