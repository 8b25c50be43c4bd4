"""What a rank adds to a framework's checkpoint, which has rank 0's optimizers alone.

Each rank keeps its part on its own disk. docs/frameworks.md has the layout.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from horosign import _log
from horosign._collectives.checksums import checksums
from horosign._collectives.objects import allgather_plain
from horosign._frameworks import succession
from horosign._frameworks.staging import LABEL
from horosign._frameworks.team import Team
from horosign._job import queries
from horosign._job.hosts import Hosts
from horosign._job.process_sets import global_process_set
from horosign._job.reports import digest
from horosign._state import one_state
from horosign._state.checkpoints import claims, file, numbering
from horosign._state.generators import random_state, set_random_state
from horosign._state.optimizers import join_spans, load_unconverted, on_cpu, parameters_of
from horosign._state.together import blaming, together
from horosign._training.handle import Handle

FORMAT, VERSION = "horosign rank", 1
Part = dict[str, Any]
_REMEDY = "restore it, or delete every rank's such file to go on from the framework's state alone"


def _parameters(team: Team) -> list[torch.Tensor]:
    return [p for optimizer in team.optimizers for p in parameters_of(optimizer)]


def _weights_digest(team: Team, places: Collection[int]) -> str:
    """It ties a part to the framework's files."""
    return digest(checksums(p for place, p in enumerate(_parameters(team)) if place in places))


def own_part(team: Team, replaced: Mapping[int, str]) -> Part:
    """Every rank calls it, once the team has settled, with the files that the save replaces."""
    number = numbering.following(LABEL, (numbering.of_file(Path(p)) for p in replaced.values()))
    # The framework has rank 0's state, and with whole gradients all ranks have the same.
    is_known = (queries.rank() == 0 and not team.is_by_host) or team.is_dense
    optimizers = [
        {
            "kind": type(optimizer).__name__,
            "state": None if is_known else optimizer.state_dict(),
            "on_cpu": on_cpu(optimizer),
            "job": Handle(optimizer).shared_state(),
        }
        for optimizer in team.optimizers
    ]
    # Frozen weights need not be in the framework's files.
    trainable = [place for place, p in enumerate(_parameters(team)) if p.requires_grad]
    return {
        "format": FORMAT,
        "version": VERSION,
        numbering.KEY: number,
        "ranks": queries.size(),
        "hosts": Hosts.of(global_process_set).ranks,
        "by_host": team.is_by_host,
        "trainable": trainable,
        "weights": _weights_digest(team, set(trainable)),
        "optimizers": optimizers,
        "random": random_state(),
    }


def _checked(path: str, read: Callable[[str], Any]) -> Part:
    try:
        part = read(path)
    except OSError:
        raise
    except Exception as error:
        raise ValueError(
            f"'{path}' is damaged, or holds more than tensors and plain data; {_REMEDY}"
        ) from error
    if not isinstance(part, dict) or (part.get("format"), part.get("version")) != (FORMAT, VERSION):
        raise ValueError(f"'{path}' is foreign, or of a newer horosign; upgrade, or {_REMEDY}")
    return part


def _host_of(part: Part, saver: int) -> list[int]:
    hosts: list[list[int]] = part.get("hosts", [[saver]])
    return next(ranks for ranks in hosts if saver in ranks)


def _disk_of(part: Part, saver: int) -> list[int]:
    """The ranks whose files were written beside this one."""
    return part.get("disk") or _host_of(part, saver)


def _first_choice(team: Team, paths: Mapping[int, str]) -> int:
    if not paths:
        raise ValueError(f"other ranks have a file of their own there, but it has none; {_REMEDY}")
    # Where hosts vote, the ranks of one must all take the state of one host.
    chosen = Hosts.of(global_process_set).own_ranks[0] if team.is_by_host else queries.rank()
    return chosen if chosen in paths else sorted(paths)[chosen % len(paths)]


def _choose(team: Team, paths: Mapping[int, str], read: Callable[[str], Part]) -> tuple[int, Part]:
    """This rank's part, or any that it can see if other ranks or hosts have saved them."""
    hosts, rank, chosen = Hosts.of(global_process_set), queries.rank(), _first_choice(team, paths)

    @functools.cache
    def part_of(saver: int) -> Part:
        if saver not in paths:
            whose = "this rank" if saver == rank else f"rank {saver}"
            raise ValueError(f"the file of {whose} is missing beside '{paths[chosen]}'; {_REMEDY}")
        part = read(paths[saver])
        weights = _weights_digest(team, set(part["trainable"]))
        if len(part["optimizers"]) != len(team.optimizers) or part["weights"] != weights:
            raise ValueError(
                f"'{paths[saver]}' was saved beside other weights or optimizers; build what was "
                f"saved, use another checkpoint, or {_REMEDY}"
            )
        return part

    first = part_of(chosen)
    mates, taken = _host_of(first, chosen), chosen
    if team.is_by_host and first.get("by_host"):
        taken = mates[hosts.place % len(mates)]
    elif not team.is_by_host and first["ranks"] == queries.size():
        taken = rank if rank in _disk_of(first, chosen) else chosen
    part = part_of(taken)
    for number, (optimizer, saved) in enumerate(
        zip(team.optimizers, part["optimizers"], strict=True)
    ):
        if saved["state"] is not None:
            states = (part_of(saver)["optimizers"][number]["state"] for saver in mates)
            join_spans(optimizer, saved["state"], states, len(mates))
    return taken, part


