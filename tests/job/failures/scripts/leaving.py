"""The victim leaves at an awkward moment, while the other rank waits in init() or works on."""

import atexit
import sys
import time
from sys import exit as exit_bound_early

from stage import FAULT, FOLDER, RANK, VICTIM, await_note, note, strike

import horosign as hs

if "mpi4py" in FAULT:
    from mpi4py import MPI  # noqa: F401  # So it is mpi4py that finalizes MPI, last of all.

if FAULT == "between-inits":
    hs.init()
    hs.shutdown()
if FAULT.endswith(("init", "inits")):
    if RANK == VICTIM:
        strike("exits")
    await_note("struck", VICTIM)
    time.sleep(0.5)  # Open MPI itself notices an exit that comes after another's MPI_Init.

atexit.register(note, "own handler")
hs.init()
hs.barrier()
if RANK == VICTIM:
    log = (FOLDER / "log").open("w")
    log.write("never flushed")
    note("struck", time.monotonic())
    if FAULT == "own-excepthook":
        sys.excepthook = lambda *_: None
        raise KeyError("lr")
    if FAULT == "status":
        exit_bound_early(3)
    raise SystemExit("my data is corrupt")
time.sleep(600)
