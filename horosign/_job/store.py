"""How ranks that know only torch's store first hear of each other.

Anyone who reaches the store can write to it. So it carries a few plain fields, which are checked
and at worst send a rank to an address where the job's links will not come up.
"""

from __future__ import annotations

import contextlib
import datetime
import hashlib
import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from horosign import _torch
from horosign._errors import HorosignError, RankLostError
from horosign._job.addresses import Endpoint, is_loopback
from horosignrun._launched import announced

_Result = TypeVar("_Result")

_POLL_SECONDS = 0.02
# Past the deadline, a call that has not returned is taken for one that never will.
_GRACE_SECONDS = 2.0
_MOST_CHARACTERS = 500


class Store:
    """The store that the launcher has named, and this process's place among those it started."""

    def __init__(self) -> None:
        self._client: Any = _torch.default_store()
        self._serves = False
        self.source = ""  # This host's address on the way to the store, once that is reached.
        if self._client is not None:
            self.rank, self.size = torch.distributed.get_rank(), torch.distributed.get_world_size()
            server = self._client
            while hasattr(server, "underlying_store"):
                server = server.underlying_store
            self._at = Endpoint(server.host, server.port) if hasattr(server, "port") else None
            self._name = f"torch.distributed's store{f' at {self._at}' if self._at else ''}"
            return
        self.size, self.rank, variable = announced()
        self._at = _master(self.size, self.rank, variable)
        is_agents = os.getenv("TORCHELASTIC_USE_AGENT_STORE") == "True"
        self._serves = self.rank == 0 and not is_agents
        self._name = f"the store that {'torchrun' if is_agents else 'rank 0'} serves at {self._at}"

    def gather(
        self, topic: str, ranks: Sequence[int], fields: Sequence[str], seconds: float
    ) -> tuple[bytes, list[list[str]]]:
        """A random number that all `ranks` get alike, and the `fields` of each. They all call it.

        torchrun's store outlives a restart with all its keys, and each host counts restarts for
        itself. So the first rank names the attempt, at random, and collects the others' entries
        under that name. They know its answer for new by the random word in their own entry.
        """
        everyone = list(ranks) == list(range(self.size))
        which = "all" if everyone else hashlib.sha256(repr(list(ranks)).encode()).hexdigest()
        key = f"horosign/{os.getenv('TORCHELASTIC_RUN_ID', '')}/{which}/{topic}"
        entry = [secrets.token_hex(16), *map(_printable, fields)]
        rendezvous = _Rendezvous(
            self._client, key, ranks, self.rank, entry, time.monotonic() + seconds
        )
        try:
            entries = self._bounded(
                rendezvous.lead if self.rank == ranks[0] else rendezvous.follow, seconds
            )
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            absent = (
                f", while it was waiting for {_listed(rendezvous.absent)}"
                if rendezvous.absent
                else ""
            )
            raise RankLostError(
                f"rank {self.rank} lost {self._name}{absent}; look at the log of that host. The "
                f"cause: {cause}"
            ) from None
        if entries is None:
            raise RankLostError(
                f"{_listed(rendezvous.absent or ranks[:1])} did not connect to {self._name} within "
                f"{seconds:g} s (HOROSIGN_TIMEOUT_SECONDS). Every rank must call init(), with a "
                "RANK of its own and the same WORLD_SIZE, MASTER_ADDR and MASTER_PORT"
            )
        return hashlib.sha256(json.dumps(entries).encode()).digest(), [e[1:] for e in entries]

    def reach(self, seconds: float) -> None:
        """Connect to the store, which may have yet to start."""
        if self._at is None or self.source:
            return
        at = self._at
        if self._serves and self._client is None:
            self._client = _serve(at, seconds)
        deadline = time.monotonic() + seconds
        try:
            source, host = self._bounded(lambda: _wait_for_port(at, deadline), seconds)
            if self._client is None:
                left = max(deadline - time.monotonic(), _GRACE_SECONDS)
                self._client = self._bounded(lambda: tcp_store(host, at.port, left), left)
        except (OSError, UnicodeError, RuntimeError) as error:
            cause = str(error).partition("\n")[0]
            raise RankLostError(
                f"rank {self.rank} could not reach {self._name} within {seconds:g} s "
                f"(HOROSIGN_TIMEOUT_SECONDS): {cause}. Check that it has started, that MASTER_ADDR "
                "and MASTER_PORT point to it, and that a firewall lets that port through"
            ) from None
        self.source = source

    @staticmethod
    def _bounded(call: Callable[[], _Result], seconds: float) -> _Result:
        """torch waits for a frozen store without a limit, and deaf to Ctrl-C."""
        results: list[_Result] = []
        errors: list[Exception] = []

        def work() -> None:
            try:
                results.append(call())
            except Exception as error:
                errors.append(error)

        thread = threading.Thread(target=work, name="horosign-store", daemon=True)
        thread.start()
        thread.join(seconds + _GRACE_SECONDS)
        if results:
            return results[0]
        raise errors[0] if errors else RuntimeError("it does not answer")


