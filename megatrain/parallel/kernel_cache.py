"""Gives Triton a folder for its compiled kernels that is writable and on the node.

Triton's default is in the home folder, which is read-only in many containers, and on clusters is one network folder
for all ranks. Where Triton cannot write, no kernel of ours runs.
"""

import os
import stat
import sys
from contextlib import suppress
from pathlib import Path

LOCAL_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")


def use_local_kernel_cache() -> None:
    """Sets TRITON_CACHE_DIR, unless the user has chosen a folder or no local one will do."""
    if sys.platform != "linux" or os.environ.get("TRITON_CACHE_DIR") or os.environ.get("TRITON_HOME"):
        return
    for parent in filter(None, (os.environ.get("TMPDIR"), *LOCAL_FOLDERS)):
        folder = Path(parent, f"megatrain-triton-{os.getuid()}").absolute()
        with suppress(OSError):
            folder.mkdir(mode=0o700, exist_ok=True)
            if _can_hold_libraries(folder):
                os.environ["TRITON_CACHE_DIR"] = str(folder)
                return


def _can_hold_libraries(folder: Path) -> bool:
    """Triton loads shared libraries from its cache, so it must be this user's alone, and not mounted `noexec`."""
    found = folder.lstat()
    private = stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o022
    return private and os.access(folder, os.W_OK) and not os.statvfs(folder).f_flag & os.ST_NOEXEC
