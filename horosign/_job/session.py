"""One life of the engine, from `init()` to `shutdown()`, and the operations in flight on it."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from horosign import _core, _kernels, _torch
from horosign._errors import HorosignError, MismatchError, NonFiniteError, RankLostError, UsageError
from horosign._job.bootstrap import Group
from horosign._job.settings import Settings

MAX_IN_FLIGHT = 100_000
MAX_NAME_CHARACTERS = 4096
CPU = torch.device("cpu")

# These have the numbers of csrc/engine/outcome.h, and Kind those of request.h.
_ERRORS = (
    HorosignError,
    HorosignError,
    MismatchError,
    NonFiniteError,
    RankLostError,
    RankLostError,
)
_RANK_DIED = 5  # A transfer failed because its peer is gone. A rank that is only silent gives 4.


class Kind(enum.IntEnum):
    ALLREDUCE = 0
    ALLGATHER = 1
    BROADCAST = 2
    ALLTOALL = 3
    REDUCESCATTER = 4
    BARRIER = 5
    JOIN = 6
    CAST = 7
    BALLOT = 8
    VERDICT = 9
    FLUSH = 10
    MEAN = 11


class Members(NamedTuple):
    """The ranks of a process set, as one of them sees it."""

    ranks: tuple[int, ...]
    position: int
    bitmap: bytes
    scope: str = ""  # It follows their operations' names, where another set may have these ranks.

    @classmethod
    def of(cls, ranks: Sequence[int], rank: int, scope: str = "") -> Members:
        bitmap = sum(1 << member for member in ranks).to_bytes(max(ranks) // 8 + 1, "little")
        return cls(tuple(ranks), ranks.index(rank), bitmap, scope)

    @property
    def size(self) -> int:
        return len(self.ranks)


class Label(NamedTuple):
    """The name of one of horosign's own operations, which no user's name can equal."""

    text: str
    counted: bool = False  # Matched by how often it has been used, as unnamed operations are.


Name = str | Label | None
TensorSpec = tuple[int, Sequence[int], int, int]  # Dtype, shape, input and output address.


def _checked(name: object) -> str:
    if not isinstance(name, str) or len(name) > MAX_NAME_CHARACTERS:
        raise ValueError(f"a name must be a string of up to {MAX_NAME_CHARACTERS} characters")
    name.encode()  # Refuses a lone surrogate, with a ValueError.
    return name


def scoped(call: str, name: str | None) -> Label:
    """The user's `name` for a `call` that is built on other collectives, apart from theirs."""
    return Label(call, counted=True) if name is None else Label(f"{call} {_checked(name)!r}")


class Copying(NamedTuple):
    """A result that copies, which are queued on GPUs, have yet to fill."""

    result: Any
    events: Sequence[torch.cuda.Event]


def once_copied(result: object, *devices: torch.device) -> Any:
    """For a `finish` that has queued copies on `devices`, and must not wait for what is ahead."""
    events = [torch.cuda.current_stream(gpu).record_event() for gpu in set(devices) - {CPU}]
    return Copying(result, events) if events else result


@dataclasses.dataclass(slots=True, eq=False, repr=False)
class Pending:
    """An operation in flight. It holds the memory that the engine uses."""

    session: Session
    operation: _core.Operation | None
    key: object
    count: int | None  # Of the uses of `key` before this one. None for a name.
    held: object
    finish: Callable[[_core.Operation], Any] | None
    ended: bool = False
    result: Any = None
    error: Exception | None = None
    copies: Sequence[torch.cuda.Event] = ()

    def poll(self) -> bool:
        self.session.collect()
        return self.ended and all(event.query() for event in self.copies)

    @contextlib.contextmanager
    def polled(self) -> Iterator[None]:
        """Around a loop that polls for it, so that the engine can tell a deadlock."""
        if (operation := self.operation) is None:
            yield
            return
        self.session.engine.note_polling(operation, True)
        try:
            yield
        finally:
            self.session.engine.note_polling(operation, False)

    def wait(self, *, for_any_stream: bool = True) -> Any:
        """The result. One that only the current stream will use need not wait for its copies."""
        if (operation := self.operation) is not None:
            began = time.perf_counter()
            self.session.engine.wait(operation)
            self.session.seconds["blocked"] += time.perf_counter() - began
        self.session.collect()
        if self.error is not None:
            raise self.error
        for event in self.copies:
            if for_any_stream:
                event.synchronize()
            else:
                event.wait()
        return self.result


