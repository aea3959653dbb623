"""Puts the stand-in under every Python of its lane, children included."""

import os

if library := os.environ.get("JOBCTL_STANDIN"):
    import _ctypes  # Not ctypes, whose import would look kernel32's functions up too early.

    _ctypes.LoadLibrary(library)
