"""What a new process does before it becomes the command.

``enter`` runs either in a fork of the owner, or in a bare interpreter that was sent its code. So it
uses no global of this module, and imports only what is built in.
"""

from __future__ import annotations

import marshal
import sys

assert sys.platform != "win32"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

READY = b"!"


def enter(channel: int, plan: dict[str, Any]) -> None:
    """Join the job, and exec if the plan has a program. A failure is sent as "STAGE ERRNO"."""
    import _signal  # type: ignore[import-not-found]
    import posix

    stage = b"join"
    try:
        posix.write(channel, b"!")
        posix.set_inheritable(channel, False)
        for path, text in plan["writes"]:
            file = posix.open(path, posix.O_WRONLY)
            posix.write(file, text)
            posix.close(file)
        stage = b"prepare"
        for name, arguments in plan["calls"]:
            getattr(posix, name)(*arguments)
        if "programs" in plan:
            # The interpreter has changed these three, unless SIGINT was ignored.
            if callable(_signal.getsignal(_signal.SIGINT)):
                _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
            for number in (_signal.SIGPIPE, _signal.SIGXFSZ):
                if number not in plan["ignored"]:
                    _signal.signal(number, _signal.SIG_DFL)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, plan["mask"])
        stage = b"exec"
        failures = []
        for program in plan.get("programs", ()):
            try:
                posix.execve(program, plan["argv"], plan["env"])
            except OSError as error:
                failures.append(error)
        if failures:  # As in a search of PATH, "not there" is the least telling.
            missing = (FileNotFoundError, NotADirectoryError)
            raise next((e for e in failures if not isinstance(e, missing)), failures[-1])
    except OSError as error:
        posix.write(channel, b"%s %d" % (stage, error.errno or 0))
        posix._exit(255)


def message(plan: dict[str, Any]) -> bytes:
    return marshal.dumps((enter.__code__, plan))


def command(interpreter: str, channel: int) -> list[str]:
    """It exits in silence if it is another version of Python, or if no message comes."""
    source = (
        "import marshal, sys\n"
        f"sent = open({channel}, 'rb', 0, closefd=False).readall()\n"
        f"if sent and sys.hexversion == {sys.hexversion}:\n"
        "    code, plan = marshal.loads(sent)\n"
        f"    type(lambda: 0)(code, globals())({channel}, plan)"
    )
    return [interpreter, "-I", "-S", "-c", source]
