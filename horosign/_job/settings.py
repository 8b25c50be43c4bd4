"""The settings, read from the environment once by `init()`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

LOG_LEVELS = ("trace", "debug", "info", "warning", "error", "fatal")
GPU_TRANSPORTS = ("auto", "nccl", "mpi")  # In the order of the engine's GpuTransport.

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
    gpu_transport: int
    log_warnings: bool
    log_time: bool
    timeline: str | None
    comm_info: bool
    min_np: int  # 0: the job ends with its first dead rank.
    reset_limit: int | None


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

    def choice(self, suffix: str, default: str, choices: Sequence[str]) -> int:
        name, text = self.find(suffix)
        if name and text.lower() not in choices:
            raise ValueError(f"{name} is {text!r}; set it to one of {', '.join(choices)}")
        return choices.index(text.lower() or default)

    def switch(self, suffix: str) -> bool:
        return bool(self.choice(suffix, "0", ("0", "1", "false", "true", "no", "yes")) % 2)


def read_settings(environ: Mapping[str, str]) -> Settings:
    variables = _Variables(environ)
    checks_stalls = not variables.switch("STALL_CHECK_DISABLE")
    warning = variables.number("STALL_CHECK_TIME_SECONDS", 60, 0, _MAX_SECONDS)
    shutdown = variables.number("STALL_SHUTDOWN_TIME_SECONDS", 0, 0, _MAX_SECONDS)
    timeline = variables.find("TIMELINE")[1]
    reset_limit = int(variables.number("RESET_LIMIT", -1, 0, 10**9))
    return Settings(
        fusion_bytes=int(variables.number("FUSION_THRESHOLD", 16 << 20, 0, _MAX_FUSION_BYTES)),
        stall_warning_seconds=warning if checks_stalls else 0,
        stall_shutdown_seconds=shutdown if checks_stalls else 0,
        timeout_seconds=variables.number(
            "TIMEOUT_SECONDS", 300, _MIN_TIMEOUT_SECONDS, _MAX_SECONDS
        ),
        gpu_transport=variables.choice("GPU_TRANSPORT", "auto", GPU_TRANSPORTS),
        log_warnings=variables.choice("LOG_LEVEL", "warning", LOG_LEVELS)
        <= LOG_LEVELS.index("warning"),
        log_time=not variables.switch("LOG_HIDE_TIME"),
        timeline=None if timeline in ("", "DYNAMIC") else timeline,
        comm_info=variables.switch("COMM_INFO"),
        min_np=int(variables.number("MIN_NP", 0, 0, 10**9)),
        reset_limit=None if reset_limit < 0 else reset_limit,
    )
