"""The loop that calls a training function again after a fault."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from horosign import _log
from horosign._elastic.regroup import regroup
from horosign._elastic.state import State
from horosign._errors import (
    HorosignError,
    HostsUpdatedInterrupt,
    MismatchError,
    NonFiniteError,
    NotPlainError,
)
from horosign._job import session as _session
from horosign._job.reports import share
from horosign._job.session import Kind, Label
from horosign._training.handle import abandon_all, attach_all
from horosignrun.variables import HOPELESS

_State = TypeVar("_State", bound=State)
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# With no commit and no lost rank in between, this many failures show that retrying does not help.
_MOST_FAILURES = 3

_resets = 0  # In this process.


def run(
    func: Callable[Concatenate[_State, _Arguments], _Result],
) -> Callable[Concatenate[_State, _Arguments], _Result]:
    """Make `func(state, ...)` start over from its last `state.commit()` after a fault.

    >>> @hs.elastic.run
    ... def train(state):
    ...     for state.step in range(state.step, 1000):
    ...         state.commit()
    ...         take_step()
    >>> train(hs.elastic.TorchState(model, optimizer, step=0))

    Every rank calls the result. It syncs the state from rank 0 and calls `func`. On a
    `HorosignError` it builds the engine again, restores the state, calls `state.on_reset()` and
    starts over; with HOROSIGN_MIN_NP (`--min-np`) that is without the ranks that have died, so
    `rank()` and `size()` may change. `HostsUpdatedInterrupt` does the same without the restore.
    Where a death cannot be told from a cut network, only a majority goes on, or the half that has
    rank 0. The other ranks raise `RankLostError`.

    `MismatchError` and `NonFiniteError` pass through, and so does the third failure with neither
    a commit nor a lost rank in between. Past HOROSIGN_RESET_LIMIT it raises `RuntimeError`.
    """

    @functools.wraps(func)
    def wrapper(state: _State, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        global _resets
        skips_sync, is_reset, failures = False, False, 0
        while True:
            commits = state._commits
            try:
                if is_reset:
                    skips_sync = _on_every_rank(skips_sync)
                    state._rewind()
                    state.on_reset()
                if not skips_sync:
                    state.sync()
                if is_reset:
                    attach_all()
                result = func(state, *args, **kwargs)
                _finish_together()
                return result
            except (MismatchError, NonFiniteError, NotPlainError):
                raise
            except HorosignError as error:
                failures = 1 if state._commits != commits else failures + 1
                has_deaths = bool(_session.current().dead_ranks())
                if failures >= _MOST_FAILURES and not has_deaths:
                    raise
                _check_limit(error)
                if not has_deaths:
                    _log.say(f"going back to the last commit after {type(error).__name__}: {error}")
                # Restoring comes second, as until then the old engine may write to the tensors.
                try:
                    failures = 0 if regroup() else failures
                finally:
                    abandon_all()
                    state.restore()
                skips_sync = False
            except HostsUpdatedInterrupt as interrupt:
                _check_limit(interrupt)
                skips_sync = interrupt.skip_sync
                abandon_all()
                if regroup():  # A rank has died meanwhile, and the others may have gone back.
                    state.restore()
                    skips_sync = False
            is_reset = True
            _resets += 1

    return wrapper


def _on_every_rank(skips_sync: bool) -> bool:
    """A rank that was waiting for an interrupted one has had an error instead, and gone back."""
    session = _session.current()
    reports = share(session, session.everyone, "the start of elastic.run", skips_sync)
    return all(report.content for report in reports)


def _check_limit(cause: Exception) -> None:
    limit = _session.current().settings.reset_limit
    if limit is not None and _resets >= limit:
        raise RuntimeError(
            f"{HOPELESS}, as elastic.run has used up its {limit} reset(s) (--reset-limit, "
            f"HOROSIGN_RESET_LIMIT); the last cause was {type(cause).__name__}: {cause}"
        ) from cause


def _finish_together() -> None:
    """A death in the last step may reach only some ranks, which then need the others to recover."""
    session = _session.active
    if session is not None and session.settings.min_np:
        name = Label("the end of elastic.run")
        session.submit(Kind.BARRIER, session.everyone, name, wake=False).wait()
