"""The built-in rules. Each ends with w = w * (1 - lr * weight_decay) - lr * verdict."""

from __future__ import annotations

from typing import Any

from horosign._kernels import Rule
from horosign.optim._base import Params, SignOptimizerBase, require


def _require_betas(betas: tuple[float, float]) -> None:
    if len(betas) != 2:
        raise ValueError(f"betas is {betas}; pass two numbers")
    for beta in betas:
        require("a beta", beta, below=1)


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
        _require_betas(options["betas"])

    def _scalars(self, group: dict[str, Any]) -> tuple[float, float, float]:
        return float(group["betas"][0]), float(group["betas"][1]), 0.0


class SignAdamW(SignOptimizerBase):
    """AdamW's direction, rounded to one bit, with what the rounding lost carried to later steps.

    Over many steps a weight moves by the ranks' mean Adam direction, so rarely used weights stay
    put. Start from twice the learning rate that suits AdamW.
    """

    state_names = ("exp_avg", "exp_avg_sq", "carry")
    _kernel = Rule.ADAMW

    def __init__(
        self,
        params: Params,
        lr: float,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        )

    def _check(self, options: dict[str, Any]) -> None:
        _require_betas(options["betas"])
        if not 1e-37 <= options["eps"] < float("inf"):
            raise ValueError(f"eps is {options['eps']}; it must be finite and at least 1e-37")

    def _scalars(self, group: dict[str, Any]) -> tuple[float, float, float]:
        return float(group["betas"][0]), float(group["betas"][1]), float(group["eps"])
