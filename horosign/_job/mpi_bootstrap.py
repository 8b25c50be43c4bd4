"""The bootstrap on MPI. Importing this starts MPI, so mpi.py does that only once it is needed."""

from __future__ import annotations

import array
import contextlib
import io
import itertools
import os
import pickle
import signal
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from mpi4py import MPI
from mpi4py.MPI import Intracomm, Request

from horosign import _core
from horosign._errors import HorosignError, RankLostError
from horosign._job.bootstrap import CLEANUP_SECONDS, listed_ranks
from horosign._job.quorum import Membership
from horosign._job.settings import Settings
from horosignrun import _launched, _stages

# MPI may fail an operation a moment before it can say whose death was the cause.
_NEWS_SECONDS = 1.0
_ABORT_SECONDS = 3
_GOODBYE_SECONDS = 0.5

_goodbyes: _Goodbyes | None = None  # Of the group whose engine runs.


class MpiBootstrap:
    def __init__(self, on_finalize: Callable[[], None], finalizes: bool) -> None:
        """If it `finalizes`, it ends MPI at exit. Otherwise that is left to the script."""
        self.rank, self.size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
        self.survives_deaths = _has_ulfm()
        self.allows_mpi4py = _serves_all_threads()
        self._finalizes = finalizes
        self._whole: MpiGroup | None = None  # The first group that was made of all ranks.
        # MPI_Finalize deletes this attribute first, so a script may call it without shutdown().
        self._key = MPI.Comm.Create_keyval(delete_fn=lambda *_: on_finalize())
        MPI.COMM_SELF.Set_attr(self._key, True)

    def connect(self, comm: Intracomm | Sequence[int] | None, settings: Settings) -> MpiGroup:
        world = MPI.COMM_WORLD
        if isinstance(comm, Intracomm) and comm != MPI.COMM_NULL:
            with _stages.during(_stages.CONNECTING, comm.group.Translate_ranks(None, world.group)):
                return MpiGroup(comm.Dup())
        if not (ranks := listed_ranks(comm, self.rank, self.size)):
            with _stages.during(_stages.CONNECTING):
                if self.survives_deaths and self._whole is not None:
                    return self._whole.among_survivors(world)
                self._whole = MpiGroup(
                    _without_dead(world) if self.survives_deaths else world.Dup()
                )
                return self._whole
        with _stages.during(_stages.CONNECTING, ranks):
            return MpiGroup(world.Create_group(world.group.Incl(ranks)))

    def abandon(self, status: int) -> None:
        if not MPI.Is_finalized():
            _say_goodbye()
            # Survivors are told only of a death by signal. horosignrun makes one of any status.
            by_signal = self.survives_deaths and not _stages.are_heard()
            _core.exit_after_python(-signal.SIGKILL if by_signal else status, CLEANUP_SECONDS)

    def abort(self, cause: str) -> NoReturn:
        if self.survives_deaths:
            _say_goodbye()
            # The survivors are told of a death by signal, and of no other.
            os.kill(os.getpid(), signal.SIGKILL)
        if not MPI.Is_finalized():
            # Behind a cut link, MPI_Abort would wait for mpirun's answer for ever.
            alarm = _core.Alarm(_ABORT_SECONDS, "", 1)
            MPI.COMM_WORLD.Abort(1)
            alarm.cancel()
        os._exit(1)

    def close(self) -> None:
        if MPI.Is_finalized():
            return
        MPI.COMM_SELF.Delete_attr(self._key)
        # After a death, ranks that are still recovering would wait for one that sits in
        # MPI_Finalize. A plain exit they take for another death.
        if self._finalizes and not _dead_ranks(MPI.COMM_WORLD, 0):
            MPI.Finalize()


