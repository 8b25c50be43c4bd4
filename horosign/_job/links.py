"""From a store to a mesh: who is on which host, where each listens, and with which keys."""

from __future__ import annotations

import hashlib
import os
import socket
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from horosign import _core
from horosign._errors import HorosignError, MismatchError, RankLostError
from horosign._job import addresses
from horosign._job.addresses import Endpoint
from horosign._job.quorum import Membership
from horosign._job.settings import SECRET, Settings
from horosign._job.store import Store


class Presence(NamedTuple):
    """What a rank says of itself before it listens."""

    hostname: str
    network: str  # Equal for ranks that share a loopback interface.
    node: str  # The launcher's number for the host. Containers on a host's network differ in it.
    source: str  # Its address on the way to the store, or "".


class Listener(NamedTuple):
    """Where a rank listens, and where other hosts reach that; or why it could not."""

    host: str = ""
    port: str = ""
    outer_host: str = ""
    outer_port: str = ""
    has_secret: str = ""  # "yes", or empty.
    error: str = ""


class Links(NamedTuple):
    mesh: _core.Mesh
    own: Presence
    peers: list[Endpoint]  # As this rank reaches them.
    trusts_peers: bool  # Whether they have shown the secret, or are all on this host.
    membership: Membership  # By the ranks of the mesh.


def connect(store: Store, ranks: Sequence[int], settings: Settings) -> Links:
    """Link the launch's `ranks`, which all call it. The mesh numbers them in this order."""
    seconds, position = settings.timeout_seconds, ranks.index(store.rank)
    library = _library()
    store.reach(seconds)
    own = _presence(store.source)
    job, entries = store.gather("hosts", ranks, own, seconds)
    if len(entries) != len(ranks):
        raise MismatchError(
            f"rank {store.rank} was started as one of {len(ranks)} ranks, but rank {ranks[0]} as "
            f"one of {len(entries)}; give all ranks the same WORLD_SIZE"
        )
    everyone = [Presence(*entry) for entry in entries]
    try:
        mesh, listener = _listen(library, job, own, everyone, settings)
    except RuntimeError as error:
        store.gather("ports", ranks, Listener(error=str(error)), seconds)  # Spares them the wait.
        raise HorosignError(f"rank {store.rank} on {own.hostname} cannot listen: {error}") from None
    try:
        listeners = [Listener(*e) for e in store.gather("ports", ranks, listener, seconds)[1]]
        if len(listeners) != len(ranks):
            raise RankLostError(
                "the ranks that registered at MASTER_ADDR:MASTER_PORT are not this job's, so "
                "another job may be using that port; choose another MASTER_PORT"
            )
        peers = [_endpoint(own, *each) for each in zip(ranks, everyone, listeners, strict=True)]
        _refuse_public_links(ranks, everyone, listeners, store.rank)
        mesh.connect(job, position, peers, seconds)
    except BaseException as error:
        mesh.close(f"{type(error).__name__}: {error}")
        if isinstance(error, _core.LinkError):
            raise RankLostError(". ".join(str(error).splitlines())) from None
        raise
    # A stranger can claim this host's name in the store, but cannot listen at its address.
    is_one_host = set(everyone) == {own} and all(addresses.is_ours(peer.host) for peer in peers)
    trusts_peers = SECRET in os.environ or is_one_host
    return Links(mesh, own, peers, trusts_peers, Membership(list(range(len(ranks)))))


def _refuse_public_links(
    ranks: Sequence[int], everyone: Sequence[Presence], listeners: Sequence[Listener], own: int
) -> None:
    """Before any link is made. A rank that has a secret names the one that lacks it."""
    hosts = {(p.network, each.outer_host) for p, each in zip(everyone, listeners, strict=True)}
    public = addresses.public_among([address for _, address in hosts])
    lacking = [rank for rank, each in zip(ranks, listeners, strict=True) if not each.has_secret]
    if SECRET not in os.environ:  # What the store says of this rank is not to be trusted.
        lacking.insert(0, own)
    if public and lacking:
        raise HorosignError(
            f"this job would run over the public address {public[0]}, and rank {lacking[0]} has no "
            f"secret, so anyone on the way could read it or join in; set {SECRET} to the same long "
            "random string on all hosts"
        )


