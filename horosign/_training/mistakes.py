"""Noticing that a wrapped optimizer is driven by something that does not know of horosign."""

import inspect
import types

from horosign import _log, _torch
from horosign._training.replica import Replica

# The outermost of these that is calling counts, since Trainer is built on Accelerate.
_REPLACEMENTS = {
    "transformers": "horosign.transformers.Trainer (or TrainerMixin)",
    "lightning": "strategy=horosign.lightning.HorosignStrategy()",
    "pytorch_lightning": "lightning.Trainer(strategy=horosign.lightning.HorosignStrategy())",
    "accelerate": "horosign.accelerate.Accelerator",
}


def _calling_framework() -> str | None:
    found: str | None = None
    frame: types.FrameType | None = inspect.currentframe()
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        found, frame = package if package in _REPLACEMENTS else found, frame.f_back
    return found


def warn_of_stock_classes(replica: Replica) -> None:
    """In the first step of a member."""
    if _torch.is_under_ddp(entry.parameter for entry in replica.entries):
        _log.warn(
            "this model is also wrapped in DistributedDataParallel, which sends every gradient in "
            "full, so horosign saves no bytes; train the bare model",
            replica.members,
        )
    if not replica.is_integrated and replica.members.size > 1 and (name := _calling_framework()):
        _log.warn(
            f"the stock classes of {name} are stepping a DistributedOptimizer. They may give all "
            "ranks the same data or send gradients in full, never flush, and save one rank's "
            f"state; use {_REPLACEMENTS[name]}",
            replica.members,
        )
