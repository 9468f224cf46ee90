"""The sections of the config, with their keys and checks.

Each kind of layer adds keys of its own from `megatrain.spec`. Build configs through `megatrain.config`, which has both.
"""
