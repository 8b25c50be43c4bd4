"""`DistributedOptimizer`: its arguments, and the object that it returns."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, cast

import torch

from horosign import _log, _torch
from horosign._collectives.compression import Compression, Compressor
from horosign._collectives.options import (
    OP_NAMES,
    Average,
    Exchange,
    MajorityVote,
    check_exchange,
    resolve_op,
)
from horosign._job import lifecycle
from horosign._job import session as _session
from horosign._job.process_sets import ProcessSet, global_process_set, resolve
from horosign._swarm.swarm import Swarm
from horosign._torch import setting
from horosign._training.assembly import assemble
from horosign._training.common.plan import Grouping
from horosign._training.common.replica import Options
from horosign._training.common.voters import Who
from horosign._training.driver import Driver
from horosign._training.gradients.asynchronous import AsyncSchedule
from horosign._training.gradients.reducers.voting import Voting
from horosign._training.schedules.choices import Choice, Round, checked_integer
from horosign.optim._base import SignOptimizerBase
from horosign.optim._nonfinite import Policy


class _Apart:
    """An attribute of a wrapper that is not in the __dict__ which it shares.

    It is no slot, as Lightning could then not make the wrapper's class a base of its own object's.
    That object lacks the attribute, and so asks the wrapper for it.
    """

    def __init__(self) -> None:
        self._values: dict[int, Any] = {}

    def __get__(self, wrapper: Wrapper | None, owner: type[Wrapper]) -> Any:
        if id(wrapper) not in self._values:
            raise AttributeError(
                "this optimizer was not created by hs.DistributedOptimizer(); wrap a plain "
                "optimizer with that function"
            )
        return self._values[id(wrapper)]

    def __set__(self, wrapper: Wrapper, value: object) -> None:
        if id(wrapper) not in self._values:
            weakref.finalize(wrapper, self._values.pop, id(wrapper)).atexit = False
        self._values[id(wrapper)] = value


class _OwnStep:
    """The wrapper's `step`, which must stay apart from the attributes that it shares.

    A learning-rate scheduler replaces `step` on the object that it is given, before or after
    wrapping. Each of the two keeps its own replacement.
    """

    def __get__(self, wrapper: Wrapper | None, owner: type[Wrapper]) -> Callable[..., Any]:
        if wrapper is None:
            return Wrapper._step
        # Not wrapper._step: the wrapped optimizer may keep a count under that name.
        return wrapper._replaced_step or types.MethodType(Wrapper._step, wrapper)

    def __set__(self, wrapper: Wrapper, step: Callable[..., Any]) -> None:
        # Its own, put back, would keep the wrapper alive for ever.
        wrapper._replaced_step = None if step == types.MethodType(Wrapper._step, wrapper) else step


class Wrapper(torch.optim.Optimizer):
    """A second face of the wrapped optimizer: of a subclass of its class, with its __dict__."""

    _driver = cast(Driver, _Apart())
    _replaced_step = cast("Callable[..., Any] | None", _Apart())
    # GradScaler must call step() even after an overflow, or the other ranks would wait in vain.
    _step_supports_amp_scaling = cast(bool, _Apart())

    step: Any = _OwnStep()

    @_torch.never_compiled
    def _step(self, *args: Any, **kwargs: Any) -> Any:
        """Agree with the other ranks on one step, and take it. Every member calls it."""
        with _torch.Scaling.of(self) as scaling:
            return self._driver.step(list(args), kwargs, scaling)

    _step.hooked = True  # type: ignore[attr-defined]  # The wrapped step runs torch's step hooks.
    _step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]  # It tells schedulers itself.
    # Not the wrapped step's own: a GradScaler would take a `grad_scaler` there for ours.
    _step.__signature__ = inspect.signature(  # type: ignore[attr-defined]
        lambda self, closure=None, *args, **kwargs: None
    )

    def zero_grad(self, *args: Any, **kwargs: Any) -> Any:
        self._driver.gradients_cleared()
        return self._driver.optimizer.zero_grad(*args, **kwargs)

    def add_param_group(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = self._driver.optimizer
        groups, added = len(optimizer.param_groups), optimizer.add_param_group(*args, **kwargs)
        try:
            self._driver.replica.refresh()
            self._driver.hooks.follow()
        except ValueError:
            del optimizer.param_groups[groups:]
            raise
        return added

    def synchronize(self) -> None:
        """When averaging: wait for all members, and reduce whatever has not been reduced."""
        self._driver.synchronize()

    def flush(self) -> None:
        """Apply all that a schedule has outstanding, and check that the replicas are identical.

        Every member calls it, at the end of training if not before.
        """
        self._driver.schedule.flush()

    def shared_weights(self) -> contextlib.AbstractContextManager[None]:
        """Inside it the model holds no schedule's local step. One rank may use it alone."""
        return self._driver.schedule.shared_weights()

    def recent_rounds(self) -> list[Round]:
        """Under `hs.Async`: the last 1,024 verdicts that this rank has applied, oldest first."""
        if not isinstance(schedule := self._driver.schedule, AsyncSchedule):
            raise ValueError("only an optimizer with schedule=hs.Async() votes in rounds")
        return list(schedule.log)

    def skip_synchronize(self) -> contextlib.AbstractContextManager[None]:
        """When averaging: inside it, `step()` sends nothing. For use after `synchronize()`."""
        return setting(self._driver.schedule, "skips_synchronize")

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Inside it, `backward()` only adds up gradients, and sends nothing."""
        return setting(self._driver.hooks, "holds_back")

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Send gradients only from the `passes`-th backward of a step on."""
        self._driver.hooks.passes_per_step = checked_integer("backward_passes_per_step", passes, 1)
        self._driver.reset_passes()

    @property
    def backward_passes_per_step(self) -> int:
        return self._driver.hooks.passes_per_step

    @backward_passes_per_step.setter
    def backward_passes_per_step(self, passes: int) -> None:
        self.set_backward_passes_per_step(passes)

    @property
    def op(self) -> int:
        return self._driver.replica.options.op

    @property
    def process_set(self) -> ProcessSet:
        return self._driver.replica.voters.given

    @property
    def _parameter_names(self) -> dict[torch.Tensor, str]:
        self._driver.replica.refresh()
        return {entry.parameter: entry.name for entry in self._driver.replica.entries}

    def agreement(self) -> list[float]:
        """Each member's share of bits that agreed with the verdict, over the last 50 steps.

        Where hosts vote, each has its host's. Ties and abstentions do not count. One rank may ask
        alone. Before the first step the shares are NaN. Raises `ValueError` if there is no vote.
        """
        if not isinstance(reducer := self._driver.reducer, Voting):
            raise ValueError(
                f"with op={OP_NAMES[self.op]} there is no vote to agree with; agreement is "
                "measured only with op=hs.MajorityVote"
            )
        return reducer.agreement.shares()

    def metrics(self) -> dict[str, float]:
        """Numbers for a logger, of the time since the last call. It neither sends nor waits.

        >>> optimizer.metrics()["bytes_sent"]

        docs/guides/troubleshooting.md lists the keys. "saving" and "agreement" are left out where
        they are not defined.
        """
        replica, reducer = self._driver.replica, self._driver.reducer
        found = replica.meter.read(self._driver.schedule.bytes_sent_elsewhere())
        found |= self._driver.schedule.metrics()
        found["ranks"] = len(self.process_set.ranks or ())
        found["same_data"] = int(replica.same_data.is_proven)
        steps = int(found["steps"])
        share = (
            reducer.agreement.own_share(steps) if steps and isinstance(reducer, Voting) else None
        )
        return found if share is None else found | {"agreement": share}

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy or a pickle is of the wrapped optimizer: the wrapping is tied to this job."""
        optimizer = self._driver.optimizer
        return object.__new__, (type(optimizer),), optimizer.__getstate__()


def _calling(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: method(*args, **kwargs)


@functools.cache
def _wrapper_class(wrapped: type[torch.optim.Optimizer]) -> type[Wrapper]:
    members: dict[str, Any] = {}
    for name in ("zero_grad", "add_param_group"):  # Frameworks look at what these take.
        members[name] = functools.wraps(getattr(wrapped, name))(_calling(getattr(Wrapper, name)))
    return type(wrapped.__name__, (Wrapper, wrapped), members)


def _names(
    optimizer: torch.optim.Optimizer, named_parameters: Iterable[tuple[str, torch.Tensor]] | None
) -> dict[torch.Tensor, str]:
    if named_parameters is None:
        return {}
    names: dict[torch.Tensor, str] = {}
    seen = set()
    for item in named_parameters:
        if not isinstance(item, tuple) or len(item) != 2:
            raise ValueError(
                "named_parameters must hold (name, parameter) tuples, as model.named_parameters() "
                f"does, not a {type(item).__name__}"
            )
        if item[0] in seen:
            raise ValueError(f"named_parameters repeats the name {item[0]!r}; make each unique")
        seen.add(item[0])
        names.setdefault(item[1], str(item[0]))
    for number, group in enumerate(optimizer.param_groups):
        for place, parameter in enumerate(group["params"]):
            if parameter not in names:
                raise ValueError(
                    f"named_parameters misses parameter {place} of the optimizer's group {number}, "
                    f"of shape {list(parameter.shape)}; name all of them, or pass None"
                )
    return names


def _grouping(groups: Grouping, num_groups: int) -> Grouping:
    if num_groups:
        _log.warn_here("num_groups is deprecated; pass groups", DeprecationWarning)
        groups = num_groups if groups is None else groups
    if groups is None or (type(groups) is int and groups > 0):
        return groups
    if not isinstance(groups, list | tuple) or not all(
        isinstance(group, list | tuple) and all(isinstance(item, torch.Tensor) for item in group)
        for group in groups
    ):
        raise ValueError("groups must be a positive integer, or a list of lists of parameters")
    listed = [id(parameter) for group in groups for parameter in group]
    if len(set(listed)) < len(listed):
        raise ValueError("groups holds a parameter twice; list each in one group at most")
    return groups


def DistributedOptimizer(
    optimizer: torch.optim.Optimizer,
    named_parameters: Iterable[tuple[str, torch.Tensor]] | None = None,
    compression: Compressor = Compression.none,
    backward_passes_per_step: int = 1,
    op: int | None = None,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Grouping = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
    *,
    exchange: Exchange = "auto",
    abstain: bool = False,
    overlap: bool = True,
    on_nonfinite: Policy = "skip",
    schedule: Choice | Swarm | None = None,
    voters: Who | None = None,
) -> Wrapper:
    """Make `optimizer` take the same step on every rank.

    >>> optimizer = hs.optim.SignAdamW(model.parameters(), lr=1e-3)
    >>> optimizer = hs.DistributedOptimizer(optimizer, model.named_parameters())

    By default an `hs.optim` optimizer votes on its update, at one bit a parameter, and any other
    averages its gradients. `op=hs.MajorityVote` gives any other the verdict on its gradients'
    signs; `op=hs.Average` or `hs.Sum` makes any optimizer reduce whole gradients. With
    `schedule=hs.Delayed()` or `hs.Async()`, a step does not wait for its own verdict. With
    `schedule=hs.Local(steps)` each rank steps alone, and a weight travels once in so many steps.
    With `schedule=hs.Swarm(url)` this job is one site of a run that other machines join and leave.

    `voters` is "ranks" by default. With "hosts" each host acts as one rank would on the mean of its
    ranks' gradients, and the model may be sharded over `hs.host_mesh`.

    The result is an instance of the optimizer's class and shares its state. All ranks must wrap
    their optimizers in the same order, with the same parameters and options, and step together;
    where they differ, `step()` raises `MismatchError`.
    docs/reference/training.md describes every argument.
    """
    if isinstance(schedule, Swarm) and _session.active is None:
        lifecycle.init()  # A site is usually one process, whose script has no other use for a job.
    _session.current()
    if not isinstance(optimizer, torch.optim.Optimizer) or isinstance(optimizer, Wrapper):
        raise ValueError("pass a torch.optim.Optimizer that has not been wrapped yet")
    if not isinstance(process_set, ProcessSet) or process_set.process_set_id is None:
        resolve(process_set)
    op = MajorityVote if op is None and isinstance(optimizer, SignOptimizerBase) else resolve_op(op)
    if not 0 < gradient_predivide_factor < math.inf:
        raise ValueError(
            f"gradient_predivide_factor is {gradient_predivide_factor}; pass one above 0"
        )
    if gradient_predivide_factor != 1 and op not in (Average, MajorityVote):
        raise ValueError(f"gradient_predivide_factor needs op=Average, not {OP_NAMES[op]}")
    check_exchange(exchange)
    passes = checked_integer("backward_passes_per_step", backward_passes_per_step, 1)
    options = Options(
        op=op,
        compression=compression,
        predivide=float(gradient_predivide_factor),
        grouping=_grouping(groups, num_groups),
        sparse_as_dense=bool(sparse_as_dense),
        exchange=exchange,
        abstain=bool(abstain),
        overlap=bool(overlap),
        on_nonfinite=on_nonfinite,
    )
    names = _names(optimizer, named_parameters)
    driver = assemble(optimizer, names, options, schedule, voters, process_set)
    driver.hooks.passes_per_step = passes
    wrapper = object.__new__(_wrapper_class(type(optimizer)))  # type: ignore[arg-type]
    wrapper.__dict__ = vars(optimizer)
    wrapper._driver, wrapper._replaced_step = driver, None
    wrapper._step_supports_amp_scaling = True
    return wrapper