def host_names(everyone: Sequence[Presence]) -> list[str]:
    """Each rank's hostname, with a number after it where several hosts have the same."""
    hosts = list(dict.fromkeys(everyone))
    namesakes = Counter(host.hostname for host in hosts)
    names = {
        host: host.hostname if namesakes[host.hostname] == 1 else f"{host.hostname}#{number}"
        for number, host in enumerate(hosts)
    }
    return [names[presence] for presence in everyone]


def listening_address(own: Presence, everyone: Sequence[Presence], interface: str | None) -> str:
    if interface:
        return addresses.of_interface(interface, prefers_ipv6=":" in own.source)
    others = [other for other in everyone if other.network != own.network]
    if not others:
        return "::1" if own.source == "::1" else "127.0.0.1"
    # On the store's own host, MASTER_ADDR is often a name for loopback.
    routes = (addresses.source_for(o.source) for o in others if addresses.parsed(o.source))
    for source in (own.source, *routes):
        if source and not addresses.is_loopback(source):
            return source
    raise HorosignError(
        "the route to MASTER_ADDR does not show which of its network interfaces reaches the other "
        "hosts; name that interface in HOROSIGN_INTERFACE"
    )


def _library() -> str:
    try:
        from zmq.backend.cython import _zmq
    except ImportError as error:
        raise HorosignError(
            f"ZeroMQ could not be loaded; run `pip install 'pyzmq>=26'`. The loader said: {error}"
        ) from error
    return str(_zmq.__file__)


def _presence(source: str) -> Presence:
    # Machines that were cloned while running share all of this but their address.
    boot = Path("/proc/sys/kernel/random/boot_id")
    facts = [boot.exists() and boot.read_text(), os.stat("/proc/self/ns/net").st_ino, source]
    network = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
    return Presence(socket.gethostname(), network, os.getenv("GROUP_RANK", ""), source)


def _keys(job: bytes) -> tuple[bytes, bytes] | None:
    """A recorded handshake lets a secret be guessed at leisure, so each guess is made dear."""
    if SECRET not in os.environ:
        return None
    keys = hashlib.scrypt(
        os.environb[SECRET.encode()].strip(), salt=job, n=1 << 15, r=8, p=1, maxmem=1 << 26
    )
    return keys[:32], keys[32:]


def _listen(
    library: str, job: bytes, own: Presence, everyone: Sequence[Presence], settings: Settings
) -> tuple[_core.Mesh, Listener]:
    host = outer_host = listening_address(own, everyone, settings.interface)
    if settings.address:
        outer_host = addresses.resolved(settings.address, prefers_ipv6=":" in host)
    mesh = _core.Mesh(library, host, settings.ports, _keys(job))
    port = mesh.port()
    shift = settings.outer_port - settings.ports[0] if settings.outer_port else 0
    has_secret = "yes" if SECRET in os.environ else ""
    return mesh, Listener(host, str(port), outer_host, str(port + shift), has_secret)


def _endpoint(own: Presence, rank: int, theirs: Presence, listener: Listener) -> Endpoint:
    who = f"rank {rank} on {theirs.hostname}"
    if listener.error:
        raise RankLostError(f"{who} cannot listen: {listener.error}")
    # A port mapping seldom works from its inside.
    host, port = listener[:2] if theirs.network == own.network else listener[2:4]
    if addresses.parsed(host) is None or not port.isdecimal() or not 0 < int(port) < 1 << 16:
        raise RankLostError(
            f"the store gives {host!r} and {port!r} as the address and port of {who}, which is not "
            "valid; check that no other program uses MASTER_PORT"
        )
    return Endpoint(host, int(port))
