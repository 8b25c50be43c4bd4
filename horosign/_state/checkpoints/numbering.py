"""The numbers that tell which of two saves is the newer, whatever the hosts' clocks say."""

from __future__ import annotations

import contextlib
import pickletools
import time
import zipfile
from collections.abc import Iterable
from pathlib import Path

from horosign._state.together import Call

KEY = "number"  # It stands among the first keys of a file, so that `of_file` need read no more.
_HEAD_BYTES = 256
_highest = 0  # That this process has saved or loaded. The host that holds it may have left since.


def note(number: int) -> None:
    global _highest
    _highest = max(_highest, number)


def following(call: Call, known: Iterable[int]) -> int:
    """Above all that any rank has `known` or noted. Every rank calls it.

    Rank 0's clock counts only if it is higher still. It orders the saves of runs that never met.
    """
    clock = time.time_ns() // 10**6 if call.rank == 0 else 0
    own = max(clock, max([_highest, *known]) + 1)
    note(max(int(said.content) for said in call.share(own)))
    return _highest


def of_file(path: Path) -> int:
    """0 for a file that has none, or that is damaged or missing. Nothing is unpickled."""
    with contextlib.suppress(Exception), zipfile.ZipFile(path) as archive:
        name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        with archive.open(name) as pickled:
            steps = pickletools.genops(pickled.read(_HEAD_BYTES))
        values = (value for step, value, _ in steps if step.name != "BINPUT")
        if KEY in values and isinstance(number := next(values), int):
            return number
    return 0
