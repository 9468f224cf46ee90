"""What a model is made of, declared once and without torch.

A `ParameterSpec` describes one tensor, and a `LayerSpec` one layer. `block.py` puts the layers of a block together, and
`model.py` the blocks. The torch modules, initial weights, optimizer groups, tensor-parallel cuts, valid layouts, memory
plans and published names are all derived from these. The kinds of layer that megatrain ships are in `layers/`.
"""
