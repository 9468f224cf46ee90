"""Python imports this at its start, if this folder is on PYTHONPATH."""

import os
import traceback

try:
    from tests.simulator import install

    install()
except BaseException:  # Python would only warn, and go on without a GPU
    traceback.print_exc()
    os._exit(1)
