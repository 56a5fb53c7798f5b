"""The environment of the Python processes that the engine starts."""

import os
import sys


def child_environment() -> dict[str, str]:
    """Return ours with our `sys.path`, which a notebook or a script may have added to."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
