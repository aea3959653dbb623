"""Prepares every Python of a lane, children included."""

import builtins
import os
import sys
from importlib.machinery import PathFinder

if library := os.environ.get("JOBCTL_STANDIN"):
    import _ctypes  # Not ctypes, whose import would look kernel32's functions up too early.

    _ctypes.LoadLibrary(library)


class OtherSystem:
    """What jobctl's modules get for `sys`, in the lane that takes macOS's path."""

    platform = "darwin"

    def __getattr__(self, name):
        return getattr(sys, name)


def import_for_jobctl(name, *args):
    return OtherSystem() if name == "sys" else builtins.__import__(name, *args)


class WithoutCgroups:
    """Makes every job as if with best_effort=True, so that the same tests can run."""

    @staticmethod
    def find_spec(name, path, target=None):
        if not name.startswith("jobctl."):
            return None
        spec = PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def exec_module(module):
            if os.environ.get("JOBCTL_TEST_PROC"):
                module.__builtins__ = vars(builtins) | {"__import__": import_for_jobctl}
            load(module)
            if name == "jobctl._core.job" and not os.environ.get("JOBCTL_TEST_STRICT"):
                make = module.Job.__init__
                module.Job.__init__ = lambda job, **given: make(
                    job, **given | {"best_effort": True}
                )

        spec.loader.exec_module = exec_module
        return spec


if "posix" in os.environ.get("JOBCTL_TEST_FACTS", "").split():
    sys.meta_path.insert(0, WithoutCgroups)
