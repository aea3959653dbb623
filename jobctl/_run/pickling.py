"""Pickling a call, with cloudpickle if it is there and is needed.

cloudpickle sends a class of a script or a cell by value. If it came back the same way, loading it
would overwrite the caller's own class. So a call lists those classes, and its answer refers to
each by its place in the list.
"""

import pickle
import sys
import weakref
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import IO, Any

_PROTOCOL = 5
_ADVICE = (
    " Without cloudpickle, a function or class must be importable from a module. For one from a "
    "script or a cell, or a lambda, run `pip install cloudpickle` (the `notebook` extra)."
)


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        # pickle would store its name, and the new interpreter has another __main__.
        if isinstance(value, type | FunctionType) and value.__module__ == "__main__":
            raise pickle.PicklingError(f"{value.__qualname__} is defined in __main__")
        return NotImplemented


class _Discard:
    def write(self, data: object) -> None:
        pass


class _Piece:
    """Bytes that are held once, however many waiting calls have them: a sweep's data, say."""

    def __init__(self, data: bytes) -> None:
        self.data = data


_held: weakref.WeakValueDictionary[bytes, _Piece] = weakref.WeakValueDictionary()


class _Pieces(list[_Piece]):
    """A file for a pickler, which writes each large value as a piece of its own."""

    def write(self, data: Any) -> None:
        # A Fortran-ordered array must keep its order, which bytes() would change.
        copy = bytes(data.raw() if isinstance(data, pickle.PickleBuffer) else data)
        self.append(_held.setdefault(copy, _Piece(copy)))


class PickledCall:
    """A call as it is now, which ``jobctl.call`` takes later in place of a function."""

    def __init__(self, function: Callable[..., object], args: Sequence[object]) -> None:
        self.__qualname__ = name_of(function)
        self.pieces = _Pieces()
        self.classes = _dump(function, args, self.pieces, self.pieces.clear)


def name_of(function: object) -> str:
    return getattr(function, "__qualname__", None) or type(function).__name__


def dump_call(function: object, args: Sequence[object], file: IO[bytes]) -> list[type]:
    """Returns the classes that were sent by value."""
    if isinstance(function, PickledCall):
        file.writelines(piece.data for piece in function.pieces)
        return function.classes
    start = file.tell()
    return _dump(function, args, file, lambda: file.truncate(file.seek(start)))


def load_answer(file: IO[bytes], classes: list[type]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> type:
            return classes[place]

    return Unpickler(file).load()


def _dump(
    function: object, args: Sequence[object], file: Any, rewind: Callable[[], object]
) -> list[type]:
    def attempt(base: type[pickle.Pickler]) -> list[type] | Exception:
        rewind()
        return _attempt(base, (function, args), file)

    # A program that has imported it may have told it to send some modules by value.
    base = ("cloudpickle" in sys.modules and _cloud_pickler()) or _PlainPickler
    outcome = attempt(base)
    if isinstance(outcome, Exception) and base is _PlainPickler and (cloud := _cloud_pickler()):
        outcome = attempt(base := cloud)
    if not isinstance(outcome, Exception):
        return outcome
    parts = {"the function": function}
    parts |= {f"argument {n}, a {type(arg).__name__},": arg for n, arg in enumerate(args, 1)}
    for name, part in parts.items():
        if isinstance(_attempt(base, part, _Discard()), Exception):
            advice = _ADVICE if base is _PlainPickler else ""
            raise pickle.PicklingError(f"{name} cannot be pickled: {outcome}.{advice}") from outcome
    raise outcome  # The file is at fault: the disk is full, say.


def _cloud_pickler() -> type[pickle.Pickler] | None:
    try:
        import cloudpickle
    except ImportError:
        return None
    return cloudpickle.CloudPickler  # type: ignore[no-any-return]


def _attempt(base: Any, value: object, file: Any) -> list[type] | Exception:
    classes: list[type] = []

    class Pickler(base):  # type: ignore[misc]
        def reducer_override(self, value: object) -> Any:
            reduced = super().reducer_override(value)
            if isinstance(value, type) and reduced is not NotImplemented:
                classes.append(value)
            return reduced

    try:
        pickler = Pickler(file, _PROTOCOL)
        pickler.dump(value)
        pickler.dump(classes)  # From the pickler's memo, so these are the same classes.
    except Exception as error:
        return error
    return classes
