"""Where a rank listens, and where its peers look for it. Nothing here sends a packet."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import ipaddress
import os
import socket
from collections.abc import Sequence
from typing import NamedTuple

from horosign._errors import HorosignError

_SIOCGIFADDR = 0x8915


class Endpoint(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parsed(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_loopback(host: str) -> bool:
    address = parsed(host)
    return host == "localhost" if address is None else address.is_loopback


def public_among(hosts: Sequence[str]) -> list[str]:
    """The public addresses that links between `hosts` use. Two hosts may be mapped to one."""
    public = {host for host in hosts if (address := parsed(host)) and address.is_global}
    return sorted(public) if len(hosts) > 1 else []


def source_for(host: str) -> str | None:
    """This host's address on the route to the address `host`, if there is a route."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))  # For UDP this only consults the routing table.
        return str(probe.getsockname()[0])
    return None


def of_interface(name: str, prefers_ipv6: bool) -> str:
    """The address that HOROSIGN_INTERFACE stands for: an interface's name, or an address."""
    if (address := parsed(name)) is not None:
        if address.is_unspecified or not is_ours(str(address)):
            raise HorosignError(
                f"HOROSIGN_INTERFACE is {name!r}, which is not an address of "
                f"{socket.gethostname()}; set it to the name or address of a local interface. An "
                "address that a router or a container forwards to this host belongs in "
                "HOROSIGN_ADDRESS"
            )
        return str(address)
    found = [_ipv4_of(name), _ipv6_of(name)]
    if chosen := next(filter(None, found[::-1] if prefers_ipv6 else found), None):
        return chosen
    usable = [known for _, known in socket.if_nameindex() if _ipv4_of(known) or _ipv6_of(known)]
    raise HorosignError(
        f"HOROSIGN_INTERFACE is {name!r}, but {socket.gethostname()} has no such interface with "
        f"an address; name one of {', '.join(usable)}"
    )


def resolved(name: str, prefers_ipv6: bool) -> str:
    """The address that HOROSIGN_ADDRESS stands for."""
    try:
        found = [str(each[4][0]) for each in socket.getaddrinfo(name, 0, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError) as error:
        raise HorosignError(
            f"HOROSIGN_ADDRESS names {name!r}, which cannot be resolved ({error}); give the "
            "address at which the other hosts reach this one"
        ) from None
    return min(found, key=lambda address: (":" in address) != prefers_ipv6)


def is_ours(address: str) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
            probe.bind((address, 0))
    except OSError as error:
        return error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
    return True


def _ipv4_of(interface: str) -> str | None:
    request = os.fsencode(interface)[:16].ljust(40, b"\0")
    with contextlib.suppress(OSError), socket.socket() as handle:
        return socket.inet_ntoa(fcntl.ioctl(handle, _SIOCGIFADDR, request)[20:24])
    return None


def _ipv6_of(interface: str) -> str | None:
    with contextlib.suppress(OSError), open("/proc/net/if_inet6") as table:
        for digits, *_, name in map(str.split, table):
            address = ipaddress.IPv6Address(int(digits, 16))
            # A link-local address means nothing to a peer without the name of its own interface.
            if name == interface and not address.is_link_local:
                return str(address)
    return None
