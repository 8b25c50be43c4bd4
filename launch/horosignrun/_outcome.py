"""What became of each rank, and which of them is the cause of a failed job."""

import re
import signal
import time
from dataclasses import dataclass

from horosignrun import _stages
from horosignrun._errors import JobFailed
from horosignrun.variables import HOPELESS

_FATAL = re.compile(r"horosign: fatal: rank \d+ on \S+: (.*)")
_CONSEQUENCE = re.compile(r"[\w.]+: (rank \d+ on \S+ (?:has shut down|does not answer|is lost).*)")
_NOT_DEAD = re.compile("does not answer|has shut down")
# Under --min-np, a rank that exits with a failing status was lost on the way if the others work
# on for this long. Otherwise it is a survivor that failed at the end.
_OUTLIVED_SECONDS = 2.0
# How far one rank's frame may lag behind another's.
_IN_TRANSIT_SECONDS = 0.9
# A wait for a rank that has gone is believed after this long, as news of its end may be in transit.
_VAIN_SECONDS = 2.0
# The longest that mpirun takes to end a job because a rank has left it.
_ABORT_SECONDS = 5.0


@dataclass
class Rank:
    number: int
    host: str
    started: bool = False
    error: str = ""  # from its fatal line
    last_words: str = ""  # its last line on stderr
    code: int | None = None  # negative for a signal
    stopped: bool = False  # it was told to end
    ended_at: float = 0
    stage: str = ""
    stage_at: float = 0
    awaited: frozenset[int] = frozenset()  # in that stage; none stands for all
    _unread: bytes = b""

    def told(self, data: bytes) -> None:
        *lines, self._unread = (self._unread + data).split(b"\n")
        if lines:
            self.stage, *ranks = lines[-1].decode().split()
            self.stage_at, self.awaited = time.monotonic(), frozenset(map(int, ranks))

    @property
    def status(self) -> int:
        if self.error or not self.code:
            return 1
        return 128 - self.code if self.code < 0 else self.code

    @property
    def only_noticed(self) -> str | None:
        """What it said of another rank, if that is all that went wrong with it."""
        match = _CONSEQUENCE.match(self.error)
        return match[1] if match else None

    def __str__(self) -> str:
        who = f"rank {self.number} on {self.host}"
        if self.error:
            return f"{who} failed: {self.error}"
        if self.code is None or self.stopped:
            return f"{who} was ended from outside, or its host was lost"
        if self.code == 0:
            return f"{who} exited with status 0 without shutting MPI down"
        if self.code > 0:
            said = f" after writing: {self.last_words}" if self.last_words else ""
            return f"{who} exited with status {self.code}{said}"
        number = -self.code
        name = next((s.name for s in signal.Signals if s == number), f"signal {number}")
        why = "by a user, or for lack of memory" if name == "SIGKILL" else signal.strsignal(number)
        return f"{who} was killed by {name} ({why})"


