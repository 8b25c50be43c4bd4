"""Look at the run of an `hs.Swarm`, or take its weights. It needs no model code.

python -m horosign.swarm status s3://our-bucket/run-1 [--watch] [--plot run.png]
python -m horosign.swarm export s3://our-bucket/run-1 weights.safetensors
"""

import argparse
import asyncio
import io
import math
import os
import signal
import sys
from pathlib import Path

from horosign._errors import HorosignError
from horosign._job.settings import SECRET
from horosign._swarm import plot, screens, status
from horosign._swarm.history import History
from horosign._swarm.run import Run
from horosign._swarm.store import Store
from horosign._swarm.watch import Watch

_RETRY_SECONDS = 5


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"'{text}' is not a positive number of seconds")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m horosign.swarm", description=__doc__.split("\n")[0])
    commands = parser.add_subparsers(dest="command", required=True)
    show = commands.add_parser("status", help="print the run's progress and its sites")
    export = commands.add_parser("export", help="write the run's weights by name, as safetensors")
    for command in (show, export):
        command.add_argument("url", metavar="URL", help="as given to hs.Swarm")
    show.add_argument(
        "--watch",
        action="store_true",
        help="keep the table and the plot up to date until the run has finished",
    )
    show.add_argument(
        "--interval",
        metavar="SECONDS",
        type=_seconds,
        default=2.0,
        help="how often --watch asks the store (default: 2)",
    )
    show.add_argument(
        "--plot",
        metavar="FILE",
        type=Path,
        help=f"draw each site's loss, speed, joins and absences ({', '.join(plot.SUFFIXES)})",
    )
    export.add_argument("file", metavar="FILE", type=Path)
    return parser


def _require_writable(file: Path) -> None:
    if file.is_dir() or not file.parent.is_dir():
        raise ValueError(f"cannot write '{file}'; pass a file in a folder that exists")
    if not os.access(file.parent, os.W_OK | os.X_OK):
        raise ValueError(f"cannot write '{file}'; pass a file in a folder that you may write to")


async def _open(url: str, secret: str) -> Run:
    store = Store(url, bool(secret), may_make_folder=False)
    store.gives_up_after = _RETRY_SECONDS
    if (run := await Run.open(store, secret)) is None:
        raise ValueError(f"there is no run in {store.name}; pass the URL that its sites use")
    return run


async def _export(url: str, secret: str, file: Path) -> None:
    last = await status.export(run := await _open(url, secret), file)
    print(f"Wrote {len(run.layout.tensors)} tensors to {file}, after {last.steps:,} steps.")


async def _status(url: str, secret: str, picture: Path | None) -> None:
    run = await _open(url, secret)
    now = await status.Status.of(run, await run.head())
    print("\n".join(now.lines()), flush=True)
    if picture:
        await (history := History(run)).update(now.head)
        plot.write(history, now, picture)
        print(f"\nWrote the plot to {picture}.")
        if history.lost:
            print(f"It leaves out {len(history.lost)} verdict(s) that are missing or damaged.")


async def _watch(url: str, secret: str, seconds: float, picture: Path | None) -> None:
    watch = Watch(url, secret, seconds, picture)
    task = asyncio.ensure_future(watch.show_on(screens.screen_for(sys.stdout)))
    # Otherwise `kill` and `timeout` would leave the terminal on its alternate screen.
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    await task


async def _run(arguments: argparse.Namespace) -> None:
    url, secret = arguments.url, os.environ.get(SECRET, "").strip()
    if arguments.command == "export":
        _require_writable(arguments.file)
        return await _export(url, secret, arguments.file)
    if arguments.plot:
        _require_writable(arguments.plot)
        plot.check(arguments.plot)
    if arguments.watch:
        return await _watch(url, secret, arguments.interval, arguments.plot)
    await _status(url, secret, arguments.plot)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A site's name may be in any script.
    try:
        asyncio.run(_run(_parser().parse_args()))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except asyncio.CancelledError:
        sys.exit(128 + signal.SIGTERM)
    except BrokenPipeError:  # As after `| head`. Python would report it again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except (HorosignError, ValueError, OSError, ImportError) as error:
        sys.exit(f"horosign: {error}")


if __name__ == "__main__":
    main()
