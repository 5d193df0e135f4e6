"""Streaming Olive passes. Every Python start imports this file through the hook, so it imports nothing.

That early import also keeps a checkout in the current folder, where `passes` and `workflows` lie beside the package
instead of inside it, from shadowing the installation.
"""

__version__ = "0.4.0"