class Outcome:
    def __init__(self, hosts: list[str], min_ranks: int | None) -> None:
        self.ranks = [Rank(number, host) for number, host in enumerate(hosts)]
        self._min_ranks = min_ranks
        self.failed: dict[int, Rank] = {}  # in the order in which it became known
        self._first_to_end: Rank | None = None
        self.joined = False
        self._vain_wait = ""

    def wrote(self, rank: Rank, line: bytes) -> None:
        text = line[:4000].decode(errors="replace").strip()
        if match := _FATAL.match(text):
            rank.error = rank.error or match[1]
            self.failed.setdefault(rank.number, rank)
        elif text:
            rank.last_words = text[:300]

    def ended(self, rank: Rank, code: int, stopped: bool, is_in_mpi: bool) -> None:
        rank.code, rank.stopped, rank.ended_at = code, stopped, time.monotonic()
        if not stopped:
            self._first_to_end = self._first_to_end or rank
            if code or is_in_mpi:
                self.failed.setdefault(rank.number, rank)

    def look_for_a_vain_wait(self) -> None:
        """Neither MPI ends the wait for a rank that has left with success before it came."""
        long_ago = time.monotonic() - _VAIN_SECONDS
        settled = [r for r in self.ranks if r.code is None and r.stage_at < long_ago]
        # Once MPI runs, it sees to ranks that end. Before, none can be held in MPI_Finalize.
        gone = {
            _stages.STARTING: [r for r in self.finished if r.ended_at < long_ago],
            _stages.CONNECTING: [r for r in settled if r.stage == _stages.EXITING],
        }
        for waiting in settled:
            for rank in gone.get(waiting.stage, ()):
                if not waiting.awaited or rank.number in waiting.awaited:
                    self._vain_wait = (
                        f"rank {rank.number} on {rank.host} has exited, but init() on rank "
                        f"{waiting.number} waits for it; every rank must call init(), even one "
                        "with nothing to do"
                    )
                    return

    def count_the_silent_as_lost(self) -> None:
        """Once the job is over: ranks whose keeper or host went away have not reported."""
        self.failed |= {r.number: r for r in self.ranks if r.code is None or r.stopped}

    @property
    def finished(self) -> list[Rank]:
        return [rank for rank in self.ranks if rank.code == 0 and not rank.stopped]

    @property
    def left(self) -> int:
        return len(self.ranks) - len(self.failed)

    @property
    def is_unexplained(self) -> bool:
        """Whether ranks just exited, as they do when MPI itself cannot start."""
        return all(not rank.error and (rank.code or 0) > 0 for rank in self.failed.values())

    @property
    def doomed(self) -> bool:
        if self._vain_wait:
            return True
        if self._min_ranks is None:
            return bool(self.failed)
        return self._is_hopeless or self.left < self._min_ranks or self._lost_at_start

    @property
    def _is_hopeless(self) -> bool:
        """Only dead ranks are shrunk away: not frozen ones, nor those that have left early."""
        return any(
            HOPELESS in rank.error or _NOT_DEAD.search(rank.only_noticed or "")
            for rank in self.failed.values()
        )

    @property
    def _lost_at_start(self) -> bool:
        """ULFM does not cover MPI_Init, where the others would wait for a dead rank for ever."""
        deaths = (rank.ended_at for rank in self.failed.values() if rank.code is not None)
        return not self.joined and any(time.monotonic() > at + _IN_TRANSIT_SECONDS for at in deaths)

    def _cause(self, suspects: list[Rank]) -> JobFailed:
        # A death by signal comes first: MPI's own errors about it may reach the launcher sooner.
        def blamelessness(rank: Rank) -> int:
            killed = not rank.error and (rank.code or 0) < 0 and rank.code != -signal.SIGABRT
            if killed:
                return 0
            return 2 if rank.only_noticed else 1

        rank = min(suspects, key=blamelessness)
        if rank.only_noticed:
            return JobFailed(f"{rank.only_noticed} (reported by rank {rank.number})")
        return JobFailed(str(rank), rank.status)

    def failure(self, mpirun_code: int, told: set[int]) -> JobFailed | None:
        """Why the job failed, if a rank shows why. The ranks in `told` have been reported."""
        if self._vain_wait:
            return JobFailed(self._vain_wait)
        failed = list(self.failed.values())
        if self._min_ranks is not None:
            return self._failure_of_survivors(failed, told, self._min_ranks)
        if failed:
            return self._cause(failed)
        first = self._first_to_end
        if mpirun_code and first and len(self.finished) < len(self.ranks):
            is_recent = time.monotonic() - first.ended_at < _ABORT_SECONDS
            return JobFailed(str(first)) if is_recent else None
        return None

    def _failure_of_survivors(
        self, failed: list[Rank], told: set[int], least: int
    ) -> JobFailed | None:
        finished = self.finished
        if len(finished) < least or self._is_hopeless:
            if not failed:
                return None
            cause = self._cause([rank for rank in failed if rank.number not in told] or failed)
            if self.left < least:
                why = f"too few ranks are left for --min-np {least}"
            elif not self.joined:
                why = "--min-np only lets the job go on without ranks that are lost after init()"
            else:
                why = "the other ranks could not go on"
            return JobFailed(f"{why}\n{cause}", cause.status)
        end = max(rank.ended_at for rank in finished)
        for rank in failed:
            # A shell reports its program's death by signal as a status over 128.
            exited = not rank.error and 0 < (rank.code or 0) <= 128
            if exited and end - rank.ended_at < _OUTLIVED_SECONDS:
                return JobFailed(str(rank), rank.status)
        return None

    def succeeded(self, mpirun_code: int) -> bool:
        finished = len(self.finished)
        if self._min_ranks is None:
            return mpirun_code == 0 and finished == len(self.ranks) and not self.failed
        return finished >= self._min_ranks
