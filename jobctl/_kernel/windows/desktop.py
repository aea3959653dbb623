"""Top-level windows. Imported on use, since it loads user32."""

from __future__ import annotations

import ctypes
import sys
from ctypes.wintypes import BOOL, DWORD, HWND, LPARAM, UINT, WPARAM

assert sys.platform == "win32"

from . import constants as c
from . import kernel32

_user32 = ctypes.WinDLL("user32")
_Visitor = ctypes.WINFUNCTYPE(BOOL, HWND, LPARAM)
_user32.EnumWindows.argtypes = (_Visitor, LPARAM)
_user32.GetWindowThreadProcessId.argtypes = (HWND, ctypes.c_void_p)
_user32.GetWindow.argtypes, _user32.GetWindow.restype = (HWND, UINT), HWND
_user32.IsWindowVisible.argtypes = (HWND,)
_user32.PostMessageW.argtypes = (HWND, UINT, WPARAM, LPARAM)


def windows_of(pids: set[int], *, hidden_too: bool) -> dict[int, list[int]]:
    """Each process's main windows: the visible ones, or with none the hidden ones."""
    visible: dict[int, list[int]] = {}
    hidden: dict[int, list[int]] = {}
    # A console's window passes for that of a process on it. Closing ours would end the caller.
    ours = kernel32.GetConsoleWindow()

    def visit(window: int, _: int) -> bool:
        pid = DWORD()
        _user32.GetWindowThreadProcessId(window, ctypes.byref(pid))
        if pid.value in pids and window != ours and not _user32.GetWindow(window, c.GW_OWNER):
            found = visible if _user32.IsWindowVisible(window) else hidden
            found.setdefault(pid.value, []).append(window)
        return True

    _user32.EnumWindows(_Visitor(visit), 0)
    return hidden | visible if hidden_too else visible


def close(window: int) -> bool:
    return bool(_user32.PostMessageW(window, c.WM_CLOSE, 0, 0))
