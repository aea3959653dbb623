"""Listing NVIDIA's devices through NVML, the library that comes with their driver."""

import ctypes
import errno
import os
import sys

from .. import UnsupportedError

_UUID_SIZE = 96
_NO_PERMISSION = 4
_GPU_IS_LOST = 15


def library_paths() -> list[str]:
    if sys.platform != "win32":
        return ["libnvidia-ml.so.1"]
    # Whole paths, so that no DLL in the current folder can be taken for it.
    return [
        os.path.join(os.getenv("WINDIR", r"C:\Windows"), r"System32\nvml.dll"),
        os.path.join(
            os.getenv("PROGRAMFILES", r"C:\Program Files"), r"NVIDIA Corporation\NVSMI\nvml.dll"
        ),
    ]


def device_uuids() -> list[str]:
    """Those of the usable devices, in NVML's order. Raises ``UnsupportedError``."""
    nvml = _load()
    _call(nvml, "nvmlInit_v2")
    try:
        count = ctypes.c_uint()
        _call(nvml, "nvmlDeviceGetCount_v2", ctypes.byref(count))
        return [uuid for index in range(count.value) if (uuid := _uuid(nvml, index))]
    finally:
        nvml.nvmlShutdown()


def _load() -> ctypes.CDLL:
    failures = []
    for path in library_paths():
        try:
            return ctypes.CDLL(path)
        except OSError as error:
            failures.append(error)
    raise _unsupported(f"cannot load NVML. Is NVIDIA's driver installed? ({failures[0]})")


def _uuid(nvml: ctypes.CDLL, index: int) -> str | None:
    device, uuid = ctypes.c_void_p(), ctypes.create_string_buffer(_UUID_SIZE)
    # One device that is someone else's, or has fallen off the bus, should not cost the others.
    unusable = (_NO_PERMISSION, _GPU_IS_LOST)
    if _call(nvml, "nvmlDeviceGetHandleByIndex_v2", index, ctypes.byref(device), allow=unusable):
        return None
    if _call(nvml, "nvmlDeviceGetUUID", device, uuid, _UUID_SIZE, allow=unusable):
        return None
    return uuid.value.decode()


def _call(nvml: ctypes.CDLL, name: str, *args: object, allow: tuple[int, ...] = ()) -> int:
    if not hasattr(nvml, name):
        raise _unsupported(f"NVML has no {name}. Update NVIDIA's driver.")
    code: int = getattr(nvml, name)(*args)
    if code and code not in allow:
        nvml.nvmlErrorString.restype = ctypes.c_char_p
        text = nvml.nvmlErrorString(code).decode(errors="replace")
        raise _unsupported(f"{name} failed: {text} (NVML error {code})")
    return code


def _unsupported(reason: str) -> UnsupportedError:
    return UnsupportedError(errno.ENODEV, reason)