class _Rendezvous:
    """One `gather`. The first rank posts the attempt's name, who is absent, and at last all."""

    def __init__(
        self, client: Any, key: str, ranks: Sequence[int], rank: int, own: list[str], until: float
    ) -> None:
        self._client, self._key, self._ranks, self._rank = client, key, list(ranks), rank
        self._own, self._until = own, until
        self.absent: list[int] = []

    def lead(self) -> list[list[str]] | None:
        attempt = self._own[0]
        entries, posted = {self._rank: self._own}, None
        while True:
            for rank in set(self._ranks) - set(entries):
                if self._is_entry(entry := self._read(f"{self._key}/{attempt}/{rank}")):
                    entries[rank] = entry
            self.absent = [rank for rank in self._ranks if rank not in entries]
            everyones = [] if self.absent else [entries[rank] for rank in self._ranks]
            if self.absent != posted:
                posted = self.absent
                self._client.set(self._key, json.dumps([attempt, posted, everyones]))
            if everyones:
                break
            if not self._pause():
                return None
        # What they read may make this rank raise, and take the store with it.
        self._until = min(self._until, time.monotonic() + _GRACE_SECONDS)
        while self._client.add(f"{self._key}/{attempt}", 0) < len(entries) - 1 and self._pause():
            pass
        return everyones

    def follow(self) -> list[list[str]] | None:
        answered = None
        while True:
            match self._read(self._key):
                case [str(attempt), list(absent), list(entries)] if attempt.isalnum():
                    if attempt != answered:
                        answered = attempt
                        own_key = f"{self._key}/{attempt[:32]}/{self._rank}"
                        self._client.set(own_key, json.dumps(self._own))
                    if self._own in entries and all(map(self._is_entry, entries)):
                        self._client.add(f"{self._key}/{attempt[:32]}", 1)
                        return entries
                    # A post that misses this rank is from a first rank that no longer reads.
                    is_current = self._rank not in absent
                    self.absent = [rank for rank in self._ranks if is_current and rank in absent]
            if not self._pause():
                return None

    def _read(self, key: str) -> Any:
        if self._client.check([key]):
            with contextlib.suppress(ValueError, RecursionError):
                return json.loads(self._client.get(key))
        return None

    def _is_entry(self, entry: object) -> bool:
        return (
            isinstance(entry, list)
            and len(entry) == len(self._own)
            and all(isinstance(field, str) and field == _printable(field) for field in entry)
        )

    def _pause(self) -> bool:
        time.sleep(_POLL_SECONDS)
        return time.monotonic() < self._until


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in text[:_MOST_CHARACTERS])


def _listed(ranks: Sequence[int]) -> str:
    return ", ".join(f"rank {rank}" for rank in ranks)


def _master(size: int, rank: int, variable: str) -> Endpoint:
    needed = ["MASTER_ADDR", "MASTER_PORT"]
    if variable == "WORLD_SIZE":
        needed.insert(0, "RANK")
    given = {name: os.getenv(name, "").strip() for name in needed}
    if unset := [name for name in needed if not given[name]]:
        raise HorosignError(
            f"{variable} says that {size} ranks were started, but without {' and '.join(unset)} "
            "they cannot find each other, so each would train alone; set what is missing, or start "
            f"the job with `torchrun --nproc-per-node {size} ...` or `horosignrun -np {size} ...`"
        )
    if rank >= size or not os.getenv("RANK", "0").isdecimal():
        raise ValueError(f"RANK is {os.getenv('RANK')!r}; set it to a number from 0 to {size - 1}")
    port = given["MASTER_PORT"]
    if not port.isdecimal() or not 0 < int(port) < 1 << 16:
        raise ValueError(f"MASTER_PORT is {port!r}; set it to a number from 1 to 65535")
    return Endpoint(given["MASTER_ADDR"].strip("[]"), int(port))


def tcp_store(
    host: str, port: int, seconds: float, listener: socket.socket | None = None, **options: Any
) -> Any:
    """One of torch's. Given a `listener`, it takes that over and serves on it."""
    if listener is not None:
        options["master_listen_fd"] = listener.detach()
        options |= {"is_master": True, "use_libuv": _torch.LIBUV_TAKES_SOCKETS}
    # With no world size it stays out of the count by which torch.distributed awaits its ranks.
    return torch.distributed.TCPStore(  # type: ignore[attr-defined]
        host, port, timeout=datetime.timedelta(seconds=seconds), wait_for_workers=False, **options
    )


def _serve(at: Endpoint, seconds: float) -> Any:
    """With `multi_tenant`, so that a later `init_process_group` shares the port."""
    # The host's own address may be one that only others can reach it by.
    host, listener = at.host if is_loopback(at.host) else "localhost", None
    if is_loopback(at.host):  # Left to itself, torch listens on every interface.
        family = socket.AF_INET6 if ":" in at.host else socket.AF_INET
        with contextlib.suppress(OSError):  # The port has a store already, or torch says why not.
            listener = socket.create_server(at, family=family, backlog=socket.SOMAXCONN)
    try:
        return tcp_store(host, at.port, seconds, listener, is_master=True, multi_tenant=True)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise HorosignError(
            f"rank 0 cannot serve the job's store at {at}; if another job has that port, choose "
            f"another MASTER_PORT. The cause: {cause}"
        ) from None


def _wait_for_port(at: Endpoint, deadline: float) -> tuple[str, str]:
    """Wait until `at` accepts. Returns the addresses of both ends. torch would log every try."""
    while True:
        try:
            # A name may have several addresses, of which a silent one must not use up the time.
            patience = min(max(deadline - time.monotonic(), 0.1), 5)
            with socket.create_connection(at, patience) as connection:
                # Connecting to an unused local port, a socket now and then meets itself.
                if connection.getsockname() != connection.getpeername():
                    return connection.getsockname()[0], connection.getpeername()[0]
        except OSError:
            if time.monotonic() > deadline:
                raise
        time.sleep(5 * _POLL_SECONDS)
