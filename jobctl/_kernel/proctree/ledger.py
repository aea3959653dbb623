"""A tree's CPU time, from readings of its live processes alone. Pure arithmetic.

When a process is waited for, its time moves to its parent's figure for children. When it is not,
or its parent is outside the tree, its time would vanish. The ledger keeps what would.
"""

from __future__ import annotations

from collections import Counter

# A process's parent, its own seconds, and those of the children that it has waited for.
Reading = tuple[int, float, float]


class Ledger:
    def __init__(self) -> None:
        self.total = 0.0
        self._kept = 0.0
        self._last: dict[int, Reading] = {}
        self._commands: dict[int, float] = {}  # What has been kept for each, until wait4 tells.

    def expect(self, pid: int) -> None:
        """``update`` will be given this process's exact total, once it has gone."""
        self._commands[pid] = 0

    def leave_out(self, reading: Reading) -> None:
        """What a process had used before it joined."""
        self._kept -= reading[1] + reading[2]

    def update(self, now: dict[int, Reading], exact: dict[int, float]) -> None:
        last, gone = self._last, self._last.keys() - now.keys()
        owed: dict[int, float] = Counter()  # type: ignore[assignment]
        for pid in gone:
            heir = pid
            while last[heir][0] in gone:
                heir = last[heir][0]
            parent = last[heir][0]
            owed[parent if parent in now and parent in last else heir] += sum(last[pid][1:])
        for heir, seconds in owed.items():
            inherited = now[heir][2] - last[heir][2] if heir in now else 0
            self._kept += max(seconds - inherited, 0)
            if heir in self._commands and heir in gone:
                self._commands[heir] = seconds
        for pid, seconds in exact.items():
            self._kept += max(seconds - self._commands.pop(pid, 0), 0)
        self._last = now
        self.total = max(
            self.total, self._kept + sum(own + waited for _, own, waited in now.values())
        )
