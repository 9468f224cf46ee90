"""The parts of `count_step.py`.

`trace.py` runs a step on fake tensors, and `recorder.py` notes each operation. `eager.py` and `kernels.py` hold the
rules that price torch's operations and ours, at the rates of `costs.py`. `categories.py` says which part of the model
an operation belongs to, and `report.py` adds it all up. `host.py` times the host instead.
"""
