"""How the ranks talk while they save in the background."""

from megatrain.host_group import HostGroup


class SavingRanks(HostGroup):
    """The saving thread's own group, so that its messages cannot cross those of the main thread."""

    def wait_for_first(self) -> None:
        """Returns on no rank before rank 0 has called it."""
        self.share(None)
