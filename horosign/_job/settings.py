"""The settings, read from the environment once by `init()`."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from horosign._job.addresses import parsed

LOG_LEVELS = ("trace", "debug", "info", "warning", "error", "fatal")
GPU_TRANSPORTS = ("auto", "nccl", "mpi")  # In the order of the engine's GpuTransport.
TRANSPORTS = ("auto", "mpi", "zmq")
SECRET = "HOROSIGN_SECRET"  # Read only where the keys are made, so that no record holds it.

_MAX_FUSION_BYTES = 1 << 34
_MAX_SECONDS = 10**9
# Below this, a rank that merely lost its core for a moment would be taken for frozen.
_MIN_TIMEOUT_SECONDS = 0.5


@dataclass(frozen=True)
class Settings:
    fusion_bytes: int
    stall_warning_seconds: float  # 0 is never.
    stall_shutdown_seconds: float  # 0 is never.
    timeout_seconds: float
    swarm_patience_seconds: float  # 0: a founder chooses it by the size of the model.
    gpu_transport: int
    log_warnings: bool
    log_time: bool
    timeline: str | None
    comm_info: bool
    min_np: int  # 0: the job ends with its first dead rank.
    reset_limit: int | None
    transport: str
    interface: str | None
    ports: tuple[int, int]  # The first and the last. (0, 0) is any.
    address: str | None
    outer_port: int  # Where a port mapping shows the first of `ports`. 0: it keeps their numbers.


class _Variables:
    """HOROSIGN_X, or else HOROVOD_X. An empty value counts as unset."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ

    def find(self, suffix: str) -> tuple[str, str]:
        for name in (f"HOROSIGN_{suffix}", f"HOROVOD_{suffix}"):
            if value := self._environ.get(name, "").strip():
                return name, value
        return "", ""

    def number(self, suffix: str, default: float, least: float, most: float) -> float:
        name, text = self.find(suffix)
        try:
            value = float(text) if name else default
        except ValueError:
            value = float("nan")
        if name and not least <= value <= most:
            raise ValueError(f"{name} is {text!r}; set it to a number from {least} to {most}")
        return value

    def choice(self, suffix: str, default: str, choices: Sequence[str]) -> str:
        name, text = self.find(suffix)
        if name and text.lower() not in choices:
            raise ValueError(f"{name} is {text!r}; set it to one of {', '.join(choices)}")
        return text.lower() or default

    def switch(self, suffix: str) -> bool:
        value = self.choice(suffix, "0", ("0", "1", "false", "true", "no", "yes"))
        return value in ("1", "true", "yes")


def _ports(variables: _Variables) -> tuple[int, int]:
    name, text = variables.find("PORTS")
    if not name:
        return 0, 0
    if match := re.fullmatch(r"(\d{1,5})(?:-(\d{1,5}))?", text):
        first, last = int(match[1]), int(match[2] or match[1])
        if 0 < first <= last < 1 << 16:
            return first, last
    raise ValueError(
        f"{name} is {text!r}; set it to a range such as 29600-29607, with a port for each rank of "
        "a host"
    )


def _address(variables: _Variables, ports: tuple[int, int]) -> tuple[str | None, int]:
    name, text = variables.find("ADDRESS")
    if not name:
        return None, 0
    if parsed(text) is not None:
        return text, 0
    if match := re.fullmatch(r"(?:([\w.-]+)|\[([\da-fA-F:.]+)\])(?::(\d{1,5}))?", text):
        port = int(match[3] or 0)
        if match[3] is None or (ports[0] and 0 < port < (1 << 16) - (ports[1] - ports[0])):
            return match[1] or match[2], port
    raise ValueError(
        f"{name} is {text!r}; set it to a host, or to host:port if that port is mapped to the "
        "first of HOROSIGN_PORTS"
    )


def read_settings(environ: Mapping[str, str]) -> Settings:
    variables = _Variables(environ)
    checks_stalls = not variables.switch("STALL_CHECK_DISABLE")
    warning = variables.number("STALL_CHECK_TIME_SECONDS", 60, 0, _MAX_SECONDS)
    shutdown = variables.number("STALL_SHUTDOWN_TIME_SECONDS", 0, 0, _MAX_SECONDS)
    timeline = variables.find("TIMELINE")[1]
    reset_limit = int(variables.number("RESET_LIMIT", -1, 0, 10**9))
    ports = _ports(variables)
    address, outer_port = _address(variables, ports)
    return Settings(
        fusion_bytes=int(variables.number("FUSION_THRESHOLD", 16 << 20, 0, _MAX_FUSION_BYTES)),
        stall_warning_seconds=warning if checks_stalls else 0,
        stall_shutdown_seconds=shutdown if checks_stalls else 0,
        timeout_seconds=variables.number(
            "TIMEOUT_SECONDS", 300, _MIN_TIMEOUT_SECONDS, _MAX_SECONDS
        ),
        swarm_patience_seconds=variables.number("SWARM_PATIENCE_SECONDS", 0, 1, _MAX_SECONDS),
        gpu_transport=GPU_TRANSPORTS.index(
            variables.choice("GPU_TRANSPORT", "auto", GPU_TRANSPORTS)
        ),
        log_warnings=variables.choice("LOG_LEVEL", "warning", LOG_LEVELS) not in ("error", "fatal"),
        log_time=not variables.switch("LOG_HIDE_TIME"),
        timeline=None if timeline in ("", "DYNAMIC") else timeline,
        comm_info=variables.switch("COMM_INFO"),
        min_np=int(variables.number("MIN_NP", 0, 0, 10**9)),
        reset_limit=None if reset_limit < 0 else reset_limit,
        transport=variables.choice("TRANSPORT", "auto", TRANSPORTS),
        interface=variables.find("INTERFACE")[1] or None,
        ports=ports,
        address=address,
        outer_port=outer_port,
    )
