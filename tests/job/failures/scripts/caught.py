"""Two ranks go through the faults that a script can catch, with a new init() for each."""

import contextlib
import os
import signal
import threading
import time
from unittest import mock

import torch
from stage import RANK, await_note, error_of, note

import horosign as hs
from horosign._job import lifecycle

ONE = torch.ones(1)


def variables(**settings):
    return mock.patch.dict(os.environ, {f"HOROSIGN_{k}": str(v) for k, v in settings.items()})


@contextlib.contextmanager
def session(**settings):
    with variables(**settings):
        hs.init()
    yield
    hs.shutdown()


def total(name):
    return hs.allreduce(ONE, name=name, op=hs.Sum).item()


def interrupted(victim):
    with session():
        if victim != RANK:
            await_note(f"interrupt{victim}", victim)
        handle = hs.allreduce_async(ONE, op=hs.Sum)
        if victim == RANK:
            ctrl_c = threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT])
            note(f"interrupt{victim}", error_of(lambda: ctrl_c.start() or hs.synchronize(handle)))
        note(f"resumed{victim}", hs.synchronize(handle).item())


def late(victim):
    with session(TIMEOUT_SECONDS=2, STALL_CHECK_TIME_SECONDS=0.5):
        hs.barrier()
        if victim == RANK:
            time.sleep(3)
        note(f"late{victim}", total(f"late{victim}"))


def stalled(victim):
    with session(STALL_SHUTDOWN_TIME_SECONDS=0.5):
        if victim == RANK:
            await_note(f"stalled{victim}", 1 - victim)
        note(f"stalled{victim}", error_of(total, "evaluation"))


def frozen(victim):
    with session(TIMEOUT_SECONDS=2):
        pids = hs.allgather_object(os.getpid())
        if victim == RANK:
            note(f"freezing{victim}")
            os.kill(os.getpid(), signal.SIGSTOP)
            return
        await_note(f"freezing{victim}", victim)
        errors = [
            error_of(total, "gradient"),
            error_of(hs.barrier),
            error_of(hs.majority_vote, ONE),
        ]
        note(f"frozen{victim}", errors)
        note(f"elastic{victim}", error_of(hs.elastic.run(print), hs.elastic.TorchState()))
        os.kill(pids[victim], signal.SIGCONT)


def other_version(victim):
    version = "0.0.1" if victim == RANK else hs.__version__
    with mock.patch.object(lifecycle, "__version__", version):
        note(f"version{victim}", error_of(hs.init))


for scene in (interrupted, late, stalled, frozen, other_version):
    for victim in (0, 1):
        scene(victim)

with session(TIMEOUT_SECONDS=2):
    errors = []

    @hs.elastic.run
    def deadlocks_once(state):
        if errors:
            return total("together")
        errors.append(error_of(total, f"only on {RANK}"))
        hs.barrier()

    note("deadlock", [deadlocks_once(hs.elastic.TorchState()), *errors])

with session(RESET_LIMIT=2):  # The deadlock has used one.
    calls = []

    @hs.elastic.run
    def always_interrupted(state):
        calls.append(hs.barrier())
        raise hs.elastic.HostsUpdatedInterrupt(skip_sync=True)

    note("limit", [error_of(always_interrupted, hs.elastic.TorchState()), len(calls)])

with variables(MIN_NP=1):
    note("without ULFM", error_of(hs.init))

# The ranks exit with work pending: some that the other has started too, and some that it has not.
hs.init()
for name in ("shared", f"own {RANK}"):
    hs.allreduce_async(torch.ones(1 << 20), name=name)
