"""The optimizer that `Trainer` makes from its arguments."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from horosign import _log
from horosign._collectives.options import MajorityVote
from horosign._job import queries
from horosign._swarm.swarm import Swarm
from horosign._training.handle import Local
from horosign.optim import Muon, SignAdamW, SignMuon
from horosign.optim._muon import _MuonBase

_PLAIN = ("adamw_torch", "adamw_torch_fused")
_ADAMW = ("adamw_", "paged_adamw_")  # The rest of such a name says how it keeps its state.
_STEP_IN_BACKWARD = ("lomo", "adalomo")


def class_and_kwargs(trainer: Any, options: Mapping[str, Any], muon: bool) -> Any:
    """What takes the place of `optimizer_cls_and_kwargs`."""
    args, name = trainer.args, trainer.args.optim.value
    if trainer.optimizer is not None or trainer.optimizer_cls_and_kwargs is not None:
        return trainer.optimizer_cls_and_kwargs
    steps_alone = isinstance(options.get("schedule"), Local | Swarm)
    votes = options.get("op") in (None, MajorityVote) and not steps_alone
    betas = args.adam_beta1, args.adam_beta2
    keywords = {"lr": args.learning_rate, "betas": betas, "eps": args.adam_epsilon}
    if muon:
        is_alone = queries.size() == 1 and not any(options.values())
        return SignMuon if votes and not is_alone else Muon, keywords
    if name in _STEP_IN_BACKWARD and (queries.size() > 1 or steps_alone):
        raise ValueError(
            f"optim={name!r} moves each weight during backward, before the ranks can agree on "
            "the step; use another optimizer, such as 'adafactor'"
        )
    if not (votes and name.startswith(_ADAMW)):
        return None
    if name not in _PLAIN:
        _log.warn(
            f"SignAdamW takes the place of optim={name!r}, and keeps 12 bytes of state for each "
            "weight; to keep that optimizer, pass schedule=hs.Local(16) or op=hs.Average"
        )
    return SignAdamW, keywords


def require_no_other(trainer: Any) -> None:
    """For `muon=True`."""
    is_given = trainer.optimizer is not None or trainer.optimizer_cls_and_kwargs is not None
    if is_given or trainer.args.optim.value not in _PLAIN:
        raise ValueError(
            "muon=True makes the optimizer, but optimizers, optimizer_cls_and_kwargs or the "
            "arguments' optim asks for another; leave out one of the two"
        )


def _is_saved_unsplit(checkpoint: object) -> bool:
    if not isinstance(checkpoint, str | Path) or not Path(checkpoint, "optimizer.pt").is_file():
        return False
    saved = torch.load(Path(checkpoint, "optimizer.pt"), "cpu", weights_only=True, mmap=True)
    return any(group.get("muon", False) is None for group in saved["param_groups"])


def split_muon(optimizer: object, model: torch.nn.Module, checkpoint: object) -> None:
    """Split a new one's groups as from the module, unless it is to load groups that are not."""
    if isinstance(optimizer, _MuonBase) and not _is_saved_unsplit(checkpoint):
        optimizer._split_as(model)
