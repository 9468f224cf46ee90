"""Decides which plugins a training command may import: those that the user named, and none that a run saved.

A run's saved config lists its plugins too. That list is only compared with the user's, so that a resume cannot lose a
plugin unnoticed, and someone else's checkpoint cannot make us run code.
"""

from megatrain.checkpoint import folder
from megatrain.config import Config
from megatrain.config.loading import ConfigRequest, flatten, validate
from megatrain.errors import UserError


def named_plugins(request: ConfigRequest) -> list[str]:
    """Returns `run.plugins` as the command line gives it, or else the user's config file or one of its bases."""
    trees = [request.overrides]
    for file, tree in () if request.names_folder else reversed(request.files):
        if file.name == folder.CONFIG and (folder.is_run_folder(file.parent) or folder.is_checkpoint(file.parent)):
            break  # nor do its bases count
        trees.append(tree)
    given: object = next((keys["run.plugins"] for keys in map(flatten, trees) if "run.plugins" in keys), [])
    return validate(Config, {"run": {"plugins": given}}).run.plugins


def refuse_unnamed_plugins(plugins: list[str], request: ConfigRequest) -> None:
    """Raises UserError unless the user has named these, which a start's config lists."""
    if plugins != named_plugins(request):
        listed = ",".join(plugins)
        raise UserError(
            f"the run was trained with the plugins {listed}, and plugins are imported only if you name them. Add "
            f"run.plugins=[{listed}] if you trust them, or run.plugins=[] to go on without"
        )
