"""Going on from a framework's checkpoint, each rank with its own optimizer state."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from horosign import _log
from horosign._frameworks.learner import Learner
from horosign._frameworks.saves import disk, rank_files, staging
from horosign._frameworks.saves.rank_files import REMEDY
from horosign._job.hosts import Hosts
from horosign._job.process_sets import global_process_set
from horosign._state.checkpoints import file, numbering, resuming
from horosign._state.checkpoints.parts import Part
from horosign._state.together import Call, blaming
from horosign._training.handle import Handle

# Within each, the state means the same. `Trainer` changes within one with the schedule.
_FAMILIES = ({"Adam", "AdamW", "SignAdamW"}, {"Muon", "SignMuon"})
# These options do not mean the same, or say only how one class computes.
_OF_ONE_KIND = {"gain", "decoupled_weight_decay", "foreach", "fused", "capturable"}
_SAME_OPTIMIZER = (
    "resume with the optimizer and schedule that saved it, or load only the model's weights"
)


def _require_kind(optimizer: torch.optim.Optimizer, kind: str | None) -> None:
    """`kind` is the name of the class that saved, if the checkpoint has it."""
    names = {own.__name__ for own in type(optimizer).__mro__}
    family = next((family for family in _FAMILIES if kind in family), {kind})
    if kind is not None and not names & family:
        raise ValueError(
            f"its optimizer was {kind}, whose state {type(optimizer).__name__} cannot use; "
            f"{_SAME_OPTIMIZER}"
        )


def _require_options(optimizer: torch.optim.Optimizer) -> None:
    """After a load, which takes any optimizer's options and leaves the next step to fail."""
    for group in optimizer.param_groups:
        if missing := sorted(optimizer.defaults.keys() - group.keys() - {"differentiable"}):
            raise ValueError(
                f"its optimizer had no {', '.join(missing)}, so it was not a "
                f"{type(optimizer).__name__}; {_SAME_OPTIMIZER}"
            )


def _decouples_decay(group: Mapping[str, Any], kind: str | None) -> bool:
    return bool(group.get("decoupled_weight_decay", kind != "Adam"))


def _convert_options(
    kind: str | None, optimizer: torch.optim.Optimizer, saved: dict[str, Any]
) -> None:
    """Before a load from another of its family: keep the options that are this class's own."""
    name, names = type(optimizer).__name__, {own.__name__ for own in type(optimizer).__mro__}
    family = next((family for family in _FAMILIES if names & family), None)
    if family is None or kind == name:
        return
    has_carry = any("carry" in state for state in saved["state"].values())
    has_voted = kind.startswith("Sign") if kind and kind in family else has_carry
    votes = any(own.startswith("Sign") for own in names & family)
    saved["param_groups"] = [dict(group) for group in saved["param_groups"]]
    for own, group in zip(optimizer.param_groups, saved["param_groups"], strict=False):
        decays_alike = _decouples_decay(own, name) == _decouples_decay(group, kind)
        if decays_alike and has_voted == votes:
            continue
        for key in ("amsgrad", "maximize"):
            if bool(own.get(key)) != bool(group.get(key)):
                raise ValueError(
                    f"its optimizer had {key}={bool(group.get(key))}, and this {name} has not; "
                    f"{_SAME_OPTIMIZER}"
                )
        for key in _OF_ONE_KIND | (set() if decays_alike else {"weight_decay"}):
            if key in own:
                group[key] = own[key]
            else:
                group.pop(key, None)


@contextlib.contextmanager
def _converting(
    optimizers: Sequence[torch.optim.Optimizer], kinds: Sequence[str | None]
) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for optimizer, kind in zip(optimizers, kinds, strict=False):
            hook = functools.partial(_convert_options, kind)
            hooks.enter_context(optimizer.register_load_state_dict_pre_hook(hook))
        yield


def _saved(optimizer: torch.optim.Optimizer, entry: Mapping[str, Any]) -> resuming.SavedOptimizer:
    state = entry["state"]
    if "kind" in entry or state is None:
        is_same = entry.get("kind") == type(optimizer).__name__
    else:  # From an earlier release. Of torch's Adams and horosign's, only torch's have the option.
        is_same = ("amsgrad" in optimizer.defaults) == ("amsgrad" in state["param_groups"][0])
    on_cpu = entry["on_cpu"] if is_same else None
    return resuming.SavedOptimizer(optimizer, "optimizer", state, on_cpu, entry["job"])


