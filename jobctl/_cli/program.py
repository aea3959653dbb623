"""Finding a command's program as a shell does, and a shell's exit codes for when that fails."""

import errno
import re
import sys

NOT_RUNNABLE = 126
NOT_FOUND = 127


def resolve(command: list[str]) -> list[str]:
    if sys.platform == "win32":
        import shutil

        # CreateProcess looks beside our own python.exe before PATH, and never for npm.cmd.
        command = [shutil.which(command[0]) or command[0], *command[1:]]
        is_batch = command[0].lower().rstrip(". ").endswith((".bat", ".cmd"))
        if is_batch and (special := re.search(r'[&|<>^%"\r\n]', "".join(command))):
            raise OSError(
                errno.ENOEXEC,
                f"it is a batch file, and cmd.exe would act on the {special[0]!r} in its command "
                "line. If you mean that, run it with `cmd /c`.",
            )
    return command


def failure_code(error: OSError, command: list[str]) -> int | None:
    """``None`` if the error is not about the program."""
    if sys.platform == "win32":  # Whose errors name no file.
        is_about_it = error.errno in (errno.ENOENT, errno.EACCES, errno.ENOEXEC)
    else:
        is_about_it = error.filename == command[0]
    if not is_about_it:
        return None
    return NOT_FOUND if error.errno == errno.ENOENT else NOT_RUNNABLE