class _LiteralReader(pickle.Unpickler):
    """Reads numbers, strings and containers. With no class or function, nothing can be called."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise HorosignError(
            f"a rank sent {module}.{name} to init(), which takes only numbers and strings; make "
            "sure that all ranks call init() at the same point, and list the ranks of process sets "
            "as Python ints"
        )


class _Goodbyes:
    """ULFM takes a broken connection for a death too. A rank's own word tells the two apart."""

    def __init__(self, comm: Intracomm) -> None:
        self._comm = comm.Dup()  # It is never revoked.
        others = (rank for rank in range(comm.size) if rank != comm.rank)
        self._awaited = {rank: self._comm.Irecv(bytearray(), rank) for rank in others}

    def say(self) -> None:
        sent: list[Request] = []
        for rank in self._awaited:
            with contextlib.suppress(MPI.Exception):  # That rank has died too.
                sent.append(self._comm.Issend(b"", rank))
        deadline = time.monotonic() + _GOODBYE_SECONDS
        for request in sent:
            with contextlib.suppress(MPI.Exception):
                while not request.Test() and time.monotonic() < deadline:
                    time.sleep(0.001)

    def collect(self) -> list[int]:
        """The ranks that have said goodbye. No more are awaited."""
        heard = []
        while self._awaited:
            rank, request = self._awaited.popitem()
            with contextlib.suppress(MPI.Exception):  # That rank has gone without a word.
                if request.Test():
                    heard.append(rank)
                else:
                    request.Cancel()
                    request.Free()
        return heard

    def close(self) -> None:
        self.collect()
        self._comm.Free()


def _say_goodbye() -> None:
    if _goodbyes is not None and not MPI.Is_finalized() and _serves_all_threads():
        _goodbyes.say()


class MpiGroup:
    explains_deaths = False
    trusts_peers = True  # The launcher has started them all, and no other can ask to join.

    def __init__(self, comm: Intracomm, membership: Membership | None = None) -> None:
        self._comm = comm  # Our own, so its messages never meet the script's.
        self._inner: Intracomm | None = None
        self._goodbyes: _Goodbyes | None = None
        self.rank, self.size = comm.rank, comm.size
        self._members = comm.group.Translate_ranks(None, MPI.COMM_WORLD.group)
        self._membership = membership or Membership(self._members)  # By the ranks of the world.

    def hosts(self) -> list[str]:
        return self.exchange(socket.gethostname())

    def exchange(self, value: object) -> list[Any]:
        # These are the calls and bytes of mpi4py's `allgather`, which every release understands, so
        # ranks of different versions get as far as comparing those.
        own, lengths = pickle.dumps(value), array.array("i", [0] * self.size)
        with _deaths_raised():
            self._comm.Allgather([array.array("i", [len(own)]), MPI.INT], [lengths, MPI.INT])
            joined = bytearray(sum(lengths))
            self._comm.Allgatherv([own, MPI.BYTE], [joined, list(lengths), MPI.BYTE])
        spans = itertools.pairwise(itertools.accumulate(lengths, initial=0))
        return [_LiteralReader(io.BytesIO(joined[start:end])).load() for start, end in spans]

    def ranks_of(self, comm: Intracomm) -> list[int]:
        return sorted(comm.group.Translate_ranks(None, self._comm.group)) if comm else []

    def transport(self) -> dict[str, Any]:
        global _goodbyes
        with _deaths_raised():
            if _has_ulfm():
                host = [socket.gethostname()]
                self._membership.find_local_processes(self._members, self.exchange, host)
                _goodbyes = self._goodbyes = _Goodbyes(self._comm)
            self._inner = self._comm.Dup()  # Now, while no engine calls MPI and all are here.
            self._comm.Barrier()
        return _handles(self._comm)

    def inner_transport(self) -> dict[str, Any]:
        assert self._inner is not None
        if not _serves_all_threads():
            raise HorosignError(
                'voters="hosts" calls MPI from two threads, which this MPI was not started for; '
                "leave mpi4py.rc.thread_level at 'multiple', or start the job with torchrun"
            )
        return _handles(self._inner)

    def dead_ranks(self) -> list[int]:
        return _dead_ranks(self._comm, _NEWS_SECONDS)

    def regroup(self, *, drops_dead: bool, is_broken: bool) -> tuple[MpiGroup, list[int]]:
        if drops_dead and is_broken:
            self._comm.Revoke()
            if self._inner is not None:
                self._inner.Revoke()
        if drops_dead:
            group = self.among_survivors(self._comm)
        else:
            group = MpiGroup(self._comm.Dup(), self._membership)
        return group, self.ranks_of(group._comm)

    def among_survivors(self, comm: Intracomm) -> MpiGroup:
        """A group of those in `comm` that live. Raises if others may be going on without them."""
        global _goodbyes
        _goodbyes = None  # From here on this rank may be counted, which no goodbye can undo.
        membership = self._membership
        membership.require_included()
        stopped: set[int] = set()
        while True:
            comm = _without_dead(comm)
            group = MpiGroup(comm, membership)
            if self._goodbyes is not None:
                stopped.update(self._members[rank] for rank in self._goodbyes.collect())
            lost = [member for member in membership.members if member not in group._members]
            stopped.update(filter(membership.has_ended_here, lost))
            try:
                stopped.update(*group.exchange(sorted(stopped)))
                break
            except RankLostError:
                comm.Revoke()  # Those that did not notice come back through the fault.
        place = membership.members.index
        part = [place(member) for member in membership.members if member not in lost]
        rivals = [place(member) for member in lost if member not in stopped]
        who = f"rank {self.rank} on {socket.gethostname()}"
        membership.require_quorum(who, part, rivals, lambda rival: f"rank {rival}")
        membership.members = group._members
        return group

    def close(self) -> None:
        global _goodbyes
        if self._goodbyes is not None:
            _goodbyes, closing, self._goodbyes = None, self._goodbyes, None
            closing.close()
        self._comm.Free()
        if self._inner is not None:
            self._inner.Free()


