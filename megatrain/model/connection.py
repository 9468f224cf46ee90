"""Defines `Connection`, which is all that a block expects of a residual connection other than the plain one."""

from abc import ABC, abstractmethod
from pkgutil import resolve_name
from typing import NamedTuple

from torch import Tensor, nn

from megatrain.model.builder import Builder
from megatrain.spec.connection import ConnectionSpec


class Reading(NamedTuple):
    """What a connection makes of the residual state, before its layer runs."""

    input: Tensor
    """[T, d], for the layer's norm."""
    hidden: Tensor | None
    """What `write` adds the layer's output to, if anything."""
    kept: Tensor | None = None
    """The state's kept vectors from here on."""
    gates: Tensor | None = None
    """Any weights that `write` needs."""


class Connection(nn.Module, ABC):
    """The torch module of one `ConnectionSpec`. It treats each token by itself, so no layout needs to know of it."""

    def __init__(self, spec: ConnectionSpec, build: Builder) -> None:
        super().__init__()
        self.spec, self.precision = spec, build.precision

    @abstractmethod
    def forward(self, hidden: Tensor, kept: Tensor | None) -> Reading:
        """Reads the streams [T, streams·d] and the kept vectors [T, kept·d], of which `spec.state` has the counts."""

    @abstractmethod
    def write(self, reading: Reading, updates: list[Tensor]) -> tuple[Tensor, Tensor | None]:
        """The streams after a layer whose output is the sum of one or two `updates` [T, d]. It may use no parameter.

        The second result is a few numbers that add up to the sum of the first, if they come at no cost.
        """


def add_connection(owner: nn.Module, spec: ConnectionSpec, build: Builder) -> Connection:
    """Builds a connection as the child of `owner` that its spec names."""
    connection = resolve_name(spec.module)(spec, build.under(spec.path))
    owner.add_module(spec.path, connection)
    return connection
