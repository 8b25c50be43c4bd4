"""What a rank adds to a framework's checkpoint, which has rank 0's optimizers alone.

Each rank keeps its part on its own disk. docs/frameworks.md has the layout.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from horosign import _log
from horosign._collectives.checksums import checksums
from horosign._collectives.objects import allgather_object, broadcast_object
from horosign._frameworks.team import Team
from horosign._job import queries
from horosign._job.reports import digest
from horosign._state import checkpoint_file
from horosign._state.generators import random_state, set_random_state
from horosign._state.optimizers import load_unconverted, on_cpu, parameters_of
from horosign._state.together import together

FORMAT, VERSION = "horosign rank", 1
Part = dict[str, Any]
_LABEL = "a framework's checkpoint"
_REMEDY = "restore it, or delete every rank's such file to go on from the framework's state alone"


def _parameters(team: Team) -> list[torch.Tensor]:
    return [p for optimizer in team.optimizers for p in parameters_of(optimizer)]


def _weights_digest(team: Team, places: Collection[int]) -> str:
    """It ties a part to the framework's files."""
    return digest(checksums(p for place, p in enumerate(_parameters(team)) if place in places))


def own_part(team: Team) -> Part:
    """Every rank calls it, once the team has settled."""
    # The framework has rank 0's state, and with whole gradients all ranks have the same.
    is_known = queries.rank() == 0 or team.is_dense
    optimizers = [
        {
            "state": None if is_known else optimizer.state_dict(),
            "on_cpu": on_cpu(optimizer),
            "job": optimizer._driver.schedule.shared_state(),
        }
        for optimizer in team.optimizers
    ]
    # Frozen weights need not be in the framework's files.
    trainable = [place for place, p in enumerate(_parameters(team)) if p.requires_grad]
    return {
        "format": FORMAT,
        "version": VERSION,
        "ranks": queries.size(),
        "trainable": trainable,
        "weights": _weights_digest(team, set(trainable)),
        "optimizers": optimizers,
        "random": random_state(),
    }


def _choose(team: Team, paths: Mapping[int, str], read: Callable[[str], Any]) -> Part:
    """This rank's part, or any that it can see if another number of ranks has saved them."""
    rank = queries.rank()
    if not paths:
        raise ValueError(f"other ranks have a file of their own there, but it has none; {_REMEDY}")
    path = paths.get(rank) or paths[sorted(paths)[rank % len(paths)]]
    part = read(path)
    if not isinstance(part, dict) or (part.get("format"), part.get("version")) != (FORMAT, VERSION):
        raise ValueError(f"'{path}' is foreign, or of a newer horosign; upgrade, or {_REMEDY}")
    if part["ranks"] == queries.size() and rank not in paths:
        raise ValueError(f"the file of this rank is missing beside '{path}'; {_REMEDY}")
    weights = _weights_digest(team, set(part["trainable"]))
    if len(part["optimizers"]) != len(team.optimizers) or part["weights"] != weights:
        raise ValueError(
            f"'{path}' was saved beside other weights or optimizers, as when a job is killed "
            f"while it saves; use an earlier checkpoint, or {_REMEDY}"
        )
    return part


def restore(
    team: Team, where: object, paths: Mapping[int, str], read: Callable[[str], Any]
) -> Callable[[], None]:
    """On every rank, after the framework's own load. `paths` are the parts in sight, by rank.

    Returns the call that restores the random generators, for a framework that does not.
    """
    if not team.optimizers or not any(allgather_object(bool(paths))):
        if not team.is_dense:
            _log.warn(
                f"'{where}' has no files of the single ranks, so all go on from the optimizer "
                "state that the framework has saved, and not with the bits of an unbroken run"
            )
        return lambda: None
    with together(_LABEL, f"cannot resume from '{where}'"):
        part = _choose(team, paths, read)
    is_resized = any(allgather_object(part["ranks"] != queries.size()))
    for optimizer, saved in zip(team.optimizers, part["optimizers"], strict=True):
        if saved["state"] is not None:
            load_unconverted(optimizer, saved["state"], saved["on_cpu"])
        if is_resized:
            saved["job"].pop("carries", None)  # They count votes among the ranks that saved them.
        optimizer._driver.schedule.load_shared_state(saved["job"])
    return lambda: None if is_resized else set_random_state(part["random"])


def by_number(paths: list[str], stem: str, suffix: str = "") -> dict[int, str]:
    pattern = re.compile(f"{re.escape(stem)}([0-9]+){re.escape(suffix)}")
    return {int(found[1]): path for path in paths if (found := pattern.fullmatch(Path(path).name))}


def save_in(folder: str | Path, team: Team) -> None:
    part, path = own_part(team), Path(folder, f"horosign_rank_{queries.rank()}.pt")
    with together(_LABEL, f"cannot write '{path}'"):
        path.parent.mkdir(parents=True, exist_ok=True)
        checkpoint_file.write_whole(path, part)


def load_from(folder: str | Path, team: Team) -> None:
    def read(path: str) -> Any:
        checkpoint_file.check_whole(Path(path))
        return torch.load(path, map_location="cpu", weights_only=True)

    paths = by_number(list(map(str, Path(folder).iterdir())), "horosign_rank_", ".pt")
    restore(team, folder, paths, read)


def is_first_on_disk(folder: str | Path) -> bool:
    """Whether no lower rank sees the same `folder` as this one. Every rank calls it."""
    stem = f".horosign-{broadcast_object(secrets.token_hex(8))}-"
    own, failure = Path(folder, f"{stem}{queries.rank()}"), f"cannot write to '{folder}'"
    with together(_LABEL, failure):
        own.parent.mkdir(parents=True, exist_ok=True)
        own.touch()
    try:
        with together(_LABEL, failure):
            return min(by_number(list(map(str, own.parent.iterdir())), stem)) == queries.rank()
    finally:
        own.unlink()
