"""Imports plugins: the user's own modules, which may register kinds of layer and list callbacks.

Importing runs code. So the names must come from the user's command or config file, and never from what a run saved.
"""

import sys
from collections.abc import Iterable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from megatrain.errors import UserError
from megatrain.files import expand_home


def import_plugins(names: Iterable[str]) -> list[ModuleType]:
    """Imports each module once. A name is a `.py` file, or a module that is installed or in the working folder."""
    return list(dict.fromkeys(map(_import, names)))


def _import(name: str) -> ModuleType:
    file = expand_home(name).resolve() if name.endswith(".py") else None
    if file and not file.is_file():
        raise UserError(f"the plugin {name} does not exist; a relative path starts at {Path.cwd()}")
    folder, module = (file.parent, file.stem) if file else (Path.cwd(), name)
    if file and "." in module:
        raise UserError(f"Python cannot import the plugin {name}; rename it so that its only dot is that of .py")
    # Once a folder is on the path, a file in it can pass for an optional package. An installed plugin needs none.
    is_installed = not file and module.partition(".")[0].isidentifier() and find_spec(module.partition(".")[0])
    if not is_installed and str(folder) not in sys.path:
        sys.path.append(str(folder))  # last, so that the folder's other files hide no installed module
    try:
        found = find_spec(module)
    except (ImportError, ValueError):
        found = None
    if found is None:
        raise UserError(f"no plugin is named {name}; give a .py file, or a module that Python can import")
    if file and Path(found.origin or "").resolve() != file:
        raise UserError(f"the plugin {name} has the name of another module, {found.origin or module}; rename the file")
    return import_module(module)
