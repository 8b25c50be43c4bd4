"""The integers that stand for asynchronous operations, and the calls that only wait."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Callable
from typing import Any

from horosign._errors import HorosignError
from horosign._job import session as _session
from horosign._job.process_sets import ProcessSet, global_process_set, resolve
from horosign._job.session import Kind, Label, Pending

_numbers = itertools.count(1)
_handles: dict[int, tuple[Pending, Callable[[Any], Any]]] = {}

only = operator.itemgetter(0)
# For the layers above. Each is entered before this rank joins, and left before it waits.
around_joining: list[Callable[[], contextlib.AbstractContextManager[None]]] = []


def issue(pending: Pending, present: Callable[[Any], Any]) -> int:
    """A handle for `pending`, whose result `present` turns into what the user gets."""
    handle = next(_numbers)
    _handles[handle] = pending, present
    return handle


def poll(handle: int) -> bool:
    """Whether `synchronize(handle)` would return at once. Raises `ValueError` if it is spent."""
    if (entry := _handles.get(handle)) is None:
        raise ValueError(
            f"handle {handle!r} is unknown, or has already been passed to synchronize(); poll a "
            "handle only before synchronizing it"
        )
    return entry[0].poll()


def synchronize(handle: int) -> Any:
    """Wait for an asynchronous operation and return its result, or None for a spent handle."""
    if (entry := _handles.get(handle)) is None:
        return None
    pending, present = entry
    try:
        result = present(pending.wait())
        _handles.pop(handle, None)
        return result
    except BaseException as error:
        if error is pending.error:
            _handles.pop(handle, None)
        else:  # After Ctrl-C, however late it came, the handle can be waited for again.
            _handles[handle] = entry
        raise


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Wait until every member has called it."""
    session, members = resolve(process_set)
    session.submit(Kind.BARRIER, members, None, wake=False).wait()


def join(device: int = -1) -> int:
    """Wait until every rank has called it, and return the rank that called last.

    For ranks with unequal amounts of data: meanwhile this rank counts as zeros in the others'
    allreduces and averaging. It also serves their turns under `hs.Local`, which it flushes at the
    end. Their other collectives, votes included, raise `HorosignError`. `device` has no effect.
    """

    def submit(own: _session.Session) -> Pending:
        return own.submit(
            Kind.JOIN, own.everyone, Label("join()"), finish=lambda op: op.last_rank()
        )

    session = _session.current()
    joins: list[Pending] = []
    refusal = None
    try:
        with contextlib.ExitStack() as stack:
            for hook in around_joining:
                stack.enter_context(hook())
            joins.append(submit(session))
    except HorosignError as error:
        if not joins:
            raise
        refusal = error  # The join must still end, or the ranks' counts of operations would differ.
    # Only now, as the hooks may have needed all ranks of the host.
    if session.inner is not None:
        joins.insert(0, submit(session.inner))
    for pending in joins:
        last: int = pending.wait()
        pending.session.end_join()
    if refusal is not None:
        raise refusal
    return last
