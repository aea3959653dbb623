"""``JobState``: the one owner of a job's lock, kernel group, limits and events.

Every change runs as a shielded step, under the lock. A read takes no lock. Nested jobs share one.
"""

from __future__ import annotations

import contextlib
import errno
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from subprocess import Popen
from typing import Any, NoReturn, TypeVar

from .._kernel import system
from .._kernel.common import attempts
from .._kernel.protocol import Group
from .._runtime.locks import after_fork, no_fork
from .._runtime.steps import current_step, shielded
from .._values.records import Limits, MemoryUsage
from .dispatcher import dispatcher
from .events import Listener, Tracker
from .graceful_stop import Grace
from .guards import stop_if_exiting, warn_unenforced
from .limits import Limiter
from .settings import NewGroup, Role, Settings
from .verdict import Outcome

T = TypeVar("T")

KILL_SECONDS = 10  # How long kill() and close() wait for the tree to go.
_BRIEF_SECONDS = 0.02  # How long one job may hold up the thread that serves them all.
_REMEMBER_SECONDS = 1

_states: weakref.WeakSet[JobState] = weakref.WeakSet()


class _Family:
    """What a job shares with those nested in it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.asked: set[int] = set()  # Processes that have been asked to leave.
        self.tidied = time.monotonic()


class JobState:
    @classmethod
    def create(
        cls, settings: Settings, parent: JobState | None, attach: Callable[[JobState], None]
    ) -> None:
        """Call in a step. Once ``attach`` has been given the state, it is the caller's to close."""

        def create() -> None:
            if parent and parent.closed:
                raise ValueError("the parent job is closed")
            wanted = NewGroup(
                name=settings.name,
                parent=parent._group if parent else None,
                best_effort=settings.best_effort,
                has_grace=settings.grace > 0 or bool(parent and parent._has_grace()),
                allow_breakaway=settings.allow_breakaway,
            )
            attach(state := cls(system.create_group(wanted), Role.OWNER, settings, parent))
            dispatcher().add(state._group.key, state._attend)
            state._group.controls.set_oom_kill(settings.kill_on_oom)

        if parent is None:
            create()
        else:
            parent._when_up_to_date(create)

    @classmethod
    def open(cls, name: str) -> JobState:
        return cls(system.open_group(name), Role.OPENED, Settings(name=name), None)

    def __init__(self, group: Group, role: Role, settings: Settings, parent: JobState | None):
        self.role = role
        self.closed = False
        self.grace = settings.grace
        self.meter_source = group.meter_source
        self.mechanism = group.mechanism
        self.before_release: Callable[[], Callable[[], None] | None] = lambda: (
            None
        )  # A weak method.
        self._group = group
        self._parent = parent
        self._children: dict[JobState, None] = {}
        self._family: _Family = parent._family if parent else _Family()
        self._limiter = Limiter(group.controls, settings.best_effort)
        self._tracker = Tracker(group, used=role is Role.OPENED)
        self._pid = os.getpid()
        self._oom_is_fatal = settings.kill_on_oom
        self._owes_oom_kill = False
        self._slot: RunSlot | None = None
        self._commands: set[int] = set()  # Those that were started or assigned, nested jobs' too.
        self._graces: list[Grace] = []
        if parent:
            parent._children[self] = None
        with no_fork:
            _states.add(self)

    @property
    def _lock(self) -> threading.RLock:
        return self._family.lock

    def _lineage(self) -> list[JobState]:
        """The jobs around this one, outermost first, and then itself."""
        return [*self._parent._lineage(), self] if self._parent else [self]

    def _subtree(self) -> list[JobState]:
        """This job and those inside it, parents first."""
        return [self, *(state for child in self._children.copy() for state in child._subtree())]

    def _has_grace(self) -> bool:
        return any(state.grace for state in self._lineage())

    def check_open(self) -> None:
        if self.closed:
            stop_if_exiting()
            _closed()

    def is_from_before_a_fork(self) -> bool:
        """A child can drop its jobs before the fork hooks have run, or never run the hooks."""
        return self._pid != os.getpid()

    def read(self, query: Callable[[Group], T]) -> T:
        self.check_open()
        try:
            answer = query(self._group)
        except OSError:
            self.check_open()
            raise
        self.check_open()  # Or the answer may be about whatever has its handle now.
        return answer

    @property
    def unenforced(self) -> frozenset[str]:
        return self._limiter.unenforced | self._group.lacks - {"cpu_timeout"}

    def limits(self) -> Limits:
        return self._change(self._limiter.read)  # A kill lifts some of them for a moment.

    def oom_events(self) -> int | None:
        return self._when_up_to_date(self._count_ooms)

    def _count_ooms(self) -> int | None:
        return self._tracker.oom_events if self._group.has_reports else None

    def repair(self) -> None:
        self._change(lambda: None)

    def limit(self, change: Callable[[Limiter], None]) -> None:
        def apply() -> list[str]:
            self._limiter.warnings = []
            change(self._limiter)
            for state in self._subtree()[1:]:
                state._limiter.follow_parent()
            return self._limiter.warnings

        for message in self._change(apply):
            warn_unenforced(message)

    def assign(self, pid: int, children: bool) -> list[OSError]:
        """Returns why each descendant that stayed outside did so."""
        is_caller = pid == os.getpid()

        def assign() -> list[OSError]:
            self._check_not_suspended()
            refusals = self._group.assign(pid, children and not is_caller)
            self._note_member(pid)
            if is_caller and self.role is not Role.OPENED:
                self._group.controls.set_oom_kill(False)
                self._let_go(Role.HOLDS_CALLER)
            return refusals

        return self._change(assign)

    def spawn(self, args: object, options: dict[str, Any]) -> Popen[Any]:
        def guard(change: Callable[[], T], *, starts: bool = False) -> T:
            def change_and_note() -> T:
                self._check_not_suspended()
                answer = change()
                if starts and answer:
                    self._note_member(answer.pid)  # type: ignore[attr-defined]
                return answer

            return self._change(change_and_note)

        return self._group.spawn(args, options, guard)

    def _check_not_suspended(self) -> None:
        if self._group.is_suspended():
            raise RuntimeError(
                "the job is suspended, so it cannot take a process. Resume it first."
            )

    def warn_of_escape(self, process: Popen[Any]) -> None:
        if risk := self._group.escape_risk(process):
            warn_unenforced(risk)

    def listen(self, listener: Listener) -> None:
        def add() -> None:
            dispatcher().add(self._group.key, self._attend)
            self._tracker.add(listener)
            dispatcher().watch(self._group.key)

        self._change(add)

    def unlisten(self, listener: Listener) -> None:
        self._tracker.listeners.pop(listener, None)

    def detach(self) -> None:
        def detach() -> str | None:
            return self._let_go(Role.DETACHED) if self.role is Role.OWNER else None

        if risk := self._change(detach):
            warn_unenforced(risk)

    def send_signal(self, number: int) -> None:
        self._change(lambda: self._group.send_signal(self._others(), number))

    def suspend(self) -> None:
        def suspend() -> None:
            if os.getpid() in self._group.pids():
                raise RuntimeError("this process is in the job, and could never resume it")
            self._group.suspend()

        self._change(suspend)

    def resume(self) -> None:
        self._change(self._group.resume)

    def kill(self) -> None:
        _raise_for(self._change(self._kill))

    def _kill(self) -> list[int]:
        survivors = self._end_tree("killed")
        for state in self._subtree():
            state._handle_events(0)
        return survivors

    def terminate(self, seconds: float, already_asked: Iterable[int] = ()) -> bool:
        """Call in a step. Returns whether the tree left in time."""

        def begin() -> Grace:
            self._family.asked.update(already_asked)
            return self._begin_grace(seconds, "killed")

        grace = self._change(begin)
        _wait_out([(self, grace)])
        with self._lock:
            if grace in self._graces:  # Or the tree has been ended, and this is a later one.
                self._graces.remove(grace)
                if not (self.closed or (grace.tree_left and seconds)):
                    _raise_for(self._change(self._kill))
        return grace.tree_left

    def _begin_grace(self, seconds: float, cause: str) -> Grace:
        """Needs the lock."""
        commands = self._group.roots() if self.role is Role.OPENED and seconds else self._commands
        if seconds:
            self._resume_all()
        if self._group.is_suspended():  # With a job around it, so it could not use the time.
            seconds = 0
        self._graces.append(grace := Grace(seconds, set(commands)))
        self._note_cause(cause)
        self._advance(grace)
        return grace

    def _resume_all(self) -> None:
        for state in self._subtree():
            if not state.closed and state._group.is_suspended():
                state._group.resume()

    def _advance(self, grace: Grace) -> bool:
        """Ask whoever is due to leave. Returns whether the grace goes on."""
        with self._lock:
            if self.closed or grace.is_over:
                return False
            members = set(self._others())
            is_renewed = members and grace.members and members.isdisjoint(grace.members)
            if is_renewed and self._runs_elsewhere():
                members = set()  # The tree has left, and the job's owner has begun another run.
            if due := grace.due(members) - self._family.asked:
                self._family.asked.update(self._group.ask_to_leave(sorted(due)))
            return not grace.is_over

    def _runs_elsewhere(self) -> bool:
        if self._slot or self.role is not Role.OPENED:
            return False
        with contextlib.suppress(OSError):  # Its owner has just removed it.
            if not self._group.begin_run():
                return True
            self._group.end_run()
        return False

    def close(self) -> None:
        shielded(self._close_with_children)

    def _close_with_children(self) -> None:
        with contextlib.suppress(OSError):  # Nothing here is worth a job left open.
            if not self.closed:
                dispatcher().flush()
            with self._lock:
                owned = [s for s in self._subtree() if s.role is Role.OWNER and not s.closed]
                if self.role is Role.OWNER and any(state.grace for state in owned):
                    self._resume_all()
                graces = [(s, s._begin_grace(s.grace, "killed")) for s in owned if s.grace]
            _wait_out(graces)
        with contextlib.ExitStack() as afterwards, self._lock, contextlib.ExitStack() as each:
            for state in self._subtree():
                afterwards.callback(dispatcher().remove, state._group.key)
                if not state.closed:
                    each.callback(state._close)  # The innermost first.

    def _close(self) -> None:
        with contextlib.suppress(OSError):
            self._handle_events(0)
        with contextlib.suppress(OSError):
            self._group.repair()
        survivors: list[int] = []
        emptied = False
        try:
            if self.role is Role.OWNER or self._slot:
                with contextlib.suppress(OSError):  # Closing the group tries again.
                    survivors = self._end_tree("killed")
            if self._slot:
                self._slot._measure()  # The figures go with the group.
            if self.role is Role.HOLDS_CALLER:
                self._limiter.lift()
        finally:
            self.closed = True
            if disconnect_meter := self.before_release():
                disconnect_meter()
            if self._parent:
                self._parent._children.pop(self, None)
            try:
                survivors = self._group.close(0 if survivors else KILL_SECONDS)
                emptied = self.role is Role.OWNER and not survivors
            finally:
                self._tracker.close(emptied=emptied)
        _raise_for(survivors)

    def _end_tree(self, cause: str | None, timeout: float = KILL_SECONDS) -> list[int]:
        """Every kill comes through here. ``cause`` is for the verdict. Returns the survivors."""
        if cause:
            self._note_cause(cause)
        for state in self._subtree():
            while state._graces:
                grace = state._graces.pop()
                grace.tree_left |= not (grace.is_over or state._others())
                grace.is_over = True
        with self._exclusive(timeout):
            return self._group.kill(timeout)

    def _note_cause(self, cause: str) -> None:
        for state in self._subtree():
            if state._slot and state is self:
                state._slot._causes.append(cause)
            elif state._slot:
                state._slot._causes.append("oom" if cause == "oom" else "killed")
                if cause == "oom":
                    state._slot._enclosing_limit = self._group.controls.memory()

    @contextlib.contextmanager
    def _exclusive(self, timeout: float) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for state in self._lineage():
                stack.enter_context(state._group.exclusive(timeout))
            yield

    def _let_go(self, role: Role) -> str | None:
        """Returns why the members may still end with this process."""
        risk = self._group.detach() if self.role is Role.OWNER else None
        self.role, self._oom_is_fatal = role, False
        return risk

    def _others(self) -> list[int]:
        """The members, less the caller."""
        return [pid for pid in self._group.pids() if pid != os.getpid()]

    def _note_member(self, pid: int) -> None:
        self._family.asked.discard(pid)
        # A pid can be used again, but not soon.
        if time.monotonic() - self._family.tidied > _REMEMBER_SECONDS:
            with contextlib.suppress(OSError):
                self._forget_the_gone()
        for state in self._lineage():
            state._commands.add(pid)
            state._tracker.note_member()
            if state._tracker.listeners:
                dispatcher().watch(state._group.key)
            state._plan_next_check()

    def _forget_the_gone(self) -> None:
        root = self._lineage()[0]
        members, self._family.tidied = root._group.pids(), time.monotonic()
        self._family.asked.intersection_update(members)
        for state in root._subtree():
            state._commands.intersection_update(members)

    def _plan_next_check(self) -> None:
        if (delay := self._group.next_check()) is not None:
            dispatcher().remind(self._group.key, delay)

    def _when_up_to_date(self, step: Callable[[], T]) -> T:
        """Take the locks, and handle pending kernel events first."""

        def locked() -> T:
            if not self.closed:
                dispatcher().flush()  # Not under the lock, for which the thread may be waiting.
            with self._lock:
                if self.closed:
                    return step()
                self._group.repair()
                with self._exclusive(KILL_SECONDS):
                    for state in self._lineage():
                        state._handle_events(KILL_SECONDS)
                    return step()

        return shielded(locked)

    def _change(self, change: Callable[[], T]) -> T:
        try:
            return self._when_up_to_date(lambda: _closed() if self.closed else change())
        except ValueError:
            if self.closed:
                stop_if_exiting()
            raise

    def _attend(self) -> bool:
        if not self._lock.acquire(timeout=_BRIEF_SECONDS):
            return False
        try:
            if not self._tracker.listeners:
                dispatcher().unwatch(self._group.key)
            return self.closed or self._handle_events(_BRIEF_SECONDS)
        finally:
            self._lock.release()

    def _handle_events(self, timeout: float) -> bool:
        """False means that this should be called again soon."""
        # Members before reports, so that what emptied the job is announced before "empty" is.
        members = self._group.pids() if self._tracker.listeners else []
        # A run checks for an OOM when its command dies. Outside a run we must hear of one at once,
        # or we might later kill processes that another handle has started since.
        promptly = self._oom_is_fatal and self._slot is None
        self._owes_oom_kill |= self._tracker.take_reports(promptly=promptly)
        self._plan_next_check()
        # A forked child hears late of old OOMs, so it acts on them only for a run of its own.
        is_in_charge = self.role is Role.OWNER or self._slot is not None
        if self._owes_oom_kill and self._oom_is_fatal and is_in_charge:
            members = self._end_tree("oom", timeout)
            if members:
                return False
        self._owes_oom_kill = False
        return self._tracker.follow(members)

    def _disown(self) -> None:
        self._family.lock = threading.RLock()  # Its holder did not come along.
        self.role, self._slot, self._pid = Role.OPENED, None, os.getpid()
        self._tracker.listeners, self._owes_oom_kill, self._graces = {}, False, []
        if not self.closed:
            self._group.disown()


