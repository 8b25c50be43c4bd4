"""What a rank adds to a framework's checkpoint, which has rank 0's optimizers alone.

Each rank keeps its part on its own disk. docs/frameworks.md has the layout.
"""

from __future__ import annotations

import functools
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
from horosign._job.hosts import Hosts
from horosign._job.process_sets import global_process_set
from horosign._job.reports import digest
from horosign._state.checkpoints import file
from horosign._state.generators import random_state, set_random_state
from horosign._state.optimizers import join_spans, load_unconverted, on_cpu, parameters_of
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
    is_known = (queries.rank() == 0 and not team.is_by_host) or team.is_dense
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
        "hosts": Hosts.of(global_process_set).ranks,
        "by_host": team.is_by_host,
        "trainable": trainable,
        "weights": _weights_digest(team, set(trainable)),
        "optimizers": optimizers,
        "random": random_state(),
    }


def _read(team: Team, path: str, read: Callable[[str], Any]) -> Part:
    part = read(path)
    if not isinstance(part, dict) or (part.get("format"), part.get("version")) != (FORMAT, VERSION):
        raise ValueError(f"'{path}' is foreign, or of a newer horosign; upgrade, or {_REMEDY}")
    weights = _weights_digest(team, set(part["trainable"]))
    if len(part["optimizers"]) != len(team.optimizers) or part["weights"] != weights:
        raise ValueError(
            f"'{path}' was saved beside other weights or optimizers, as when a job is killed "
            f"while it saves; use an earlier checkpoint, or {_REMEDY}"
        )
    return part


def _choose(team: Team, paths: Mapping[int, str], read: Callable[[str], Any]) -> Part:
    """This rank's part, or any that it can see if other ranks or hosts have saved them."""
    if not paths:
        raise ValueError(f"other ranks have a file of their own there, but it has none; {_REMEDY}")
    hosts, rank = Hosts.of(global_process_set), queries.rank()

    @functools.cache
    def part_of(saver: int) -> Part:
        if saver not in paths:
            whose = "this rank" if saver == rank else f"rank {saver}"
            raise ValueError(f"the file of {whose} is missing beside '{paths[chosen]}'; {_REMEDY}")
        return _read(team, paths[saver], read)

    # Where hosts vote, the ranks of one must all take the state of one host.
    chosen = hosts.mates[0] if team.is_by_host else rank
    chosen = chosen if chosen in paths else sorted(paths)[chosen % len(paths)]
    saved_hosts = part_of(chosen).get("hosts", [[chosen]])
    mates = next(ranks for ranks in saved_hosts if chosen in ranks)
    if not team.is_by_host:
        part = part_of(rank if part_of(chosen)["ranks"] == queries.size() else chosen)
    elif part_of(chosen).get("by_host"):
        part = part_of(mates[hosts.place % len(mates)])
    else:
        part = part_of(chosen)
    for number, (optimizer, saved) in enumerate(
        zip(team.optimizers, part["optimizers"], strict=True)
    ):
        if saved["state"] is not None:
            states = (part_of(saver)["optimizers"][number]["state"] for saver in mates)
            join_spans(optimizer, saved["state"], states, len(mates))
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
    hosts = Hosts.of(global_process_set).ranks
    is_same = (part["ranks"], part.get("by_host", False)) == (queries.size(), team.is_by_host)
    is_resized = not all(
        allgather_object(is_same and (not team.is_by_host or part["hosts"] == hosts))
    )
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
        file.write_whole(path, part)


def load_from(folder: str | Path, team: Team) -> None:
    def read(path: str) -> Any:
        file.check_whole(Path(path))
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
