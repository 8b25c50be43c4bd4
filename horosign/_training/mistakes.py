"""Noticing that a wrapped optimizer is driven by something that does not know of horosign."""

import gc
import traceback
from collections.abc import Sequence

import torch
from torch.nn.parallel import DistributedDataParallel

from horosign import _log
from horosign._job.session import Members
from horosign.optim._parameters import Entry

_REPLACEMENTS = {
    "transformers": "horosign.transformers.Trainer (or TrainerMixin)",
    "lightning": "strategy=horosign.lightning.HorosignStrategy()",
    "pytorch_lightning": "lightning.Trainer(strategy=horosign.lightning.HorosignStrategy())",
    "accelerate": "horosign.accelerate.Accelerator",
}


def _is_under_ddp(entries: Sequence[Entry]) -> bool:
    """Only the heap can tell, because DDP leaves no mark on a parameter."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    ours = {id(entry.parameter) for entry in entries}
    wrappers = (own for own in gc.get_objects() if issubclass(type(own), DistributedDataParallel))
    return any(not ours.isdisjoint(map(id, wrapper.parameters())) for wrapper in wrappers)


def _calling_framework() -> str | None:
    """The outermost counts, since Trainer is built on Accelerate.

    Only the stack can tell, because no framework leaves a mark on the optimizer that it steps.
    """
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None)]
    packages = (module.partition(".")[0] for module in reversed(modules))
    return next((package for package in packages if package in _REPLACEMENTS), None)


def warn_of_stock_classes(entries: Sequence[Entry], members: Members, is_adopted: bool) -> None:
    """In the first step of a member."""
    if _is_under_ddp(entries):
        _log.warn(
            "this model is also wrapped in DistributedDataParallel, which sends every gradient in "
            "full, so horosign saves no bytes; train the bare model",
            members,
        )
    if not is_adopted and members.size > 1 and (name := _calling_framework()):
        _log.warn(
            f"the stock classes of {name} are stepping a DistributedOptimizer. They may give all "
            "ranks the same data or send gradients in full. They also never call "
            "optimizer.flush(), and save only one rank's optimizer state; use "
            f"{_REPLACEMENTS[name]}",
            members,
        )
