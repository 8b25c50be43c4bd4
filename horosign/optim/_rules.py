"""The built-in rules. Each ends with w = w * (1 - lr * weight_decay) - lr * verdict."""

from __future__ import annotations

from typing import Any

import torch

from horosign._kernels import Rule
from horosign.optim._base import Params, SignOptimizerBase, require, require_adams, require_betas

# Options of torch's AdamW that would change the result: the one value that fits, and the remedy.
_FIXED_OPTIONS = {
    "amsgrad": (False, "leave it out, or wrap torch.optim.AdamW, which averages whole gradients"),
    "maximize": (False, "leave it out and negate the loss, or these parameters' gradients"),
    "differentiable": (False, "a sign has no useful derivative, so use torch.optim.AdamW"),
    "decoupled_weight_decay": (True, "leave it out, or add the penalty to the loss instead"),
}


def _require_fixed(options: dict[str, Any]) -> None:
    for name, (value, remedy) in _FIXED_OPTIONS.items():
        if bool(options.get(name, value)) != value:
            raise ValueError(f"SignAdamW cannot step with {name}={options[name]}; {remedy}")


class SignSGD(SignOptimizerBase):
    """Votes for the sign of the gradient, and keeps no state (Bernstein et al., 2018)."""

    def __init__(self, params: Params, lr: float, weight_decay: float = 0) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})


class Signum(SignOptimizerBase):
    """Votes for the sign of m = momentum * m + (1 - momentum) * g (Bernstein et al., 2018).

    >>> optimizer = hs.DistributedOptimizer(hs.optim.Signum(model.parameters(), lr=1e-3))
    """

    state_names = ("momentum_buffer",)
    _kernel = Rule.MOMENTUM

    def __init__(
        self, params: Params, lr: float, momentum: float = 0.9, weight_decay: float = 0
    ) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    def _check(self, options: dict[str, Any]) -> None:
        require("momentum", options["momentum"], below=1)

    def _scalars(self, group: dict[str, Any]) -> tuple[float, float, float]:
        return float(group["momentum"]), float(group["momentum"]), 0.0

    def _persistence(self, group: dict[str, Any]) -> float:
        return float(group["momentum"])


class Lion(SignOptimizerBase):
    """Votes for the sign of b1 * m + (1 - b1) * g, and keeps m by b2 (Chen et al., 2023)."""

    state_names = ("exp_avg",)
    _kernel = Rule.MOMENTUM

    def __init__(
        self,
        params: Params,
        lr: float,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    def _check(self, options: dict[str, Any]) -> None:
        require_betas(options["betas"])

    def _scalars(self, group: dict[str, Any]) -> tuple[float, float, float]:
        return float(group["betas"][0]), float(group["betas"][1]), 0.0


class SignAdamW(SignOptimizerBase):
    """AdamW's direction, rounded to one bit, with what the rounding lost carried to later steps.

    >>> optimizer = hs.optim.SignAdamW(model.parameters(), lr=1e-3, fused=True)

    Over many steps a weight moves by the ranks' mean Adam direction, but every step moves it by the
    whole rate. So a weight with no gradient, such as a `padding_idx` row, steps back and forth by
    the rate. Start from the learning rate that suits AdamW.

    It takes `torch.optim.AdamW`'s arguments, though the second beta defaults to 0.99. `foreach`,
    `fused` and `capturable` have no effect. `amsgrad`, `maximize` and `differentiable` raise
    `ValueError` if true, in a parameter group too.
    """

    state_names = ("exp_avg", "exp_avg_sq", "carry")
    _kernel = Rule.ADAMW

    def __init__(
        self,
        params: Params,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        # None of these joins the defaults, or earlier state_dicts would lack it.
        _require_fixed({"amsgrad": amsgrad, "maximize": maximize, "differentiable": differentiable})
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        )

    def _check(self, options: dict[str, Any]) -> None:
        _require_fixed(options)
        require_adams(options)

    def _scalars(self, group: dict[str, Any]) -> tuple[float, float, float]:
        return float(group["betas"][0]), float(group["betas"][1]), float(group["eps"])
