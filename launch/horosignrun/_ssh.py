"""Reaching other hosts: the ssh command, and the check that each host answers."""

import fcntl
import math
import os
import shlex
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

from horosignrun._errors import JobFailed, Refusal

_SIOCGIFADDR = 0x8915
_AT_ONCE = 128


def is_local(host: str) -> bool:
    """Whether `host` is plainly this machine. No name server is asked."""
    me = socket.gethostname()
    names = {"localhost", me, me.partition(".")[0]}
    with socket.socket() as handle:
        for _, interface in socket.if_nameindex():
            try:
                reply = fcntl.ioctl(handle, _SIOCGIFADDR, os.fsencode(interface).ljust(40, b"\0"))
            except OSError:  # no address
                continue
            names.add(socket.inet_ntoa(reply[20:24]))
    return host in names


def _is_strict(ssh: list[str], host: str, seconds: float) -> bool:
    """Whether the user's own configuration refuses a key of `host` that it has not seen."""
    try:
        settings = subprocess.run(
            [*ssh, "-G", host], stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds
        )
    except OSError:  # `check_hosts` will say so.
        return False
    except subprocess.TimeoutExpired:
        return True
    return b"stricthostkeychecking true" in settings.stdout.splitlines()


def command(hosts: list[str], port: int | None, identity: str | None, seconds: float) -> list[str]:
    try:
        words = shlex.split(os.environ.get("HOROSIGN_SSH_COMMAND", "")) or ["ssh"]
    except ValueError as error:
        raise Refusal(f"cannot read HOROSIGN_SSH_COMMAND: {error}") from None
    # Nobody can answer a prompt. A new host's key is recorded; a changed one is still refused.
    # An option here would override the user's configuration, so a stricter one is left in force.
    is_openssh = os.path.basename(words[0]) == "ssh"
    if not (is_openssh and any(_is_strict(words, host, seconds) for host in hosts)):
        words += ["-o", "StrictHostKeyChecking=accept-new"]
    words += ["-o", "BatchMode=yes"]
    words += ["-o", f"ConnectTimeout={math.ceil(seconds)}", "-o", "LogLevel=ERROR"]
    if port is not None:
        words += ["-p", str(port)]
    if identity is not None:
        path = os.path.abspath(os.path.expanduser(identity))
        if not os.path.isfile(path):
            raise Refusal(f"the ssh identity file {identity} does not exist")
        words += ["-i", path]
    return words


def check_hosts(hosts: list[str], ssh: list[str], needed: list[str], seconds: float) -> None:
    """Fail within `seconds`, naming each host that is unreachable or lacks a needed file."""
    deadline = time.monotonic() + seconds

    def fault(host: str) -> str | None:
        try:
            done = subprocess.run(
                [*ssh, host, shlex.join(["ls", "-dL", *needed])],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=max(0, deadline - time.monotonic()),
            )
        except subprocess.TimeoutExpired:
            return (
                f"cannot reach {host}: no answer within {seconds:g} s; "
                "check its name and network, or raise --start-timeout"
            )
        except OSError as error:
            return f"cannot reach {host}: cannot run {ssh[0]} ({error.strerror}); install OpenSSH"
        said = done.stderr.strip().rpartition("\n")[2]
        if done.returncode == 255:  # ssh's own failure
            return f"cannot reach {host}: {said}; `ssh {host} true` must work without a prompt"
        if done.returncode:
            return (
                f"{host} lacks part of the installation ({said}); "
                "install Python, MPI and horosign at the same paths on every host"
            )
        return None

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        if faults := list(filter(None, pool.map(fault, hosts))):
            raise JobFailed("\n".join(faults))