class Session:
    """An engine, and the operations in flight on it.

    A signal's handler may raise at any bytecode. So work is noted before it is done, can be done
    twice, and is struck off last: the next call finishes what an interrupted one has left.
    """

    def __init__(
        self, group: Group, hosts: list[str], settings: Settings, only: Sequence[int] = ()
    ) -> None:
        """An inner session is of `only` some ranks, which keep their numbers."""
        self.group = group
        self.hosts = hosts
        self.settings = settings
        self.rank = group.rank
        self.everyone = Members.of(only or range(len(hosts)), self.rank)
        self.engine = _core.Engine(
            {"rank": self.rank, "hosts": hosts, "only": only, **dataclasses.asdict(settings)},
            # Here, so that the engines' clocks start together, as a timeline needs.
            group.inner_transport() if only else group.transport(),
            _kernels.kernels(CPU),
        )
        self.inner: Session | None = None  # Of this host's ranks, once they have needed it.
        self.has_host_voters = False  # Whether a host's ranks stand and fall together.
        # Replaced by a finished join(), after which ranks no longer share one history.
        self.epoch = object()
        self.tracing = False
        self.totals: Counter[str] = Counter()  # The part of comm_stats() that Python counts.
        self.discards: Counter[int] = Counter()  # Of asynchronous ballots, by rank.
        self.seconds = {"pack": 0.0, "apply": 0.0, "blocked": 0.0}

        self._lock = threading.RLock()  # Guards the rest.
        self._gpu: torch.device | None = None
        self._in_flight: dict[int, Pending] = {}
        self._starting: Pending | None = None  # Perhaps submitted, and not yet tracked.
        self._done: deque[int] = deque()  # Taken from the engine, and not yet ended here.
        self._names: dict[object, Pending] = {}
        self._counts: dict[object, int] = {}
        self._never_freed: list[object] = []
        self._being_copied: list[tuple[Sequence[torch.cuda.Event], object]] = []
        self._dead: list[int] | None = None

    def device_for(self, device: torch.device) -> torch.device:
        """Where the engine works on a tensor of `device`: the CPU, or the first GPU that it saw."""
        if device == CPU:
            return device
        _kernels.kernels(device)  # Refuses a device that cannot be served.
        with self._lock:
            self._gpu = self._gpu or device
            return self._gpu

    def nccl_is_taken(self) -> bool:
        """Whether the host's own engine, or torch, may have NCCL at work on this rank's GPU."""
        shares_host = self.hosts.count(self.hosts[self.rank]) > 1
        return (self.has_host_voters and shares_host) or _torch.has_nccl_group()

    def submit(
        self,
        kind: Kind,
        members: Members,
        name: Name,
        tensors: Sequence[TensorSpec] = (),
        *,
        device: torch.device = CPU,
        held: object = None,
        setup: Callable[[_core.Operation], None] | None = None,
        finish: Callable[[_core.Operation], Any] | None = None,
        quiet: bool = False,
        wake: bool = True,
    ) -> Pending:
        """Start an operation. `finish` makes its result, in whichever call first sees it done.

        After an interrupt `finish` is called again, which must do no harm. A `quiet` operation,
        which peers may never match, is left out of stall reports. A caller that will wait at once
        need not `wake` the engine's thread.
        """
        if name is None:
            label, counted, count = "", True, 0
        elif isinstance(name, Label):
            label, counted, count = name.text + members.scope, name.counted, 0
        else:
            label, counted, count = _checked(name), False, -1
        key = (kind, members.bitmap, label, count)
        with self._lock:
            if self._starting is not None:
                self._track(self._starting)
            if counted:
                count = self._counts.get(key, 0)
            elif key in self._names and kind is not Kind.VERDICT:  # Those queue up.
                taken = label if isinstance(name, Label) else f"{kind.name.lower()} {label!r}"
                raise ValueError(
                    f"rank {self.rank} already has {taken} in flight; "
                    "synchronize() that one first, or give this one another name"
                )
            if len(self._in_flight) >= MAX_IN_FLIGHT:
                raise ValueError(
                    f"rank {self.rank} has {MAX_IN_FLIGHT} operations in flight, which is the "
                    "limit; synchronize() some before starting more"
                )
            operation = _core.Operation(kind, members.bitmap, label, count, tensors)
            if setup is not None:
                setup(operation)
            if quiet:
                operation.set_quiet()
            if device is not CPU and device.type == "cuda":
                gpu, stream = _kernels.gpu(device.index), _kernels.stream(device)
                operation.set_gpu(gpu, stream, self.nccl_is_taken())
            pending = Pending(self, operation, key, count if counted else None, held, finish)
            self._starting = pending
            self.engine.submit(operation, wake)
            self._track(pending)
        return pending

    def _track(self, pending: Pending) -> None:
        if (operation := pending.operation) is not None and (number := operation.number()):
            self._in_flight[number] = pending
            if pending.count is None:
                self._names[pending.key] = pending
            else:
                self._counts[pending.key] = pending.count + 1
        self._starting = None

    def collect(self) -> None:
        """Finish the operations that the engine is done with, and free their names."""
        with self._lock:
            if self._starting is not None:
                self._track(self._starting)
            if self._being_copied:
                self._being_copied = [
                    kept for kept in self._being_copied if not all(e.query() for e in kept[0])
                ]
            done = self._done
            self.engine.take_done(done)
            while done:
                number = done[0]
                if (pending := self._in_flight.get(number)) is not None:
                    self._end(pending)
                    self._in_flight.pop(number, None)
                if done and done[0] == number:  # A handler may have collected meanwhile.
                    done.popleft()

    def _end(self, pending: Pending) -> None:
        if self._names.get(pending.key) is pending:
            del self._names[pending.key]
        if not pending.ended and (operation := pending.operation) is not None:
            if failure := operation.failure():
                pending.error = self._error(failure, operation.error())
                if self.engine.fault():
                    # A transfer that was given up may still write to this memory.
                    self._never_freed.append(pending.held)
            else:
                try:
                    self._finish(pending, operation)
                except Exception:
                    # The operation's own error comes again, and belongs to whoever waits for it.
                    # One that does not is a handler's, such as a TimeoutError, and is this call's.
                    try:
                        self._finish(pending, operation)
                    except Exception as error:
                        error.__suppress_context__ = True
                        pending.error = error
                    else:
                        pending.ended = True
                        raise
            pending.ended = True
        pending.operation = pending.held = pending.finish = None

    def _finish(self, pending: Pending, operation: _core.Operation) -> None:
        result = None if pending.finish is None else pending.finish(operation)
        if isinstance(result, Copying):
            result, pending.copies = result
            # Dropped, the operation would give its buffers back to the engine's pool.
            self._being_copied.append((pending.copies, (operation, pending.held)))
        pending.result = result

    def fault(self) -> HorosignError | None:
        """The error that has ended the engine, if any."""
        fault = self.engine.fault()
        return fault and self._error(*fault)

    def _error(self, failure: int, text: str) -> HorosignError:
        is_vague = _ERRORS[failure] is RankLostError and not self.group.explains_deaths
        if is_vague and (dead := self.dead_ranks()):
            text = self.obituary(dead)
        return _ERRORS[failure](text)

    def dead_ranks(self) -> list[int]:
        """The ranks whose death has ended the engine, where the bootstrap can tell."""
        with self._lock:
            if self._dead is None and (fault := self.engine.fault()):
                self._dead = self.group.dead_ranks() if fault[0] == _RANK_DIED else []
            return self._dead or []

    def obituary(self, ranks: Sequence[int]) -> str:
        return "; ".join(f"rank {r} on {self.hosts[r]} is lost: its process died" for r in ranks)

    def leave(self) -> None:
        """Submit no more. That releases the ranks which wait for this one, in either engine."""
        if self.inner is not None:
            self.inner.leave()
        self.engine.leave()

    def end_join(self) -> None:
        with self._lock:
            self._counts.clear()
            self.epoch = object()

    def count_fp32_allreduce(self, members: Members, numel: int) -> None:
        """Note what a ring allreduce of `numel` fp32 numbers would have sent from this rank."""
        self.totals["fp32_allreduce_bytes"] += 8 * numel * (members.size - 1) // members.size

    @contextlib.contextmanager
    def timed(self, phase: str, name: str) -> Iterator[None]:
        """Count the caller's own work as "pack" or "apply", and show it on the timeline."""
        began = time.perf_counter()
        yield
        seconds = time.perf_counter() - began
        self.seconds[phase] += seconds
        if self.tracing:
            self.engine.record(name, phase, seconds)


active: Session | None = None
forked = False  # Whether this process is a child of one that had called init().
inherited: Session | None = None  # The session of that parent, which still tells rank and size.


def refuse_forked_child() -> None:
    if forked:
        raise UsageError(
            "horosign was called in a forked child, such as a DataLoader worker; only the "
            "process that called init() can communicate"
        )


def current() -> Session:
    if active is not None:
        return active
    refuse_forked_child()
    raise UsageError("horosign is not initialized; call hs.init() first, on every rank")
