"""Look at the run of an `hs.Swarm`, or take its weights. It needs no model code.

python -m horosign.swarm status s3://our-bucket/run-1
python -m horosign.swarm export s3://our-bucket/run-1 weights.safetensors
"""

import argparse
import asyncio
import os
import sys
from pathlib import Path

from horosign._errors import HorosignError
from horosign._job.settings import SECRET
from horosign._swarm import status
from horosign._swarm.run import Run
from horosign._swarm.store import Store

_RETRY_SECONDS = 5


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m horosign.swarm", description=__doc__.split("\n")[0])
    commands = parser.add_subparsers(dest="command", required=True)
    show = commands.add_parser("status", help="print the run's progress and its sites")
    export = commands.add_parser("export", help="write the run's weights by name, as safetensors")
    for command in (show, export):
        command.add_argument("url", metavar="URL", help="as given to hs.Swarm")
    export.add_argument("file", metavar="FILE", type=Path)
    return parser


async def _run(arguments: argparse.Namespace) -> None:
    if arguments.command == "export" and (
        arguments.file.is_dir() or not arguments.file.parent.is_dir()
    ):
        raise ValueError(f"cannot write '{arguments.file}'; pass a file in a folder that exists")
    secret = os.environ.get(SECRET, "").strip()
    store = Store(arguments.url, bool(secret), may_make_folder=False)
    store.gives_up_after = _RETRY_SECONDS
    if (run := await Run.open(store, secret)) is None:
        raise ValueError(f"there is no run in {store.name}; pass the URL that its sites use")
    if arguments.command == "status":
        print(await status.status(run))
    else:
        last = await status.export(run, arguments.file)
        count = len(run.layout.tensors)
        print(f"Wrote {count} tensors to {arguments.file}, after {last.steps:,} steps.")


def main() -> None:
    try:
        asyncio.run(_run(_parser().parse_args()))
    except (HorosignError, ValueError, OSError, ImportError) as error:
        sys.exit(f"horosign: {error}")


if __name__ == "__main__":
    main()
