"""The torch modules of the kinds of residual connection, which `megatrain.spec.connections` describes."""
