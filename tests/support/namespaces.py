"""Several hosts on one machine: a network namespace each, joined by a bridge that leads nowhere.

    with namespaces.cluster(2, rate="1gbit") as hosts:
        before = hosts[0].tx_bytes()
        subprocess.run(hosts.horosignrun([sys.executable, "train.py"]), timeout=60)

Tests and benchmarks share this module, so it does not use pytest. It needs root, iproute2 and
util-linux; see `unavailable`. The namespaces have no names: each lasts as long as a process that
waits on a pipe from this one. So clusters cannot collide, and no name is ever left behind.
"""

import contextlib
import functools
import itertools
import os
import re
import secrets
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

INTERFACE = "eth0"
SSHD = "/usr/sbin/sshd"
NFT = "/usr/sbin/nft"
STORE_PORT, RANK_PORTS = 29500, "29600-29607"  # Those of docs/guides/two-machines.md.

Word = str | int | Path
_port_numbers = itertools.count(os.getpid() * 997)


def _run(command: Sequence[Word], script: str = "") -> str:
    words = [str(word) for word in command]
    environment = {**os.environ, "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
    done = subprocess.run(
        words, input=script, env=environment, capture_output=True, text=True, timeout=30
    )
    if done.returncode:
        raise OSError(f"{shlex.join(words)} failed: {done.stderr.strip()}")
    return done.stdout


def unused_port() -> int:
    """One that stays free: the kernel hands out higher ones, and each process counts on its own."""
    while True:
        port = 10_000 + next(_port_numbers) % 19_000
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


@functools.cache
def unavailable() -> str | None:
    """Why no cluster can be made here, as a reason to skip; None if one can."""
    try:
        with cluster(1, rate="1gbit"):
            return None
    except OSError as error:
        return f"needs the right to make network namespaces ({error})"


@dataclass(frozen=True)
class Host:
    name: str
    address: str
    _holder: int  # the process that keeps its namespaces alive

    def command(self, command: Sequence[Word]) -> list[str]:
        """The command that runs `command` on this host, in the caller's directory."""
        # Entering a mount namespace moves a process to its root, so the directory is set again.
        enter = f'exec nsenter -t {self._holder} --net --uts --mount env -C "$(pwd -P)" "$@"'
        return ["sh", "-c", enter, "sh", *map(str, command)]

    def namespaces(self) -> list[str]:
        """The files by which a process of one thread can move here with `setns`."""
        return [f"/proc/{self._holder}/ns/{kind}" for kind in ("net", "uts", "mnt")]

    def shell(self, script: str) -> str:
        """Run a short shell script here, and return what it printed."""
        return _run(self.command(["sh", "-e"]), script)

    def tx_bytes(self) -> int:
        """What this host has sent, headers included, as the kernel counted it."""
        counter = f"/proc/{self._holder}/root/sys/class/net/{INTERFACE}/statistics/tx_bytes"
        return int(Path(counter).read_text())

    def set_link(self, *, up: bool) -> None:
        self.shell(f"ip link set {INTERFACE} {'up' if up else 'down'}")

    def processes(self) -> list[int]:
        """The live processes on this host."""
        here = os.readlink(f"/proc/{self._holder}/ns/net")
        found = []
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with contextlib.suppress(OSError):
                if pid != self._holder and os.readlink(f"/proc/{pid}/ns/net") == here:
                    found.append(pid)
        return found

    def crash(self) -> None:
        """Kill every process on this host."""
        for _ in range(500):
            if not (pids := self.processes()):
                return
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.01)


