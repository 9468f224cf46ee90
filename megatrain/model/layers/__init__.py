"""The torch module of each kind of layer. The file of the same name in `megatrain.spec.layers` has its spec."""
