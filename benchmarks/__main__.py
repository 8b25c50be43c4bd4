"""Run a benchmark: python -m benchmarks NAME [PART ...] [--quick]

A benchmark is a module that lists functions as its PARTS. Their keywords are its flags, which
`python -m benchmarks NAME --help` shows, and CHOICES may limit their values.
"""

import argparse
import importlib
import inspect
import sys
from pathlib import Path
from typing import Any

# For `python path/to/benchmarks`. It comes last, so that an installed horosign is the one timed.
sys.path.append(str(Path(__file__).resolve().parent.parent))

from benchmarks import LeftOut

NAMES = ["race", "sites", "step", "hosts", "schedules", "frameworks", "overheads", "kernel-speed"]
NAMES += ["quality", "bad-voters", "recovery", "swarm"]


def kind_of_flag(default: object) -> dict[str, Any]:
    if isinstance(default, bool):
        return {"action": "store_true"}
    if isinstance(default, tuple):
        return {"type": type(default[0]), "nargs": "+"}
    return {"type": type(default)}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", None, __doc__, allow_abbrev=False)
    parser.add_argument("name", choices=NAMES)
    name = parser.parse_args(sys.argv[1:2]).name
    module = importlib.import_module(f"benchmarks.{name.replace('-', '_')}")
    parts = {part.__name__.replace("_", "-"): part for part in module.PARTS}
    keywords = {key: inspect.signature(part).parameters for key, part in parts.items()}

    parser.description = module.__doc__
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}")
    parser.add_argument("--quick", action="store_true", help="the smallest form; it keeps nothing")
    defaults = {flag: own[flag].default for own in keywords.values() for flag in own}
    for flag, default in defaults.items():
        kind = kind_of_flag(default)
        if flag in getattr(module, "CHOICES", ()):
            kind["choices"] = module.CHOICES[flag]
        option = f"--{flag.replace('_', '-')}"
        parser.add_argument(option, default=default, help="default: %(default)s", **kind)
    given = vars(parser.parse_intermixed_args())
    if unknown := set(given["parts"]) - set(parts):
        parser.error(f"{name} has no part {min(unknown)!r}; choose among {', '.join(parts)}")

    for key in given["parts"] or parts:
        try:
            parts[key](**{flag: given[flag] for flag in keywords[key]})
        except LeftOut as reason:
            print(f"`{name} {key}` is left out: it {reason}")


if __name__ == "__main__":
    main()