class Cluster(Sequence[Host]):
    """The hosts, which are named host0, host1 and so on."""

    def __init__(self, directory: Path, cleanup: contextlib.ExitStack) -> None:
        self._directory = directory
        self._cleanup = cleanup
        self._hosts: list[Host] = []
        self._ssh = [str(directory / "agent")]
        self.ssh_port: int | None = None  # both set by `start_sshd`
        self.ssh_key: Path | None = None

    def __len__(self) -> int:
        return len(self._hosts)

    def __getitem__(self, index: int) -> Host:  # type: ignore[override]
        return self._hosts[index]

    def _make_host(self, name: str, address: str) -> Host:
        command = ["unshare", "--net", "--uts", "--mount", "sh", "-c", "echo; exec cat"]
        pipe = subprocess.PIPE
        holder = self._cleanup.enter_context(
            subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True)
        )
        assert holder.stdout and holder.stderr
        if not holder.stdout.readline():  # once it speaks, it has left this machine's namespaces
            raise OSError(holder.stderr.read().decode().strip())
        host = Host(name, address, holder.pid)
        self._cleanup.callback(holder.kill)
        self._cleanup.callback(host.crash)
        return host

    def _lay_cables(self, round_trip: float) -> None:
        if not round_trip:
            for host in self:
                peer = f"peer name {INTERFACE} netns {host._holder}"
                self._switch.shell(f"ip link add {host.name} type veth {peer}")
            return
        # A round trip passes two hosts' cables, each twice.
        ends = [f"{at._holder}:{device}" for at, device in self._link_ends()]
        program = Path(__file__).with_name("delay_line.py")
        command, pipe = [sys.executable, str(program), str(round_trip / 4), *ends], subprocess.PIPE
        line = self._cleanup.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe))
        self._cleanup.callback(line.kill)
        if not (line.stdout and line.stdout.readline()):
            raise OSError("cannot make tap devices, which need /dev/net/tun")

    def _build(self, count: int, rate: str | None, round_trip: float) -> None:
        addresses = {f"host{index}": f"10.77.0.{index + 1}" for index in range(count)}
        names = self._directory / "hosts"
        names.write_text(
            "127.0.0.1 localhost\n" + "".join(f"{a} {n}\n" for n, a in addresses.items())
        )
        switch = self._switch = self._make_host("switch", "")
        switch.shell("ip link add bridge0 up type bridge; mount -t sysfs sysfs /sys")
        self._hosts += [self._make_host(name, address) for name, address in addresses.items()]
        self._lay_cables(round_trip)
        for host, (name, address) in zip(self, addresses.items(), strict=True):
            switch.shell(f"ip link set {name} master bridge0 up")
            # A sysfs of its own, since UCX and NCCL look for interfaces there.
            host.shell(f"""
                hostname {name}
                mount --bind {shlex.quote(str(names))} /etc/hosts
                mount -t sysfs sysfs /sys
                ip link set lo up
                ip link set {INTERFACE} addrgenmode none
                ip address add {address}/24 dev {INTERFACE}
                ip link set {INTERFACE} up
            """)
        if rate:
            _run(["sh", "-ec", self.shaping(rate)])
        # Stands in for ssh: skips the options, then gives the rest to a shell on the host.
        shells = {f"{h.name}|{h.address}": shlex.join(h.command(["sh", "-c"])) for h in self}
        cases = "".join(f'{names}) shift; exec {sh} "$*";;\n' for names, sh in shells.items())
        agent = self._directory / "agent"
        agent.write_text(
            '#!/bin/sh\nwhile case "$1" in -[opi]) shift;; -*) ;; *) false;; esac; do shift; done\n'
            f'case "$1" in\n{cases}esac\necho "no such host: $1" >&2; exit 255\n'
        )
        agent.chmod(0o700)

    def _link_ends(self) -> list[tuple[Host, str]]:
        return [end for host in self for end in ((self._switch, host.name), (host, INTERFACE))]

    def shaping(self, rate: str, burst: str = "128kb") -> str:
        """The shell script that gives both ends of every link this rate. Any host may run it."""
        shape = ["root", "tbf", "rate", rate, "burst", burst, "limit", "16mb"]
        return "\n".join(
            shlex.join(at.command(["tc", "qdisc", "replace", "dev", device, *shape]))
            for at, device in self._link_ends()
        )

    def keep_packet_order(self) -> None:
        """Make every link deliver packets in the order sent, as a cable does.

        A virtual link queues a packet on whichever core sent it, so packets overtake each other.
        TCP takes that for loss and sends them again, and `tx_bytes` counts them twice. Here one
        core receives for all links, which is no setting to measure speed in.
        """
        for at, device in self._link_ends():
            at.shell(f"echo 1 | tee /sys/class/net/{device}/queues/rx-*/rps_cpus")

    def follow_the_manual(self) -> dict[str, str]:
        """Make these stock machines with the manual's ports open, and return its variables.

        Each host's name then resolves to loopback, as on Debian and Ubuntu, and to nothing on the
        others. Any other connection between them is dropped, and counted in `blocked`.
        """
        for host in self:
            names = self._directory / f"hosts of {host.name}"
            names.write_text(f"127.0.0.1 localhost\n127.0.1.1 {host.name}\n")
            ports = f"{STORE_PORT}, {RANK_PORTS}" if host is self[0] else RANK_PORTS
            host.shell(f"""
                mount --bind {shlex.quote(str(names))} /etc/hosts
                {NFT} 'table inet firewall {{ chain input {{ type filter hook input priority 0;
                    iifname lo accept; tcp dport {{ {ports} }} accept;
                    tcp flags & (syn|ack) == syn counter drop; }}; }}'
            """)
        return {
            "MASTER_ADDR": self[0].address,
            "MASTER_PORT": str(STORE_PORT),
            "HOROSIGN_PORTS": RANK_PORTS,
            "HOROSIGN_SECRET": secrets.token_hex(),
        }

    def blocked(self) -> int:
        """How many tries to connect the firewalls of `follow_the_manual` have dropped."""
        rules = "".join(host.shell(f"{NFT} list ruleset") for host in self)
        return sum(map(int, re.findall(r"counter packets (\d+)", rules)))

    def start_sshd(self, port: int = 2222) -> None:
        """Run a real sshd on each host, with throwaway keys. `horosignrun` then goes through it."""
        keys = self._directory / "ssh keys"
        keys.mkdir()
        for name in ("host", "user"):
            _run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", keys / name])
        settings = self._directory / "sshd_config"
        settings.write_text(
            f'Port {port}\nHostKey "{keys}/host"\nAuthorizedKeysFile "{keys}/user.pub"\n'
            "PermitRootLogin prohibit-password\nPasswordAuthentication no\nUsePAM no\n"
            "StrictModes no\nPidFile none\nKexAlgorithms curve25519-sha256\n"
        )
        for host in self:
            # sshd insists on /run/sshd. This /run is the host's own, so the machine's is untouched.
            host.shell(f"mount -t tmpfs tmpfs /run; mkdir /run/sshd; {SSHD} -f {settings}")
            deadline = time.monotonic() + 10
            while f":{port:04X} " not in Path(f"/proc/{host._holder}/net/tcp").read_text():
                if time.monotonic() > deadline:
                    raise OSError(f"sshd on {host.name} is not listening")
                time.sleep(0.01)
        known = f"UserKnownHostsFile={self._directory}/known_hosts"
        self._ssh = ["ssh", "-F", "/dev/null", "-o", known, "-o", "IdentitiesOnly=yes"]
        self.ssh_port, self.ssh_key = port, keys / "user"

    def environment(self) -> dict[str, str]:
        """The variables that a job across these hosts needs."""
        return {
            "HOROSIGN_SSH_COMMAND": shlex.join(self._ssh),
            "GLOO_SOCKET_IFNAME": INTERFACE,
            "MASTER_ADDR": self[0].address,
            # Otherwise an MPI may notice that the hosts share memory, and bypass the link.
            "OMPI_MCA_pml": "ob1",
            "OMPI_MCA_btl": "self,vader,tcp",
            "UCX_TLS": "tcp,self",
            "FI_PROVIDER": "tcp",
        }

    def horosignrun(
        self,
        command: Sequence[Word],
        *,
        slots: int = 1,
        flags: Sequence[Word] = (),
        python: Word = sys.executable,
    ) -> list[str]:
        """The command that starts `slots` ranks on every host, from the first.

        Each host believes that it has all the cores, so ranks get one thread unless
        OMP_NUM_THREADS is set. `python` chooses the environment, and so the MPI.
        """
        variables = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")}
        variables |= self.environment()
        hosts = ",".join(f"{host.name}:{slots}" for host in self)
        launcher = [python, "-m", "horosignrun", "-np", slots * len(self), "-H", hosts]
        if self.ssh_port and self.ssh_key:
            launcher += ["-p", self.ssh_port, "-i", self.ssh_key]
        assignments = [f"{name}={value}" for name, value in variables.items()]
        return self[0].command(["env", *assignments, *launcher, *flags, *command])


@contextlib.contextmanager
def cluster(count: int, *, rate: str | None = None, round_trip: float = 0) -> Iterator[Cluster]:
    """Make `count` hosts, with links of `rate` each way (as tc writes it: "100mbit", "1gbit").

    A `round_trip` between two hosts takes that many seconds. On the way out, whatever still runs
    on the hosts is killed.
    """
    with contextlib.ExitStack() as cleanup:
        directory = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="horosign-hosts-"))
        hosts = Cluster(Path(directory), cleanup)
        hosts._build(count, rate, round_trip)
        yield hosts
