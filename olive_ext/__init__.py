"""Streaming Olive passes. Every Python start imports this file through the hook, so it imports next to nothing."""

import os

__version__ = "0.1.0"

# In a checkout, `passes` and `workflows` lie beside this package instead of inside it.
if not os.path.isdir(os.path.join(__path__[0], "workflows")):  # noqa: PTH112, PTH118
    __path__.append(os.path.dirname(__path__[0]))  # noqa: PTH120
