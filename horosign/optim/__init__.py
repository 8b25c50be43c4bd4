"""Optimizers that move every weight by `lr` along a sign, so that ranks need only exchange bits."""

from horosign.optim._base import SignOptimizer
from horosign.optim._rules import Lion, SignAdamW, SignSGD, Signum

__all__ = ["Lion", "SignAdamW", "SignOptimizer", "SignSGD", "Signum"]
