"""Noticing that a wrapped optimizer is driven by something that does not know of horosign."""

import traceback
import weakref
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
_ddp_wrappers: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()


def _note_ddp(parent: torch.nn.Module, name: str, child: torch.nn.Module) -> None:
    """DDP leaves no mark on a parameter, so each wrapper is noted as it takes in its model."""
    if isinstance(parent, DistributedDataParallel):
        _ddp_wrappers.add(parent)


torch.nn.modules.module.register_module_module_registration_hook(_note_ddp)


def _calling_framework() -> str | None:
    """The outermost counts, since Trainer is built on Accelerate.

    Only the stack can tell, because no framework leaves a mark on the optimizer that it steps.
    """
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None)]
    packages = (module.partition(".")[0] for module in reversed(modules))
    return next((package for package in packages if package in _REPLACEMENTS), None)


def warn_of_stock_classes(entries: Sequence[Entry], members: Members, is_adopted: bool) -> None:
    """In the first step of a member."""
    under_ddp = {id(parameter) for ddp in _ddp_wrappers for parameter in ddp.parameters()}
    if any(id(entry.parameter) in under_ddp for entry in entries):
        _log.warn(
            "this model is also wrapped in DistributedDataParallel, which sends every gradient in "
            "full, so horosign saves no bytes; train the bare model",
            members,
        )
    if not is_adopted and members.size > 1 and (name := _calling_framework()):
        _log.warn(
            f"the stock classes of {name} are stepping a DistributedOptimizer. They may give all "
            "ranks the same data or send gradients in full, never flush, and save one rank's "
            f"state; use {_REPLACEMENTS[name]}",
            members,
        )
