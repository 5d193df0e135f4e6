"""Ctrl-C reaches only the main thread. A thread that may wait for long looks here."""

import threading

INTERRUPTED = threading.Event()