class RunSlot:
    """All that a run may do to its job. A job has room for one run at a time."""

    def __init__(self, state: JobState, cpu_seconds: Callable[[], float]) -> None:
        self._state, self._read_cpu = state, cpu_seconds
        self._causes: list[str] = []
        self._process: Popen[Any] | None = None
        self._grace: Grace | None = None
        self._interruptions = 0
        self.is_stopping = False
        self._ooms_before = self._enclosing_ooms_before = 0
        self._enclosing_limit: int | None = None
        self._oom_is_fatal = False
        self._cpu_before = 0.0
        self._cpu_used: float | None = None
        self._memory: MemoryUsage | None = None

    def start(self, args: object, options: dict[str, Any]) -> Popen[Any]:
        state = self._state

        def take_slot() -> None:
            if self.is_stopping:
                raise InterruptedError("the run was cancelled before it began")
            state._check_not_suspended()
            others = state._others()
            if others or state._slot or not state._group.begin_run():
                holds = f"holds {', '.join(map(str, others))}" if others else "is running one"
                raise RuntimeError(
                    f"run() needs an empty job, and this one {holds}. Use popen() to add a "
                    "command to a job that is in use, or give each run a job of its own."
                )
            state._slot = self
            dispatcher().add(state._group.key, state._attend)  # An opened job may have none yet.
            self._ooms_before, self._cpu_before = state._tracker.oom_events, self._read_cpu()
            self._enclosing_ooms_before = state._group.enclosing_ooms()[0]
            self._oom_is_fatal = state._oom_is_fatal

        try:
            state._change(take_slot)
            self._process = state.spawn(args, options)
        except BaseException:
            with state._lock:
                if state._slot is self and not state.closed:
                    with contextlib.suppress(OSError):  # A forked command may have got somewhere.
                        state._end_tree(None)
                self._give_back()
            raise
        if self._causes:  # It was stopped while it was starting, perhaps before it had joined.
            self._kill(self._causes[0])
        return self._process

    def _give_back(self) -> None:
        if self._state._slot is self:
            self._state._slot = None
            self._state._group.end_run()
            dispatcher().remind(self._state._group.key, 0)  # To hear of OOMs promptly again.

    def warn_of_escape(self) -> None:
        if self._process:
            self._state.warn_of_escape(self._process)

    @property
    def can_time_cpu(self) -> bool:
        return "cpu_timeout" not in self._state._group.lacks

    def cpu_seconds(self) -> float | None:
        with contextlib.suppress(ValueError, OSError):  # Closed, or removed from outside.
            self._cpu_used = self._read_cpu() - self._cpu_before
        return self._cpu_used

    def stop(self, cause: str) -> None:
        """Begin the grace, or with none end the tree, or keep the command from starting."""
        state = self._state
        with state._lock, contextlib.suppress(OSError):  # finish() tries again, and reports it.
            was_stopping, self.is_stopping = self.is_stopping, True
            if not state.grace:
                self._kill(cause)
            elif state._slot is self and not (state.closed or was_stopping):
                self._grace = state._begin_grace(state.grace, cause)

    def interrupt(self) -> None:
        """From another step. A second Ctrl+C cuts the grace short."""
        self._interruptions += 1
        self.stop("killed") if self._interruptions == 1 else self._kill("killed")

    def _kill(self, cause: str) -> None:
        state = self._state
        with state._lock, contextlib.suppress(OSError):
            if state._slot is self and not state.closed:
                state._end_tree(cause)

    def is_worth_waiting(self, last_moment: float) -> bool:
        """For members to leave: until ``last_moment``, or while anyone's grace lasts."""
        state = self._state
        with state._lock, contextlib.suppress(OSError):
            if self._grace:
                return state._advance(self._grace)
            if state.closed or not state._others():
                return False
            if any(not grace.is_over for each in state._lineage() for grace in each._graces):
                return True
            return not self._causes and time.monotonic() < last_moment
        return False

    def finish(self) -> Outcome:
        """End what is left of the tree, and hand the job back."""
        state, process = self._state, self._process
        assert process is not None
        leftovers: list[int] = []
        with contextlib.suppress(OSError):  # Nothing that only informs may cost the result.
            state.oom_events()
        with state._lock:
            try:
                if not state.closed:
                    with contextlib.suppress(OSError):
                        leftovers = [] if self._causes else state._others()
                    _raise_for(state._end_tree(None))
                    self._measure()
            finally:
                self._give_back()
                process.kill()  # In case someone has moved it out of the job.
            ooms = state._count_ooms()
        return Outcome(
            returncode=process.wait(),
            causes=tuple(self._causes),
            oom_events=None if ooms is None else ooms - self._ooms_before,
            enclosing_limit=self._enclosing_limit,
            oom_is_fatal=self._oom_is_fatal,
            leftover_pids=[pid for pid in leftovers if pid != process.pid],
            cpu_seconds=self._cpu_used,
            memory=self._memory,
            unenforced=state.unenforced,
        )

    def _measure(self) -> None:
        self.cpu_seconds()
        with contextlib.suppress(OSError):
            self._memory = self._state._group.query_memory()
            count, limit = self._state._group.enclosing_ooms()
            if count > self._enclosing_ooms_before:
                self._enclosing_limit = limit


def _wait_out(graces: list[tuple[JobState, Grace]]) -> None:
    """A caller that is interrupted meanwhile wants the tree gone now."""
    step = current_step()
    for _ in attempts(float("inf")):
        going_on = [state._advance(grace) for state, grace in graces]
        if not any(going_on) or (step and step.abandoned):
            return


def _closed() -> NoReturn:
    raise ValueError("the job is closed")


def _raise_for(survivors: list[int]) -> None:
    if survivors:
        raise TimeoutError(
            errno.ETIMEDOUT,
            f"these processes were still in the job {KILL_SECONDS} seconds after it was "
            f"killed: {', '.join(map(str, survivors))}",
        )


@after_fork
def _disown_all() -> None:
    for state in list(_states):
        state._disown()
