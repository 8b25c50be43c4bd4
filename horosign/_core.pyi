# The interface of csrc/bindings. Memory is passed as addresses.
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, overload

_Planes: TypeAlias = tuple[int, int]
_Table: TypeAlias = tuple[int, int, int, int]

SLOT_BYTES: int
MAX_VOTERS: int

class Kernels:
    def cast(self, table: _Table, ballot: _Planes, nonfinite: int, stream: int, /) -> None: ...
    def commit(self, table: _Table, verdict: _Planes, stream: int, /) -> None: ...
    def advance(
        self, table: _Table, moves: Sequence[_Planes], edited: int, stream: int, /
    ) -> None: ...
    def measure(
        self, table: _Table, code: int, ballot: int, nonfinite: int, stream: int, /
    ) -> None: ...
    @overload
    def outer_step(
        self,
        table: _Table,
        code: int,
        ballots: int,
        voters: int,
        words: int,
        own: int,
        lr: float,
        momentum: float,
        settles: bool,
        stream: int,
        /,
    ) -> None: ...
    @overload
    def outer_step(
        self,
        table: _Table,
        code: int,
        ballots: int,
        voters: int,
        words: int,
        own: int,
        lr: float,
        momentum: float,
        stream: int,
        /,
    ) -> None: ...
    def unpack(self, table: _Table, bits: _Planes, stream: int, /) -> None: ...
    def tally(
        self,
        ballots: Sequence[_Planes],
        words: int,
        verdict: _Planes,
        carry: tuple[int, int] | None,
        stream: int,
        /,
    ) -> None: ...
    def count(self, ballots: Sequence[_Planes], numel: int, sums: int, stream: int, /) -> None: ...
    def compare(
        self, ballot: _Planes, verdict: _Planes, words: int, counts: int, stream: int, /
    ) -> None: ...

class Gpu:
    def kernels(self) -> Kernels: ...

# A method raises TypeError on a kind of operation that it does not apply to.
class Operation:
    def __init__(
        self,
        kind: int,
        members: bytes,
        name: str,
        count: int,
        tensors: Sequence[tuple[int, Sequence[int], int, int]],
        /,
    ) -> None: ...
    # With MajorityVote it turns an allreduce into a vote, to which the next two then apply.
    def set_reduction(self, op: int, prescale: float, postscale: float, /) -> None: ...
    def set_exchange(self, sharded: bool, abstain: bool, /) -> None: ...
    def set_zeros(self, step: int, negative: bool, /) -> None: ...
    def set_bits(
        self, words: int, ballot: _Planes, verdict: _Planes, carry: tuple[int, int] | None, /
    ) -> None: ...
    def set_round(self, commits_seen: int, discard_lag: float, quorum: int, /) -> None: ...
    # With a remainder, the exchange is sharded.
    def set_mean(self, step: int, flushes: bool, remainder: int | None, /) -> None: ...
    def set_gpu(self, gpu: Gpu, stream: int, nccl_is_taken: bool, /) -> None: ...
    def set_root(self, root: int, /) -> None: ...
    def set_splits(self, rows: Sequence[int], /) -> None: ...
    def set_report(self, report: bytes, /) -> None: ...  # Barrier, cast and ballot.
    # A quiet flush withdraws this rank from the rounds for good.
    def set_quiet(self) -> None: ...
    def number(self) -> int: ...  # 0 until it is submitted.
    def done(self) -> bool: ...
    def failure(self) -> int: ...
    def error(self) -> str: ...
    # The next six raise RuntimeError unless the operation has succeeded.
    def rows(self) -> list[list[int]]: ...  # Allgather and alltoall: by tensor, by member.
    def last_rank(self) -> int: ...  # Join.
    def verdict_words(self) -> int | None: ...  # None marks the end of a flush.
    def discards(self) -> list[int]: ...  # Verdict and flush: by member, or empty if not sent.
    def is_discarded(self) -> bool: ...  # Ballot.
    def reports(self) -> list[tuple[bytes, list[int]]]: ...  # Barrier, cast and verdict.
    def copy_result(
        self, index: int, to: int, nbytes: int, kernels: Kernels, stream: int, /
    ) -> None: ...

# Its text names each rank at fault, with its address, the cause and the remedy.
class LinkError(RuntimeError): ...

# What carries one engine's bytes over a Mesh. One Engine may take it.
class Channel: ...

