"""Finding a command's program as a shell does, and a shell's exit codes for when that fails."""

import contextlib
import errno
import os
import re
import shlex
import shutil
import sys

NOT_RUNNABLE = 126
NOT_FOUND = 127


def resolve(command: list[str]) -> list[str]:
    if sys.platform == "win32":
        # CreateProcess looks beside our own python.exe before PATH, and never for npm.cmd.
        command = [shutil.which(command[0]) or command[0], *command[1:]]
        is_batch = command[0].lower().rstrip(". ").endswith((".bat", ".cmd"))
        if is_batch and (special := re.search(r'[&|<>^%"\r\n]', "".join(command))):
            raise OSError(
                errno.ENOEXEC,
                f"it is a batch file, and cmd.exe would act on the {special[0]!r} in its command "
                "line. If you mean that, run it with `cmd /c`.",
            )
    elif (path := shutil.which(command[0])) and _is_a_bare_script(path):
        return ["/bin/sh", "--", path, *command[1:]]
    return command


def _is_a_bare_script(path: str) -> bool:
    """Text with no ``#!`` line. The kernel refuses it, and ``execvp`` gives it to the shell."""
    with contextlib.suppress(OSError):  # Starting it will say what is wrong.
        if os.path.isfile(path):
            with open(path, "rb") as file:
                start = file.readline(256)
            return not (start.startswith((b"#!", b"\x7fELF")) or b"\0" in start)
    return False


def hint(error: OSError, command: list[str]) -> str:
    """For a whole command line that was given as one word."""
    if error.errno != errno.ENOENT or not re.search(r"[ |;&<>]", command[0]):
        return ""
    if os.path.lexists(command[0]):
        return ""
    shell = "cmd /c" if sys.platform == "win32" else "sh -c"
    line = '"..."' if sys.platform == "win32" else shlex.quote(command[0])
    return f". A command line needs a shell: -- {shell} {line}"


def failure_code(error: OSError, command: list[str]) -> int | None:
    """``None`` if the error is not about the program."""
    if sys.platform == "win32":  # Whose errors name no file.
        is_about_it = error.errno in (errno.ENOENT, errno.EACCES, errno.ENOEXEC)
    else:
        is_about_it = error.filename == command[0]
    if not is_about_it:
        return None
    return NOT_FOUND if error.errno == errno.ENOENT else NOT_RUNNABLE