def restore(
    team: Team,
    where: object,
    paths: Mapping[int, str],
    read: Callable[[str], Any],
    load_stock: Callable[[], None],
) -> Callable[[], None]:
    """On every rank, around the framework's own load. `paths` are the parts in sight, by rank.

    Returns the call that restores the random generators, for a framework that does not.
    """
    failure, read = (
        f"cannot resume from '{where}'",
        functools.cache(functools.partial(_checked, read=read)),
    )
    has_parts = bool(team.optimizers) and any(allgather_plain(bool(paths), LABEL))
    fresh = list(map(succession.options_of, team.optimizers))
    kinds: list[str | None] = []
    for optimizer in team.optimizers:
        Handle(optimizer).attach()  # It may wait for the other ranks.
    with together(LABEL, failure):
        if has_parts:
            kinds = [
                own.get("kind") for own in read(paths[_first_choice(team, paths)])["optimizers"]
            ]
        for optimizer, kind in zip(team.optimizers, kinds, strict=False):
            succession.require_kind(optimizer, kind)
    with together(LABEL, failure):
        try:
            load_stock()
        except OSError:
            raise
        except Exception:
            with blaming("the framework cannot load it into this model and optimizer"):
                raise
        for optimizer in team.optimizers:
            succession.require_options(optimizer)
        if has_parts:
            saver, part = _choose(team, paths, read)
    if not has_parts:
        if not team.is_dense:
            _log.warn(
                f"'{where}' has no files of the single ranks, so all go on from the optimizer "
                "state that the framework has saved, and not with the bits of an unbroken run"
            )
        for optimizer in team.optimizers:
            one_state.ensure(optimizer)
        return lambda: None
    numbering.note(part.get(numbering.KEY, 0))
    is_resized = _is_resized(team, where, saver, part)
    with together(LABEL, failure), blaming("its optimizer or schedule does not fit this one"):
        for optimizer, saved, options in zip(
            team.optimizers, part["optimizers"], fresh, strict=True
        ):
            if saved["state"] is not None and succession.is_same(optimizer, options, saved):
                load_unconverted(optimizer, saved["state"], saved["on_cpu"])
            elif saved["state"] is not None:
                optimizer.load_state_dict(saved["state"])
            Handle(optimizer).load_shared_state(saved["job"], same_voters=not is_resized)
    for optimizer in team.optimizers:
        one_state.ensure(optimizer)
    return lambda: None if is_resized else set_random_state(part["random"])


def _is_resized(team: Team, where: object, saver: int, part: Part) -> bool:
    """Whether any rank goes on from another's part, or in a job of another shape."""
    is_same = (part["ranks"], part.get("by_host", False)) == (queries.size(), team.is_by_host)
    is_same &= not team.is_by_host or part.get("hosts") == Hosts.of(global_process_set).ranks
    shapes, places = zip(*allgather_plain((is_same, saver == queries.rank()), LABEL), strict=True)
    if all(shapes) and not all(places):
        _log.warn(
            f"not every rank has its own file of '{where}', so the run goes on from the saved "
            "weights, but not with the bits of an unbroken one; start the hosts in their old order"
        )
    return not (all(shapes) and all(places))


def by_number(paths: list[str], stem: str, suffix: str = "") -> dict[int, str]:
    pattern = re.compile(f"{re.escape(stem)}([0-9]+){re.escape(suffix)}")
    return {int(found[1]): path for path in paths if (found := pattern.fullmatch(Path(path).name))}


def stem_beside(checkpoint: str) -> str:
    """Lightning numbers its checkpoints for SLURM by all the digits in any name like theirs."""
    name = Path(checkpoint).name
    own = name.replace("hpc_ckpt_", "hpc_ckpt-") if name.startswith("hpc_ckpt_") else name
    return f"{checkpoint.removesuffix(name)}{own}.rank"


def beside(checkpoint: str, paths: list[str], suffix: str = "") -> dict[int, str]:
    """Those of `paths` that belong to a file of Lightning's, by either form of their names."""
    name = Path(checkpoint).name
    return by_number(paths, f"{name}.rank", suffix) | by_number(paths, stem_beside(name), suffix)


def in_folder(folder: str | Path) -> dict[int, str]:
    paths = [str(Path(folder, name)) for name in claims.names_in(Path(folder))]
    return by_number(paths, "horosign_rank_", ".pt")


def write_in(folder: Path, part: Part, disk: list[int]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    file.write_whole(folder / f"horosign_rank_{queries.rank()}.pt", part | {"disk": disk})


def _mapped(path: str) -> Part:
    return _checked(path, lambda own: torch.load(own, "cpu", weights_only=True, mmap=True))


def are_all_there(paths: Mapping[int, str]) -> bool:
    """Whether `paths` are none, or all that one save has written in their folder."""
    with contextlib.suppress(ValueError):
        return not paths or set(_disk_of(_mapped(paths[min(paths)]), min(paths))) <= paths.keys()
    return False


def saved_beside(paths: Mapping[int, str]) -> list[str] | None:
    """The names of the framework's files, if those of the ranks list them."""
    return _mapped(paths[min(paths)]).get("files") if paths else None


def load_from(folder: str | Path, team: Team, load_stock: Callable[[], None]) -> None:
    def read(path: str) -> Any:
        file.check_whole(Path(path))
        return torch.load(path, map_location="cpu", weights_only=True)

    restore(team, folder, in_folder(folder), read, load_stock)
