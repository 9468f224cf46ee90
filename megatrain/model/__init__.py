"""The model's mathematics, as torch modules that are built from the specs in `megatrain.spec`.

Nothing here knows a process group, a rank or a back end. Hidden states are flat, [T, width] for the T = B·S tokens of
B sequences of length S. Start reading at `model.py`, then `block.py`, then `layers/`.
"""

from megatrain.model.model import Model, Output

__all__ = ["Model", "Output"]
