"""What the optimizers share, and the base class for a rule of one's own."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, TypeVar, overload

import torch

from horosign import _log, _torch
from horosign.optim import _shards
from horosign.optim._bucket import Bucket, UpdateRule, first_nonfinite
from horosign.optim._nonfinite import Skips
from horosign.optim._parameters import HELD, Entry, Parameters, gradients_of, select

Params = Iterable[torch.Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, torch.Tensor]]
_Loss = TypeVar("_Loss")

# Weights are commonly about this large, so such a step would replace rather than adjust them.
_RECKLESS_LR = 0.03


def require(name: str, value: float, below: float = math.inf) -> None:
    if not 0 <= value < below:
        limit = "" if below == math.inf else f" and below {below}"
        raise ValueError(f"{name} is {value}; it must be finite, at least 0{limit}")


def require_betas(betas: tuple[float, float]) -> None:
    if len(betas) != 2:
        raise ValueError(f"betas is {betas}; pass two numbers")
    for beta in betas:
        require("a beta", beta, below=1)


def require_adams(options: dict[str, Any]) -> None:
    require_betas(options["betas"])
    if not 1e-37 <= options["eps"] < math.inf:
        raise ValueError(f"eps is {options['eps']}; it must be finite and at least 1e-37")


def warns_of_lr(optimizer: torch.optim.Optimizer, subject: str) -> bool:
    """Warn if the learning rate would wreck a sign step, and say whether it would."""
    lr = max(float(group["lr"]) for group in optimizer.param_groups)
    if lr >= _RECKLESS_LR:
        _log.warn(
            f"{subject} moves every weight by the whole learning rate in every step, so lr={lr:g}, "
            "which may suit plain SGD, is likely to wreck training; start from what suits Adam, "
            "such as 1e-3"
        )
    return lr >= _RECKLESS_LR


class Alone:
    """The steps of a world of one rank, in which the ballot is the verdict."""

    def __init__(self, parameters: Parameters, skips: Skips, abstain: bool = False) -> None:
        self._parameters, self._skips, self._abstain = parameters, skips, abstain
        self._buckets: list[Bucket] = []
        self._made_for: tuple[list[Entry], int] = ([], 0)

    def step(
        self,
        optimizer: SignOptimizerBase,
        blame: Callable[[str], str] = lambda name: f"'{name}'" if name else "",
        audience: _log.Audience | None = None,
    ) -> None:
        """`blame` words the place of a parameter that is not finite, for the `audience`."""
        groups = optimizer.param_groups
        self._parameters.refresh(groups)
        used = self._parameters.with_gradients()
        if self._made_for != (self._parameters.entries, used):
            self._made_for = self._parameters.entries, used
            kinds: dict[object, list[Entry]] = {}
            for entry in select(self._parameters.entries, used):
                kinds.setdefault((entry.device, entry.dtype, entry.matrix), []).append(entry)
            self._buckets = [Bucket(kind, optimizer, self._abstain) for kind in kinds.values()]

        def cast(as_zeros: bool) -> str:
            for bucket in self._buckets:
                bucket.cast(groups, gradients_of(bucket.entries, as_zeros), 0, 1)
            return blame(first_nonfinite(self._buckets))

        if self._skips.commits(cast, audience):
            for bucket in self._buckets:
                bucket.commit(groups, bucket.ballot, used)


class OptimizerBase(torch.optim.Optimizer):
    """Its state is fp32, or fp64 for fp64 weights, and has a "master" for each 16-bit weight."""

    state_names: ClassVar[tuple[str, ...]]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        options = {**self.defaults, **param_group}
        require("lr", options["lr"])
        require("weight_decay", options["weight_decay"])
        self._check(options)
        super().add_param_group(param_group)

    def _check(self, options: dict[str, Any]) -> None:
        """Raise ValueError for a group's options that the rule cannot use."""

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], _Loss]) -> _Loss: ...

    @_torch.never_compiled
    def step(self, closure: Callable[[], _Loss] | None = None) -> _Loss | None:
        """Take one step."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._take_step()
        return loss

    def _take_step(self) -> None:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """As torch's, in which the state of a sharded parameter is sharded like it."""
        state_dict = super().state_dict()
        for key, parameter in self._by_key(state_dict):
            if _torch.is_dtensor(parameter) and (state := state_dict["state"].get(key)):
                names = state.keys() & {*self.state_names, "master"}
                sharded = {name: _torch.sharded_like(parameter, state[name]) for name in names}
                state_dict["state"][key] = state | sharded
        return state_dict

    def _by_key(self, state_dict: dict[str, Any]) -> Iterable[tuple[Any, torch.Tensor]]:
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        return zip(keys, parameters, strict=False)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's, which would round the fp32 state of 16-bit weights to 16 bits."""
        for group in state_dict["param_groups"]:
            if missing := sorted(set(self.defaults) - set(group) - {"differentiable"}):
                raise ValueError(
                    f"the loaded options lack {missing}, so they are not a {type(self).__name__}'s"
                )
        exact = {}
        for key, parameter in self._by_key(state_dict):
            dtype = torch.promote_types(parameter.dtype, torch.float32)
            for name, value in (state := state_dict["state"].get(key, {})).items():
                if name not in (*self.state_names, "master"):
                    continue
                if value.shape != parameter.shape and HELD not in state:
                    raise ValueError(
                        f"the loaded {name} of parameter {key} has the shape {list(value.shape)}, "
                        f"not {list(parameter.shape)}; was it saved from another model?"
                    )
                own = _shards.own_shard(parameter, value)
                exact[parameter, name] = own.to(parameter.device, dtype, copy=True)
        super().load_state_dict(state_dict)
        for (parameter, name), value in exact.items():
            self.state[parameter][name] = value
        for state in self.state.values():
            if "step" in state:
                state["step"] = int(state["step"])


