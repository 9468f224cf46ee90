"""Says what to install when a private API that megatrain relies on has moved in another version of its package."""

import re
from importlib import metadata
from operator import attrgetter

from megatrain.errors import UserError


def require_private_api(package: str, owner: object, *names: str) -> None:
    """Raises a UserError unless `owner`, which comes from `package`, has every one of these dotted attributes.

    Call it at the start, so that a run does not find out at its first backward pass.
    """
    for name in names:
        try:
            attrgetter(name)(owner)
        except AttributeError:
            where = getattr(owner, "__name__", type(owner).__name__)
            raise UserError(
                f"{package} {metadata.version(package)} has no {where}.{name}, a private API that megatrain needs. "
                f"Install a version that has it: pip install '{_supported_versions(package)}'. If yours is in that "
                "range, take an earlier release"
            ) from None


def _supported_versions(package: str) -> str:
    """Returns megatrain's own requirement for the package, such as `torch>=2.11,<2.16`."""
    requirements = (line.partition(";")[0].strip() for line in metadata.requires("megatrain") or ())
    return next((found for found in requirements if re.match(rf"{re.escape(package)}[<>=!~\[]", found)), package)