# This process's ZeroMQ links to all that were launched. It outlasts engines and deaths, so its
# ranks are always those of the launch. Any thread may call; waits release the GIL and answer
# signals. A thread of its own serves the peers. In a forked child the port and its connections are
# closed, `close` does nothing, and the other methods but `port` raise RuntimeError.
class Mesh:
    # Listens at once. `library` is the file of pyzmq's loaded extension. `address` is numeric, IPv4
    # or IPv6, with no brackets; "0.0.0.0" and "::" mean every interface. It takes the first free
    # port from ports[0] to ports[1] inclusive, and (0, 0) is any. `keys` are two secret keys of 32
    # raw bytes, the same on all ranks: CURVE's server's and its client's. With them all is
    # encrypted, and engines stage CUDA tensors between ranks whose `hosts` differ.
    # Raises ValueError for a bad argument, and RuntimeError if it cannot listen.
    def __init__(
        self,
        library: str,
        address: str,
        ports: tuple[int, int],
        keys: tuple[bytes, bytes] | None,
        /,
    ) -> None: ...
    def port(self) -> int: ...
    # Once, on all ranks, when all listen. `job` has 1 to 255 bytes, the same on all ranks, and is
    # new for each launch and restart. Without keys it is the password that keeps strangers out, so
    # make it random. `peers` has each rank's numeric address and port, this one's too.
    # Returns when the links to and from every peer work. Raises LinkError within `timeout` seconds
    # otherwise, and within about 5 if refused. Where that is the cause its text has "the secrets
    # differ". The mesh has then closed, and has told the text to the peers that it did reach.
    def connect(
        self, job: bytes, rank: int, peers: Sequence[tuple[str, int]], timeout: float, /
    ) -> None: ...
    # Values of up to 100,000 bytes, in order for each sender and topic. `send` never waits, may go
    # to this rank itself, and does nothing if `to` has died or closed.
    def send(self, to: int, topic: str, value: bytes, /) -> None: ...
    # None after `timeout` seconds, which may be 0. Raises LinkError if `sender` has died or closed
    # and all that came from it under `topic` has been taken.
    def receive(self, sender: int, topic: str, timeout: float, /) -> bytes | None: ...
    # For an engine whose rank i is ranks[i]. All its members give the same `number`, below 2**64,
    # and none has used it before (ValueError). They need not wait for each other: what comes early
    # is kept, and what comes after the engine has closed or failed is dropped. The engine fails
    # with RankDied as soon as a member dies.
    def channel(self, number: int, ranks: Sequence[int], /) -> Channel: ...
    # Makes the engines on that channel fail with RankDied and `reason`, on all ranks, now or later.
    def revoke(self, number: int, reason: str, /) -> None: ...
    # Ranks whose connection broke or that closed with an error, in the order in which this rank
    # learnt of it. Each rank learns by itself. A frozen rank, or one behind a cut link, is not
    # among them. Where only the connection between two living ranks broke, each lists the other.
    def dead(self) -> list[int]: ...
    # Delivers what has been sent and says goodbye, for 2 s at most. Call it before any exit, even
    # os._exit. With an `error` the peers take this for a death, and quote it. Only the first call
    # counts.
    def close(self, error: str = "", /) -> None: ...

class Engine:
    # `transport` is MPI's handles, a channel, or None for a world of one, which needs no library.
    def __init__(
        self,
        settings: dict[str, Any],
        transport: dict[str, Any] | Channel | None,
        kernels: Kernels,
        /,
    ) -> None: ...
    def submit(self, operation: Operation, wake: bool, /) -> None: ...
    def wait(self, operation: Operation, /) -> None: ...
    def take_done(self, into: deque[int], /) -> None: ...
    def leave(self) -> None: ...
    def close(self) -> None: ...
    def fault(self) -> tuple[int, str] | None: ...
    def trace(self, path: bytes | None, /) -> None: ...
    def record(self, name: str, phase: str, seconds: float, /) -> None: ...
    def stats(self) -> dict[str, Any]: ...

class Alarm:
    def __init__(self, seconds: float, text: str, code: int | None, /) -> None: ...
    def cancel(self) -> None: ...

def on_system_exit(callback: Callable[[object], None], /) -> None: ...
def exit_after_python(code: int, seconds: float, /) -> None: ...
def gpu_at(address: int, /) -> Gpu: ...
def cpu_paths() -> list[str]: ...
def cpu_kernels(path: str, /) -> Kernels: ...
def nccl_version() -> int: ...