class SignOptimizerBase(UpdateRule, OptimizerBase):
    # Class-level, because torch pickles and copies an optimizer without its other attributes.
    _alone: Alone | None = None
    _stand_in: Callable[[], object] | None = None  # A DistributedOptimizer's, during its step.
    _has_warned_of_lr = False

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._look_at_lr()

    def _look_at_lr(self) -> None:
        self._has_warned_of_lr = self._has_warned_of_lr or warns_of_lr(self, type(self).__name__)

    def _take_step(self) -> None:
        """Unwrapped, that is the step of a world of one rank."""
        self._look_at_lr()
        if self._stand_in is not None:
            self._stand_in()
            return
        if self._alone is None:
            self._alone = Alone(Parameters(), Skips())
            if (ranks := _log.job().size) > 1:
                _log.warn(
                    f"this job has {ranks} ranks, but a {type(self).__name__} steps on one rank's "
                    "gradients alone; wrap it in hs.DistributedOptimizer"
                )
        self._alone.step(self)


class SignOptimizer(SignOptimizerBase, abc.ABC):
    """The base class for a sign rule of your own.

    >>> class MySignum(hs.optim.SignOptimizer):
    ...     state_names = ("m",)
    ...     def direction(self, param, grad, state, group):
    ...         return group["beta"] * state["m"] + (1 - group["beta"]) * grad
    ...     def update(self, param, grad, state, group):
    ...         state["m"].copy_(self.direction(param, grad, state, group))
    >>> optimizer = MySignum(model.parameters(), lr=1e-3, beta=0.9)

    Further keywords become options of the parameter groups. `state` has a tensor of zeros for each
    of `state_names`, and "step", the number of commits so far. It and `grad` are fp32, or fp64 for
    fp64 weights. A step whose gradient or direction is not finite on any rank is not committed.
    """

    state_names: ClassVar[tuple[str, ...]] = ()
    _in_python = True

    def __init__(self, params: Params, lr: float, weight_decay: float = 0, **options: Any) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, **options})

    @abc.abstractmethod
    def direction(
        self, param: torch.Tensor, grad: torch.Tensor, state: dict[str, Any], group: dict[str, Any]
    ) -> torch.Tensor:
        """Return the tensor whose signs this rank votes for, and change nothing.

        It may run during backward, more than once, and for a step that is then skipped.
        """

    @abc.abstractmethod
    def update(
        self, param: torch.Tensor, grad: torch.Tensor, state: dict[str, Any], group: dict[str, Any]
    ) -> None:
        """Update `state`. It runs once the ranks have agreed on the step, before `param` moves."""
