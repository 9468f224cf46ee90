"""Where a pass may give way to another micro-batch's, so that an exchange travels under that one's computation."""

from typing import Literal

Wait = Literal["counts", "network", "node"]
"""What an exchange waits for: the row counts, the hop between nodes (or its only hop), or the hop inside a node."""


def give_way(wait: Wait) -> None:
    """Lets the other pass of a pair, if there is one, run until it has to wait itself.

    An exchange calls this after it has started a transfer and before it waits for it, in forward and in backward.
    Every rank of the group must call it at the same places, whatever the data, as it sets the order of collectives.
    """
