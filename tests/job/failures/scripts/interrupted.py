"""Rank 0 is interrupted at each bytecode of a call in turn. Then it exits long before rank 1."""

import contextlib
import dis
import itertools
import os
import signal
import sys
import threading
import time

import torch
from stage import RANK, await_note, note

import horosign as hs
from horosign._job import session

PACKAGE = os.path.dirname(hs.__file__)
ALONE = hs.ProcessSet([0])


def interrupts(at, call, *args):
    """Raise at horosign's bytecode `at // 2` in `call`. Gives whether it did, and the result."""
    # Of the two, a handler's ordinary exception is the one to be mistaken for an operation's own.
    error, count = (KeyboardInterrupt, TimeoutError)[at % 2](), itertools.count()
    here = sys._getframe()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        frame.f_trace_opcodes = True
        # At the call's own return it is as good as in the caller.
        is_over = (
            frame.f_back is here and "RETURN" in dis.opname[frame.f_code.co_code[frame.f_lasti]]
        )
        if event == "opcode" and not is_over and next(count) == at // 2:
            raise error
        return trace

    sys.settrace(trace if RANK == 0 else None)
    try:
        result = call(*args)
    except (KeyboardInterrupt, TimeoutError) as raised:
        assert raised is error
        return True, None
    finally:
        sys.settrace(None)
    assert next(count) <= at // 2, "the interrupt was swallowed"
    return False, result


def start(tensor, name):
    return hs.allreduce_async_(tensor, name=name, op=hs.Sum)


def in_flight():
    session.current().collect()
    return list(session.current()._in_flight.values())


def submit(is_named=False):
    """Rank 1 holds back until all have been tried, so what has started stays in flight."""
    tensors = []

    def arguments():
        tensors.append(torch.tensor(len(tensors)))
        return tensors[-1], f"x{len(tensors)}" if is_named else None

    was_interrupted = RANK == 0
    while was_interrupted:
        call = arguments()
        was_interrupted, _ = interrupts(len(tensors) - 1, start, *call)
        if len(in_flight()) < len(tensors):  # Either it has started wholly, or not at all.
            start(*call)
    count = hs.broadcast_object(len(tensors))
    while len(tensors) < count:
        start(*arguments())
    for pending in in_flight():
        pending.wait()
    assert torch.stack(tensors).tolist() == list(range(0, 2 * count, 2))
    return count


def finishing(call):
    for at in itertools.count() if RANK == 0 else ():
        # The gather's result is made, and the strided tensor filled, by whoever sees them done.
        strided = torch.ones(2, 2)[:, 0]
        first = hs.allgather_async(torch.tensor([at]), name="x", process_set=ALONE)
        second = hs.allreduce_async_(strided, name="y", postscale_factor=2, process_set=ALONE)
        for pending in session.current()._in_flight.values():
            session.current().engine.wait(pending.operation)
        was_interrupted, result = interrupts(at, call, first)
        if was_interrupted or call is hs.poll:
            assert hs.poll(first)
            result = hs.synchronize(first)
        assert result.tolist() == [at] and hs.synchronize(first) is None
        assert hs.poll(second) and hs.synchronize(second).tolist() == [2, 2]
        if not was_interrupted:
            return at


def shutdown():
    for at in itertools.count(step=2):
        was_interrupted, _ = interrupts(at, hs.shutdown)
        if hs.is_initialized():
            hs.shutdown()
        hs.init(process_sets=[ALONE])
        assert ALONE.process_set_id == 1
        if not hs.broadcast_object(was_interrupted):
            return at


hs.init(process_sets=[ALONE])
note("submit", submit())
note("named submit", submit(is_named=True))
note("poll", finishing(hs.poll))
note("synchronize", finishing(hs.synchronize))
note("shutdown", shutdown())

# The short warning time makes the watchdog look in every cycle.
hs.shutdown()
os.environ.update(HOROSIGN_TIMEOUT_SECONDS="1.5", HOROSIGN_STALL_CHECK_TIME_SECONDS="0.0001")
hs.init()
if RANK == 1:
    await_note("ended", 0)
    time.sleep(2)
else:
    # None of these is the rank's exit.
    with contextlib.suppress(SystemExit):
        sys.exit(1)
    threading.Thread(target=sys.exit, args=[1]).start()
    # Unspent handles hold a closed engine, whose thread the child lacks and must not wait for.
    if not (child := os.fork()):
        sys.exit(7)
    note("child", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    def ring(*_):
        raise TimeoutError("a forgotten alarm")

    signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, 1)
note("ended")
sys.exit(0)
