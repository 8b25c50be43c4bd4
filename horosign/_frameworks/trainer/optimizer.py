"""The optimizer that `Trainer` makes from its arguments."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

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
_ONLY_TORCHS = ("amsgrad", "maximize", "differentiable")
_OF_KERNELS = ("foreach", "fused", "capturable")
_ASKS_FOR_ANOTHER = (
    "muon=True makes the optimizer, but optimizers, optimizer_cls_and_kwargs, "
    "get_optimizer_cls_and_kwargs or the arguments' optim asks for another; leave out one of "
    "the two"
)


def _choice_of_subclass(trainer: Any) -> Any:
    """None if the arguments alone decide. Their class may need a package that is not there."""
    choose = trainer.get_optimizer_cls_and_kwargs
    is_stock = choose is transformers.Trainer.get_optimizer_cls_and_kwargs
    return None if is_stock else choose(trainer.args, trainer.model)


def _adamws_keywords(kind: object, given: Mapping[str, Any]) -> dict[str, Any] | None:
    """For the class that takes its place. None unless it is a plain AdamW."""
    if kind is not torch.optim.AdamW or any(map(given.get, _ONLY_TORCHS)):
        return None
    kept = {key: own for key, own in given.items() if key not in (*_ONLY_TORCHS, *_OF_KERNELS)}
    return {"lr": 1e-3, "betas": (0.9, 0.999)} | kept  # These defaults are torch's alone.


def class_and_kwargs(trainer: Any, options: Mapping[str, Any], muon: bool) -> Any:
    """What takes the place of `optimizer_cls_and_kwargs`."""
    args, name = trainer.args, trainer.args.optim.value
    if trainer.optimizer is not None or trainer.optimizer_cls_and_kwargs is not None:
        return trainer.optimizer_cls_and_kwargs
    steps_alone = isinstance(options.get("schedule"), Local | Swarm)
    votes = options.get("op") in (None, MajorityVote) and not steps_alone
    betas = args.adam_beta1, args.adam_beta2
    keywords: dict[str, Any] | None
    keywords = {"lr": args.learning_rate, "betas": betas, "eps": args.adam_epsilon}
    if (chosen := _choice_of_subclass(trainer)) is not None:
        keywords = _adamws_keywords(*chosen)
    if muon:
        if keywords is None:
            raise ValueError(_ASKS_FOR_ANOTHER)
        is_alone = queries.size() == 1 and not any(options.values())
        return SignMuon if votes and not is_alone else Muon, keywords
    if name in _STEP_IN_BACKWARD and (queries.size() > 1 or steps_alone):
        raise ValueError(
            f"optim={name!r} moves each weight during backward, before the ranks can agree on "
            "the step; use another optimizer, such as 'adafactor'"
        )
    if chosen is not None:
        return (SignAdamW, keywords) if votes and keywords else chosen
    if not (votes and name.startswith(_ADAMW)):
        return None
    if name not in _PLAIN:
        _log.warn(
            f"SignAdamW takes the place of optim={name!r}, and keeps 12 bytes of state for each "
            "weight; to keep that optimizer, pass schedule=hs.Local(16) or op=hs.Average"
        )
    return SignAdamW, keywords


def require_no_other(trainer: Any) -> None:
    """For `muon=True`. A subclass is asked later, as it may not have finished its own set-up."""
    is_given = trainer.optimizer is not None or trainer.optimizer_cls_and_kwargs is not None
    if is_given or trainer.args.optim.value not in _PLAIN:
        raise ValueError(_ASKS_FOR_ANOTHER)


def _is_saved_unsplit(checkpoint: object) -> bool:
    if not isinstance(checkpoint, str | Path) or not Path(checkpoint, "optimizer.pt").is_file():
        return False
    saved = torch.load(Path(checkpoint, "optimizer.pt"), "cpu", weights_only=True, mmap=True)
    return any(group.get("muon", False) is None for group in saved["param_groups"])


def split_muon(optimizer: object, model: torch.nn.Module, checkpoint: object) -> None:
    """Split a new one's groups as from the module, unless it is to load groups that are not."""
    if isinstance(optimizer, _MuonBase) and not _is_saved_unsplit(checkpoint):
        optimizer._split_as(model)
