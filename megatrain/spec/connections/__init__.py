"""The kinds of residual connection that megatrain ships. Their torch modules are in `megatrain.model.connections`."""

from megatrain.spec.connection import register_connection
from megatrain.spec.connections.attention_residual import AttentionResidualSpec
from megatrain.spec.connections.hyper_connection import HyperConnectionSpec

register_connection(HyperConnectionSpec)
register_connection(AttentionResidualSpec)
