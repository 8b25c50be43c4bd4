"""The optimizer that `Trainer` makes from its arguments."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from horosign import _log
from horosign._collectives.options import MajorityVote
from horosign._job import queries
from horosign._training.handle import Local
from horosign.optim import SignAdamW
from horosign.optim._muon import _MuonBase

_PLAIN = ("adamw_torch", "adamw_torch_fused")
_ADAMW = ("adamw_", "paged_adamw_")  # The rest of such a name says how it keeps its state.
_STEP_IN_BACKWARD = ("lomo", "adalomo")


def class_and_kwargs(trainer: Any, options: Mapping[str, Any]) -> Any:
    """What takes the place of `optimizer_cls_and_kwargs`."""
    args, name = trainer.args, trainer.args.optim.value
    if trainer.optimizer is not None or trainer.optimizer_cls_and_kwargs is not None:
        return trainer.optimizer_cls_and_kwargs
    if name in _STEP_IN_BACKWARD and queries.size() > 1:
        raise ValueError(
            f"optim={name!r} moves each weight during backward, before the ranks can agree on "
            "the step; use another optimizer, such as 'adafactor'"
        )
    votes = options.get("op") in (None, MajorityVote)
    if not (votes and name.startswith(_ADAMW)) or isinstance(options.get("schedule"), Local):
        return None
    if name not in _PLAIN:
        _log.warn(
            f"SignAdamW takes the place of optim={name!r}, and keeps 12 bytes of state for each "
            "weight; to keep that optimizer, pass schedule=hs.Local(16) or op=hs.Average"
        )
    betas = args.adam_beta1, args.adam_beta2
    return SignAdamW, {"lr": args.learning_rate, "betas": betas, "eps": args.adam_epsilon}


def _is_saved_unsplit(checkpoint: object) -> bool:
    if not isinstance(checkpoint, str | Path) or not Path(checkpoint, "optimizer.pt").is_file():
        return False
    saved = torch.load(Path(checkpoint, "optimizer.pt"), "cpu", weights_only=True, mmap=True)
    return any(group.get("muon", False) is None for group in saved["param_groups"])


def split_muon(optimizer: object, model: torch.nn.Module, checkpoint: object) -> None:
    """Split a new one's groups as from the module, unless it is to load groups that are not."""
    if isinstance(optimizer, _MuonBase) and not _is_saved_unsplit(checkpoint):
        optimizer._split_as(model)
