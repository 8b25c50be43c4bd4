"""Optimizers whose steps are signs, so that ranks need only exchange bits, and Muon."""

from horosign.optim._base import SignOptimizer
from horosign.optim._muon import Muon, SignMuon
from horosign.optim._rules import Lion, SignAdamW, SignSGD, Signum

__all__ = ["Lion", "Muon", "SignAdamW", "SignMuon", "SignOptimizer", "SignSGD", "Signum"]
