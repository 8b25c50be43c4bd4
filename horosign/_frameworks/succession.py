"""Which optimizer may go on from the state that another has left in a framework's checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

# Within each, the state means the same. `Trainer` changes between the first with the schedule.
_FAMILIES = ({"Adam", "AdamW", "SignAdamW"}, {"Muon", "SignMuon"})
_REMEDY = "resume with the optimizer and schedule that saved it, or load only the model's weights"


def options_of(optimizer: torch.optim.Optimizer) -> list[set[str]]:
    return [set(group) for group in optimizer.param_groups]


def require_kind(optimizer: torch.optim.Optimizer, kind: str | None) -> None:
    """`kind` is the name of the class that saved, if the checkpoint has it."""
    names = {own.__name__ for own in type(optimizer).__mro__}
    kin = next((family for family in _FAMILIES if kind in family), {kind})
    if kind is not None and not names & kin:
        raise ValueError(
            f"its optimizer was {kind}, whose state {type(optimizer).__name__} cannot use; "
            f"{_REMEDY}"
        )


def require_options(optimizer: torch.optim.Optimizer) -> None:
    """After a load, which takes any optimizer's options and leaves the next step to fail."""
    for options in options_of(optimizer):
        if missing := sorted(optimizer.defaults.keys() - options - {"differentiable"}):
            raise ValueError(
                f"its optimizer had no {', '.join(missing)}, so it was no "
                f"{type(optimizer).__name__}; {_REMEDY}"
            )


def is_same(
    optimizer: torch.optim.Optimizer, options: list[set[str]], saved: Mapping[str, Any]
) -> bool:
    """Whether the state must stay as it is. `options` are the optimizer's before any load."""
    if "kind" in saved:
        return bool(saved["kind"] == type(optimizer).__name__)
    differences = zip(options, saved["state"]["param_groups"], strict=True)
    # Of torch's Adams and horosign's, only the former have this option.
    return not any("amsgrad" in ours ^ set(theirs) for ours, theirs in differences)
