"""Who starts next. This is arithmetic only: it has no lock, no thread and no job."""

import bisect
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Generic, NamedTuple, TypeVar

from .. import Quantity

MAX_PASSES = 16  # After being overtaken this often, a task has its resources reserved.
LOOKAHEAD = 32  # Different demands considered per line, so that a long queue costs no more.

IN_TURN = "its turn: older tasks come first"

_T = TypeVar("_T")
_MILLI = Quantity("1m")
_by_age = attrgetter("serial")


class Pool:
    """One resource of the node or of a quota, counted in thousandths."""

    __slots__ = ("_size", "free", "title", "total")

    def __init__(self, title: str, total: Quantity) -> None:
        self.title, self.total = title, total
        rounded_up = total.milli_value
        self.free = self._size = rounded_up - (_MILLI * rounded_up > total)

    @property
    def used(self) -> Quantity:
        return self.in_own_units(self._size - self.free)

    def in_own_units(self, thousandths: int) -> Quantity:
        # A sum prints as its left operand does: in Mi, if the total does.
        return self.total + (_MILLI * thousandths - self.total)


class Demand(NamedTuple):
    quota: tuple[tuple[Pool, int], ...]
    node: tuple[tuple[Pool, int], ...]

    def shortage(self) -> str | None:
        """What is lacking for it now, in words."""
        for amounts in self:
            if short := [(pool, amount) for pool, amount in amounts if amount > pool.free]:
                return "; ".join(
                    f"{pool.title}: needs {pool.in_own_units(amount)}, "
                    f"with {pool.used} of {pool.total} in use"
                    for pool, amount in short
                )
        return None


class Ticket(Generic[_T]):
    __slots__ = ("demand", "holder", "line", "passes", "serial")

    def __init__(self, holder: _T, demand: Demand, line: "_Line[_T]", serial: int) -> None:
        self.holder, self.demand, self.line, self.serial = holder, demand, line, serial
        self.passes = 0


class _Line(Generic[_T]):
    """Those who wait under one quota. Of equal demands, only the oldest needs checking."""

    def __init__(self) -> None:
        self.heads: list[Ticket[_T]] = []  # By age.
        self._alike: dict[Demand, OrderedDict[Ticket[_T], None]] = {}

    def add(self, ticket: Ticket[_T]) -> None:
        if ticket.demand not in self._alike:
            self._alike[ticket.demand] = OrderedDict()
            self.heads.append(ticket)
        self._alike[ticket.demand][ticket] = None

    def remove(self, ticket: Ticket[_T]) -> None:
        alike = self._alike[ticket.demand]
        was_head = next(iter(alike)) is ticket
        del alike[ticket]
        if was_head:
            del self.heads[bisect.bisect_left(self.heads, ticket.serial, key=_by_age)]
            if alike:
                bisect.insort(self.heads, next(iter(alike)), key=_by_age)
            else:
                del self._alike[ticket.demand]


class Admission(Generic[_T]):
    """The oldest ticket that fits goes first, and none is passed for ever."""

    def __init__(self) -> None:
        self._serials = itertools.count()
        # A line for each quota, so that a team at its ceiling cannot hide the others' tasks.
        self._lines: dict[str | None, _Line[_T]] = {}

    def enqueue(self, holder: _T, demand: Demand, quota: str | None) -> Ticket[_T]:
        if quota not in self._lines:
            self._lines[quota] = _Line()
        ticket = Ticket(holder, demand, self._lines[quota], next(self._serials))
        ticket.line.add(ticket)
        return ticket

    def withdraw(self, ticket: Ticket[_T]) -> None:
        ticket.line.remove(ticket)

    def release(self, ticket: Ticket[_T]) -> None:
        for pool, amount in ticket.demand.quota + ticket.demand.node:
            pool.free += amount

    def admit(self, may_start: Callable[[], bool] = lambda: True) -> Iterator[_T]:
        """Take what they asked for on behalf of all who can start now.

        ``may_start`` is asked each time that one fits, and can hold all of them back.
        """
        while ticket := self._choose(may_start):
            ticket.line.remove(ticket)
            for pool, amount in ticket.demand.quota + ticket.demand.node:
                pool.free -= amount
            yield ticket.holder

    def _choose(self, may_start: Callable[[], bool]) -> Ticket[_T] | None:
        heads = [ticket for line in self._lines.values() for ticket in line.heads[:LOOKAHEAD]]
        heads.sort(key=_by_age)
        kept: dict[Pool, int] = {}
        for place, ticket in enumerate(heads):
            quota, node = ticket.demand
            is_within_quota = _fits(quota, kept)
            if is_within_quota and _fits(node, kept):
                if not may_start():
                    return None
                for passed in heads[:place]:
                    passed.passes += 1
                return ticket
            if ticket.passes >= MAX_PASSES:
                # Until its quota has room, keeping the node idle for it would help nobody.
                for pool, amount in quota + node if is_within_quota else quota:
                    kept[pool] = max(amount, kept.get(pool, 0))
        return None


def _fits(amounts: tuple[tuple[Pool, int], ...], kept: dict[Pool, int]) -> bool:
    return all(amount + kept.get(pool, 0) <= pool.free for pool, amount in amounts)