def _first_choice(learner: Learner, rank: int, paths: Mapping[int, str]) -> int:
    if not paths:
        raise ValueError(
            "the checkpoint has horosign's files for other ranks, but this rank finds none; "
            f"{REMEDY}"
        )
    # Where hosts vote, the ranks of one must all take the state of one host.
    wanted = Hosts.of(global_process_set).own_ranks[0] if learner.is_by_host else rank
    return resuming.source_for(wanted, sorted(paths))


def _choose(
    call: Call, learner: Learner, paths: Mapping[int, str], read: Callable[[int], Part]
) -> tuple[int, Part]:
    """This rank's part, or any that it can see if other ranks or hosts have saved them."""
    saver = chosen = _first_choice(learner, call.rank, paths)

    @functools.cache
    def checked(saver: int) -> Part:
        if saver not in paths:
            whose = "this rank" if saver == call.rank else f"rank {saver}"
            raise ValueError(f"the file of {whose} is missing beside '{paths[chosen]}'; {REMEDY}")
        part = read(saver)
        weights = rank_files.weights_digest(learner, set(part["trainable"]))
        fits = part["weights"] == weights or learner.swarm  # Its run has gone on since.
        if len(part["optimizers"]) != len(learner.optimizers) or not fits:
            raise ValueError(
                f"'{paths[saver]}' was saved with other weights or optimizers than the ones loaded "
                "now; build the model and optimizers that were saved, use another checkpoint, or "
                f"{REMEDY}"
            )
        return part

    first = checked(chosen)
    host = first["host"]
    if learner.is_by_host and first["by_host"]:
        saver = host[resuming.source_for(Hosts.of(global_process_set).place, range(len(host)))]
    elif not learner.is_by_host and first["ranks"] == call.members.size:
        saver = call.rank if call.rank in first["disk"] else chosen
    part = checked(saver)
    for number, optimizer in enumerate(learner.optimizers):
        if (state := part["optimizers"][number]["state"]) is not None:
            states = (checked(rank)["optimizers"][number]["state"] for rank in host)
            resuming.join_spans(optimizer, state, states, len(host))
    return saver, part


def resume(
    learner: Learner,
    where: object,
    paths: Mapping[int, str],
    load: Callable[[str], Any],
    load_stock: Callable[[], None],
    *,
    restores_random: bool = False,
) -> None:
    """On every rank, around the framework's own load. `paths` are the ranks' files that it sees."""
    call, optimizers = staging.call_to("resume from", where), learner.optimizers
    read = functools.cache(lambda saver: rank_files.read(paths, saver, load))
    has_parts = bool(optimizers) and any(call.allgather(bool(paths)))
    for swarm in learner.sync.swarms:
        swarm.take_back()
    for optimizer in optimizers:
        Handle(optimizer).attach()  # It may wait for the other ranks.
    kinds: list[str | None] = [None] * len(optimizers)
    with call.together():
        if has_parts:
            entries = read(_first_choice(learner, call.rank, paths))["optimizers"]
            kinds = [entry.get("kind") for entry in entries]
            for optimizer, kind in zip(optimizers, kinds, strict=False):
                _require_kind(optimizer, kind)
    with call.together(), _converting(optimizers, kinds):
        with blaming("the framework cannot load it into this model and optimizer", but=OSError):
            load_stock()
        for optimizer in optimizers:
            _require_options(optimizer)
        if has_parts:
            saver, part = _choose(call, learner, paths, read)
            saved = list(map(_saved, optimizers, part["optimizers"]))
    if has_parts:
        numbering.note(part[numbering.KEY])
        same_shape = (part["ranks"], part["by_host"]) == (call.members.size, learner.is_by_host)
        if learner.is_by_host:
            same_shape &= part.get("hosts") == Hosts.of(global_process_set).ranks
        is_own = saver == call.rank
        is_resized = resuming.is_resized(call, where, same_shape=same_shape, own_part=is_own)
        random = part["random"] if restores_random else None
        with _converting(optimizers, kinds):
            resuming.resume(call, saved, random, is_resized=is_resized)
    else:
        if not learner.is_dense:
            _log.warn(
                f"'{where}' lacks horosign's per-rank files, so all ranks resume from the "
                "optimizer state that the framework has saved, and the run will not match an "
                "uninterrupted one bit for bit"
            )
        for optimizer in optimizers:
            resuming.ensure_one_state(optimizer, call.failure)
            if Handle(optimizer).swarm is not None:
                Handle(optimizer).load_shared_state({})  # It puts the run's weights back.
    learner.sync.after_load()


def resume_from_folder(
    learner: Learner, folder: str | Path, load_stock: Callable[[], None]
) -> None:
    def load(path: str) -> Any:
        file.check_whole(Path(path))
        return torch.load(path, map_location="cpu", weights_only=True)

    resume(learner, folder, disk.Folder(folder).rank_files(), load, load_stock)
