"""The command line: which flags there are, and the variables that they become."""

import argparse
import math
import re
import shlex
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from horosignrun._errors import Refusal

MAX_RANKS = 1_000_000

_SWITCHES_WITH_NO = (
    "autotune",
    "hierarchical-allreduce",
    "hierarchical-allgather",
    "torus-allreduce",
    "timeline-mark-cycles",
    "mpi-threads-disable",
)
# Horovod's flags that have no effect here, and how many values each takes.
_IGNORED = {
    **dict.fromkeys(("--gloo", "--disable-cache"), 0),
    **{f"--{no}{name}": 0 for name in _SWITCHES_WITH_NO for no in ("", "no-")},
    **dict.fromkeys(("--cycle-time-ms", "--cache-capacity", "--num-nccl-streams"), 1),
    **dict.fromkeys(("--thread-affinity", "--gloo-timeout-seconds", "--elastic-timeout"), 1),
    **dict.fromkeys(("--max-np", "--max-num-proc", "--slots-per-host"), 1),
    **dict.fromkeys(("--autotune-log-file", "--autotune-warmup-samples"), 1),
    **dict.fromkeys(("--autotune-steps-per-sample", "--autotune-bayes-opt-max-samples"), 1),
    "--autotune-gaussian-process-noise": 1,
    "--blacklist-cooldown-range": 2,
}
_REFUSED = {
    "--host-discovery-script": "a job can shrink (--min-np) but not grow; list its hosts with -H",
    "--jsrun": "start the job with jsrun itself, or leave the flag out to use mpirun",
    "--config-file": "give each setting as a flag",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{message}; see horosignrun --help")


class _Unsupported(argparse.Action):
    def __call__(
        self, parser: Any, namespace: argparse.Namespace, values: Any, flag: str | None = None
    ) -> None:
        if flag in _REFUSED:
            raise Refusal(f"{flag} is not supported: {_REFUSED[flag]}")
        if any(re.match(r"-[\d.]", value) for value in values):
            raise Refusal(f"{flag} cannot be negative")
        namespace.ignored = [*namespace.ignored, flag]


def _integer(least: int, most: int = 2**31 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if text.strip().isdecimal() and len(text) < 20 and least <= int(text) <= most:
            return int(text)
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")

    return parse


def amount(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value <= 1e9:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 1e9")
    return int(value) if value.is_integer() else value


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"cannot split {text!r}: {error}") from None


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _add_job_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the job").add_argument
    add("-np", "--num-proc", type=_integer(1, MAX_RANKS), metavar="N", help="ranks (required)")
    add("-H", "--hosts", metavar="HOST:SLOTS,...", help="default: this host, with N slots")
    add("-hostfile", "--hostfile", metavar="FILE", help="lines such as 'host slots=4'")
    add("-p", "--ssh-port", type=_integer(1, 65535), metavar="PORT")
    add("-i", "--ssh-identity-file", metavar="FILE")
    add("--start-timeout", type=amount, metavar="SECONDS", help="time to reach the hosts (30)")
    add("--max-restarts", type=_integer(0), default=0, metavar="K", help="relaunch a failed job")
    add("--dry-run", action="store_true", help="print the mpirun line and start nothing")
    add("--verbose", action="store_true", help="print the mpirun line, and all that MPI says")
    add("--output-filename", metavar="DIR", help="also write DIR/rank.R/stdout and stderr")
    add(
        "-prefix-timestamp",
        "--prefix-output-with-timestamp",
        dest="timestamps",
        action="store_true",
        help="put the time before each line",
    )
    add = parser.add_argument_group("MPI and the network").add_argument
    add("--mpi", action="store_true", help="the default")
    add("--mpi-args", type=_words, default=[], metavar="'...'", help="passed on to mpirun")
    add("--binding-args", type=_words, metavar="'...'", help="in place of --bind-to none")
    add("--tcp", action="store_true", help="use TCP only")
    add(
        "--network-interface",
        "--network-interfaces",
        dest="interfaces",
        type=_names,
        action="extend",
        default=[],
        metavar="NAME,...",
        help="for MPI and NCCL; repeatable",
    )


def _add_settings(parser: argparse.ArgumentParser) -> None:
    """Flags whose destination is a variable that the ranks read."""
    group = parser.add_argument_group("settings (each sets the variable shown)")

    def add(suffix: str, text: str, *flags: str, **how: Any) -> None:
        name = f"HOROSIGN_{suffix}"
        group.add_argument(*flags, dest=name, help=f"{text} [{name}]", **how)

    def switch(suffix: str, value: int, text: str, *flags: str) -> None:
        add(suffix, text, *flags, action="store_const", const=value)

    def seconds(suffix: str, text: str, flag: str) -> None:
        add(suffix, text, flag, type=amount, metavar="SECONDS")

    def megabytes(text: str) -> int:
        return int(amount(text) * 2**20)

    levels = ("TRACE", "DEBUG", "INFO", "WARNING", "ERROR", "FATAL")
    survivors = {"type": _integer(1, MAX_RANKS), "metavar": "M"}
    add("MIN_NP", "go on while M ranks survive", "--min-np", "--min-num-proc", **survivors)
    add("RESET_LIMIT", "most recoveries", "--reset-limit", type=_integer(0), metavar="K")
    seconds("TIMEOUT_SECONDS", "give up on a silent rank (300)", "--timeout-seconds")
    switch("STALL_CHECK_DISABLE", 1, "report no stalls", "--no-stall-check")
    switch("STALL_CHECK_DISABLE", 0, "report stalls", "--stall-check")
    seconds("STALL_CHECK_TIME_SECONDS", "report after (60)", "--stall-check-warning-time-seconds")
    seconds("STALL_SHUTDOWN_TIME_SECONDS", "raise after", "--stall-check-shutdown-time-seconds")
    add("FUSION_THRESHOLD", "most to fuse", "--fusion-threshold-mb", type=megabytes, metavar="MB")
    add("TIMELINE", "write a Chrome trace", "--timeline-filename", metavar="FILE")
    switch("COMM_INFO", 1, "report bytes and times at exit", "--comm-info")
    add("LOG_LEVEL", "default: WARNING", "--log-level", type=str.upper, choices=levels)
    switch("LOG_HIDE_TIME", 1, "log no times", "--log-without-timestamp", "--log-hide-timestamp")
    switch("LOG_HIDE_TIME", 0, "log times", "--log-with-timestamp", "--no-log-hide-timestamp")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="horosignrun",
        usage="horosignrun -np N [flags] command...",
        description="Run a command on N ranks, for example: horosignrun -np 4 python train.py",
        epilog="Horovod's tuning flags are accepted and ignored, with a warning.",
        allow_abbrev=False,
    )
    parser.set_defaults(ignored=[])
    parser.add_argument("-v", "--version", action="store_true", help="print the version")
    parser.add_argument("-cb", "--check-build", action="store_true", help="check the installation")
    _add_job_flags(parser)
    _add_settings(parser)
    for flag, count in {**_IGNORED, **dict.fromkeys(_REFUSED, 0)}.items():
        parser.add_argument(
            flag,
            action=_Unsupported,
            nargs="?" if flag in _REFUSED else count,
            dest="ignored",
            help=argparse.SUPPRESS,
        )
    return parser


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """Read the flags. Everything from the first other word on is `command`."""
    parser = _parser()
    # argparse never sees the command: it would read its flags, and drop a `--` among them.
    actions = parser._option_string_actions
    flags: list[str] = []
    at = 0
    while at < len(arguments) and arguments[at].startswith("-"):
        word = arguments[at]
        at += 1
        if word == "--":
            break
        if word not in actions:
            if word.partition("=")[0] not in actions and not re.fullmatch(r"-H.+|-p\d+", word):
                raise Refusal(f"unknown flag {word.partition('=')[0]}; see horosignrun --help")
            flags.append(word)
            continue
        nargs = actions[word].nargs
        values = arguments[at : at + (nargs if isinstance(nargs, int) else 1)]
        at += len(values)
        # Joined, so that the value of --mpi-args may itself look like a flag.
        flags += [f"{word}={values[0]}"] if word.endswith("-args") and values else [word, *values]
    options = parser.parse_args(flags)
    options.command = list(arguments[at:])
    return options


def settings(options: argparse.Namespace) -> dict[str, str]:
    """The variables that the given flags set."""
    given = vars(options).items()
    return {n: str(value) for n, value in given if n.startswith("HOROSIGN_") and value is not None}