def _handles(comm: Intracomm) -> dict[str, Any]:
    """The fields of csrc/transport/mpi.h."""
    comm.Set_errhandler(MPI.ERRORS_RETURN)
    return {
        "library": MPI.__file__,
        "handle_bytes": MPI._sizeof(MPI.Comm),
        "status_bytes": MPI._sizeof(MPI.Status),
        "communicator": comm.handle,
        "byte_type": MPI.BYTE.handle,
        "any_source": MPI.ANY_SOURCE,
        "max_tag": MPI.COMM_WORLD.Get_attr(MPI.TAG_UB),
    }


def _serves_all_threads() -> bool:
    """Whether any thread may call MPI at any time."""
    return MPI.Query_thread() == MPI.THREAD_MULTIPLE


def _has_ulfm() -> bool:
    """Whether MPI was started with ULFM, so that a rank's death does not end the job."""
    name, version = MPI.get_vendor()
    return _launched.asks_for_ulfm() and name == "Open MPI" and version >= (5,)


def _without_dead(comm: Intracomm) -> Intracomm:
    """A copy. `Dup` would need the dead ranks too."""
    return Intracomm(comm.Shrink())


def _dead_ranks(comm: Intracomm, seconds: float) -> list[int]:
    """The ranks of `comm` that MPI knows to be dead, after waiting `seconds` for a first one."""
    if MPI.Is_finalized() or not _has_ulfm():
        return []
    deadline = time.monotonic() + seconds
    while not (dead := comm.Get_failed()).size and time.monotonic() < deadline:
        MPI.COMM_SELF.Iprobe()  # News arrives only inside MPI's calls.
        time.sleep(0.001)
    return sorted(dead.Translate_ranks(None, comm.group))


@contextlib.contextmanager
def _deaths_raised() -> Iterator[None]:
    try:
        yield
    except MPI.Exception as error:
        raise RankLostError(f"a rank was lost while the ranks were connecting: {error}") from error
