"""The files that the hot path reads: kept open, each with a format for ``sscanf``."""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import sys

assert sys.platform == "linux"

from collections.abc import Callable

from ..._values import accounting
from ..._values.accounting import Layout
from ..posix import files
from ..posix.descriptors import Descriptor

# A file's path, and for each key in it the number of a sample that it fills. A file that holds
# a bare number has the key "".
Source = tuple[str, dict[str, int]]

MOST_NUMBERS = 5
THROTTLING = {"nr_periods": accounting.PERIODS, "nr_throttled": accounting.THROTTLED_PERIODS}


class Counter:
    """One file. They form a chain, since looping over a list would allocate an iterator."""

    __slots__ = ("count", "descriptor", "format", "is_for_swap", "next", "path", "targets")

    def __init__(self, path: str, wanted: dict[str, int]) -> None:
        self.path = path
        self.descriptor = Descriptor(os.open(path, os.O_RDONLY))
        text = files.named(os.pread, self.descriptor.number, accounting.TEXT_SIZE, 0).decode()
        self.format, found = format_for(keys_in(text), tuple(wanted))
        self.count = len(found)
        self.targets = (*(wanted[key] for key in found), *[0] * (MOST_NUMBERS - self.count))
        self.is_for_swap = accounting.SWAP_CACHED in wanted.values()
        self.next: Counter | None = None


def keys_in(text: str) -> tuple[str, ...]:
    return tuple(line.rpartition(" ")[0] for line in text.split("\n")[:-1])


@functools.cache
def format_for(keys: tuple[str, ...], wanted: tuple[str, ...]) -> tuple[object, list[str]]:
    """Kernels differ in which lines they have, so the format follows the file itself."""
    found = [key for key in keys if key in wanted]
    needed = keys[: keys.index(found[-1]) + 1] if found else ()
    text = " ".join(f"{key} %{'' if key in wanted else '*'}llu" for key in needed)
    return ctypes.c_char_p.from_param(text.encode()), found


class Chain:
    __slots__ = ("first", "layout")

    def __init__(self, counters: list[Counter], units: dict[str, int]) -> None:
        used = [counter for counter in counters if counter.count]
        for counter, following in itertools.pairwise(used):
            counter.next = following
        self.first: Counter | None = next(iter(used), None)
        filled = (target for counter in used for target in counter.targets[: counter.count])
        self.layout = Layout(*filled, **units)  # type: ignore[arg-type]


class Counters:
    """Those of one job. Its memory's are opened only if someone asks for them."""

    def __init__(self, memory: Callable[[], list[Source]], units: dict[str, int]) -> None:
        self._memory_sources, self._units = memory, units
        self._all: list[Counter] = []
        self.wants_memory = False
        self.memory: Chain | None = None

    def open(self, cpu: list[Source]) -> None:
        for source in cpu:
            self._all.append(Counter(*source))
        self.cpu = Chain(self._all, self._units)

    @property
    def descriptors(self) -> list[Descriptor]:
        return [counter.descriptor for counter in self._all]

    def repair(self, check_is_there: Callable[[], object]) -> None:
        for counter in self._all:
            if not counter.descriptor.is_open():
                check_is_there()
                counter.descriptor.replace(os.open(counter.path, os.O_RDONLY))
        if self.wants_memory and self.memory is None:
            counters = [Counter(*source) for source in self._memory_sources()]
            self._all += counters
            self.memory = Chain(counters, self._units)
            self.memory.layout.filled |= self.cpu.layout.filled

    def close(self) -> None:
        for descriptor in self.descriptors:
            descriptor.close()
