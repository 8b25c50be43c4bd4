"""Saving and finding the checkpoints of Hugging Face's `Trainer`."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import transformers

from horosign._collectives.objects import allgather_plain, broadcast_plain
from horosign._errors import MismatchError
from horosign._frameworks.private import overriding
from horosign._frameworks.saves import disk, finding, rank_files, staging
from horosign._job import queries
from horosign._torch import setting
from horosign._training.handle import Handle, Wrapper

_STEM, _STATE = "checkpoint-", "trainer_state.json"
_NOT_LOADED = {"training_args.bin", "README.md"}


class _Checkpoint(disk.Folder):
    required = (_STATE,)
    unlisted = (_STATE, "optimizer.pt", "scheduler.pt")


def _note_best(trainer: Any, run: str) -> None:
    """As the stock class does, which would name the hidden folder."""
    state = trainer.state
    if state.best_global_step and trainer.args.save_strategy in ("steps", "epoch", "best"):
        best = os.path.join(run, f"{_STEM}{state.best_global_step}")
        if state.best_global_step == state.global_step or os.path.exists(best):
            state.best_model_checkpoint = best


def save(trainer: Any, trial: object, stock: Callable[[], None]) -> None:
    """Around the `stock` save, on every rank. Older checkpoints go once this one is whole."""
    args, state, learner = trainer.args, trainer.state, trainer.accelerator._learner
    run = trainer._get_output_dir(trial=trial)
    path = os.path.join(run, f"{_STEM}{state.global_step}")
    checkpoint, call = _Checkpoint(path), staging.call_to("save", path)
    with staging.staged(call, checkpoint) as staged:
        if not args.save_only_model:
            part = rank_files.own_part(call, learner, staged.disk, checkpoint.rank_files())
        _note_best(trainer, run)
        with setting(args, "save_on_each_node", staged.is_first), call.together():
            with (
                # Even so a model would write on rank 0 alone, and no argument changes that.
                setting(transformers.PreTrainedModel, "should_save_on_this_rank", lambda _, ok: ok),
                # With it comes a barrier, which a rank whose write has failed would never reach.
                setting(state, "best_global_step", None),
                overriding(
                    trainer,
                    _get_output_dir=lambda *_, **__: str(staged.folder.parent),
                    _push_from_checkpoint=lambda _: None,
                ),
            ):
                stock()
            if args.should_save:
                state.save_to_json(str(staged.folder / _STATE))
        if not args.save_only_model:
            hidden = disk.Folder(staged.folder)
            with call.together():
                part["files"] = sorted(set(hidden.names()) - _NOT_LOADED)
            with call.together():
                hidden.write_rank_file(call.rank, part)
    if args.push_to_hub:
        trainer._push_from_checkpoint(path)
    with call.together():
        if staged.is_first and (args.save_total_limit or 0) > 0:
            finding.rotate(checkpoint, _STEM, args.save_total_limit, state.best_model_checkpoint)


def _last(folder: str) -> str:
    if (step := finding.last_in(folder, _STEM, _Checkpoint)) is None:
        raise ValueError(f"No valid checkpoint found in output directory ({folder}) on any rank")
    return os.path.join(folder, f"{_STEM}{step}")


def has_any(output_dir: str) -> bool:
    """Whether any rank has a whole checkpoint. Every rank calls it."""
    return finding.last_in(output_dir, _STEM, _Checkpoint) is not None


@contextlib.contextmanager
def folder_of_site(output_dir: str) -> Iterator[str]:
    """For one site's checkpoints. Sites that shared a folder would delete each other's."""
    with contextlib.ExitStack() as locks:
        number = 1
        while queries.rank() == 0:
            os.makedirs(output_dir, exist_ok=True)
            lock = locks.enter_context(open(os.path.join(output_dir, f".site-{number}.lock"), "a"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                number += 1
                continue
            except OSError:  # The file system has no locks.
                pass
            break
        number = broadcast_plain(number, staging.LABEL)
        yield output_dir if number == 1 else os.path.join(output_dir, f"site-{number}")


def last_of_run(folder: str, optimizer: Wrapper) -> str | None:
    """The last checkpoint that such an optimizer has saved in the same run of a swarm."""
    own = [(type(optimizer).__name__, Handle(optimizer).shared_state())]

    def fits(path: str) -> bool:
        checkpoint = _Checkpoint(path)
        saved = checkpoint.first_part().get("optimizers", ()) if checkpoint.is_whole() else ()
        return [(entry.get("kind"), entry["job"]) for entry in saved] == own

    found = finding.numbered(folder, _STEM) if queries.rank() == 0 else {}
    paths = (found[step] for step in sorted(found, reverse=True))
    path = broadcast_plain(next(filter(fits, paths), None), staging.LABEL)
    return path and str(find(folder, path))


def best_of(checkpoint: str) -> str | None:
    """Where this host keeps the best checkpoint that the state in `checkpoint` names."""
    state = Path(checkpoint, _STATE)
    best = json.loads(state.read_text()).get("best_model_checkpoint") if state.exists() else None
    if not best or not disk.by_number([best], _STEM):
        return None
    # The host that has written the state may keep its checkpoints in another folder.
    beside = Path(os.path.abspath(checkpoint)).with_name(Path(best).name)
    return str(best if os.path.isdir(best) else beside)


def find(output_dir: str, given: Any) -> Any:
    """What this rank is to resume from, given its `resume_from_checkpoint`. Every rank calls it.

    Ranks that have each looked for the last checkpoint on their own disk all get the newest.
    """
    own = given is True or (os.path.basename(os.path.abspath(given)) if given else None)
    of_all = allgather_plain(own, staging.LABEL)
    if not any(of_all):
        return given
    if len(set(of_all)) > 1:
        names = [name for name in set(of_all) if isinstance(name, str)]
        if len(disk.by_number(names, _STEM)) < len(names):
            raise MismatchError(
                f"the ranks would resume from {of_all}; give all the same resume_from_checkpoint"
            )
        given = _last(
            os.path.dirname(os.path.abspath(given)) if isinstance(own, str) else output_dir
        )
    elif given is True:
        given = _last(output_dir)
    finding.supply(checkpoint := _Checkpoint(given))
    call = staging.call_to("resume from", given)
    with call.together():
        if lost := checkpoint.lost():
            raise ValueError(
                f"its {', '.join(lost)} is missing or damaged, and no rank has a whole copy; "
                f"use an earlier checkpoint, {rank_files.REMEDY}"
            )
        best = best_of(given)
    if all(call.allgather(best)) and best:
        finding.supply(_Checkpoint(best))
    return given
