"""What a job is made with, and whose it is."""

from __future__ import annotations

import enum

from .._kernel.protocol import Group
from .._values.records import Record


class Role(enum.Enum):
    OWNER = "it made the job, and closing it ends the tree"
    DETACHED = "it made the job, and has let the tree go"
    HOLDS_CALLER = "it made the job and this process joined it, so closing it lifts the limits"
    OPENED = "someone else made the job"


class Settings(Record):
    """What a job is made with, besides its limits."""

    name: str | None = None
    grace: float = 0
    kill_on_oom: bool = False
    best_effort: bool = False
    allow_breakaway: bool = False


class NewGroup(Record):
    """The part of them that a kernel needs."""

    name: str | None
    parent: Group | None
    best_effort: bool
    has_grace: bool
    allow_breakaway: bool
