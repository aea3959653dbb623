"""What the new interpreter of a ``call`` runs.

It is loaded without the rest of jobctl, and without ``typing``, so that a call starts quickly.
The file holds a request, and is then overwritten with the answer: a mark, and two pickles.
"""

import os
import pickle
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

RETURNED, RAISED = b"R", b"X"  # Written last of all, so that half an answer has neither.


def main(handle: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        handle = msvcrt.open_osfhandle(handle, os.O_RDWR)
    file = open(handle, "r+b")  # noqa: SIM115  # A fork of the function must not flush it.
    file.seek(1)
    places: dict[int, int] = {}  # Of the caller's own classes, by their id here.

    def attempt(base: "Any", value: object, text: str | None) -> None:
        class Pickler(base):  # type: ignore[misc]
            def persistent_id(self, value: object) -> int | None:
                return places.get(id(value))

        file.seek(1)
        file.truncate()
        pickle.dump(text, file)
        (Pickler if places else base)(file, 5).dump(value)

    def write(value: object, text: str | None) -> None:
        try:
            attempt(pickle.Pickler, value, text)
        except Exception as error:
            try:
                import cloudpickle
            except ImportError:
                raise error from None
            attempt(cloudpickle.CloudPickler, value, text)

    def read() -> "Any":
        sys.path[:] = pickle.load(file)
        try:
            unpickler = pickle.Unpickler(file)
            return unpickler.load(), unpickler.load()
        except MemoryError:
            raise
        except Exception as error:
            reason = f"the function or an argument cannot be unpickled: {error!r}"
            raise pickle.UnpicklingError(reason) from error

    def describe(error: BaseException) -> str:
        import traceback

        frames = error.__traceback__ and error.__traceback__.tb_next  # Less this function's own.
        return "".join(traceback.format_exception(type(error), error, frames))

    os.set_inheritable(file.fileno(), False)
    pid, mark = os.getpid(), RETURNED
    try:
        (function, args), classes = read()
        places.update((id(each), place) for place, each in enumerate(classes))
        outcome, text = function(*args), None
    except BaseException as error:
        outcome, text, mark = error, describe(error), RAISED
    if os.getpid() != pid:  # The function has forked, and this copy has returned too.
        os._exit(0)
    try:
        write(outcome, text)
    except MemoryError:
        raise
    except Exception as error:
        what = "result" if text is None else "exception"
        reason = f"the function's {what}, a {type(outcome).__name__}, cannot be pickled: {error}"
        write(pickle.PicklingError(reason), text or "")
        mark = RAISED
    file.seek(0)
    file.write(mark)
    file.close()
    sys.exit(mark != RETURNED)
