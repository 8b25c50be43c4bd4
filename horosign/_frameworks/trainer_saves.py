"""Saving and finding the checkpoints of Hugging Face's `Trainer`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import transformers
import transformers.trainer

from horosign._collectives.objects import allgather_plain
from horosign._errors import MismatchError
from horosign._frameworks import finding, places, rank_files, staging
from horosign._frameworks.staging import LABEL
from horosign._state.together import together
from horosign._torch import setting

_STEM, _STATE = "checkpoint-", "trainer_state.json"


class _Checkpoint(places.Folder):
    marks = (_STATE,)


@contextlib.contextmanager
def _overriding(trainer: Any, **methods: Callable[..., Any]) -> Iterator[None]:
    own = vars(trainer)
    before = {name: own[name] for name in methods.keys() & own.keys()}
    own.update(methods)
    try:
        yield
    finally:
        for name in methods:
            del own[name]
        own.update(before)


def _note_best(trainer: Any, run: str) -> None:
    """As the stock class does, which would name the hidden folder."""
    state = trainer.state
    if state.best_global_step and trainer.args.save_strategy in ("steps", "epoch", "best"):
        best = os.path.join(run, f"{_STEM}{state.best_global_step}")
        if state.best_global_step == state.global_step or os.path.exists(best):
            state.best_model_checkpoint = best


def save(trainer: Any, trial: object, stock: Callable[[], None]) -> None:
    """Around the `stock` save, on every rank. Older checkpoints go once this one is whole."""
    args, state, team = trainer.args, trainer.state, trainer.accelerator._team
    run = trainer._get_output_dir(trial=trial)
    path = os.path.join(run, f"{_STEM}{state.global_step}")
    place, failure = _Checkpoint(path), f"cannot save '{path}'"
    staging.recover([place.root], failure)
    part = None if args.save_only_model else rank_files.own_part(team, place.rank_files())
    _note_best(trainer, run)
    with staging.staged(place.root, place.files_of_ranks, failure) as staged:
        hidden = staged.of(place.path)
        with setting(args, "save_on_each_node", staged.is_first), together(LABEL, failure):
            with (
                # Left to itself, a model writes on rank 0 alone even so.
                setting(transformers.PreTrainedModel, "should_save_on_this_rank", lambda _, ok: ok),
                # With it comes a barrier, which a rank whose write has failed would never reach.
                setting(state, "best_global_step", None),
                _overriding(
                    trainer,
                    _get_output_dir=lambda *_, **__: str(staged.files),
                    _push_from_checkpoint=lambda _: None,
                ),
            ):
                stock()
            if args.should_save:
                state.save_to_json(str(hidden / _STATE))
            if part is not None:
                rank_files.write_in(hidden, part, staged.disk)
    if args.push_to_hub:
        trainer._push_from_checkpoint(path)
    with together(LABEL, failure):
        if staged.is_first:
            transformers.trainer.rotate_checkpoints(
                output_dir=run,
                save_total_limit=args.save_total_limit,
                best_model_checkpoint=state.best_model_checkpoint,
                use_mtime=True,
            )


def _last(folder: str) -> str:
    if (step := finding.last_in(folder, _STEM, _Checkpoint)) is None:
        raise ValueError(f"No valid checkpoint found in output directory ({folder}) on any rank")
    return os.path.join(folder, f"{_STEM}{step}")


def find(output_dir: str, wish: Any) -> Any:
    """What this rank is to resume from, given its `resume_from_checkpoint`. Every rank calls it.

    Ranks that have each looked for the last checkpoint on their own disk all get the newest.
    """
    own = wish is True or (os.path.basename(os.path.abspath(wish)) if wish else None)
    wishes = allgather_plain(own, LABEL)
    if not any(wishes):
        return wish
    if len(set(wishes)) > 1:
        names = [name for name in set(wishes) if isinstance(name, str)]
        if len(rank_files.by_number(names, _STEM)) < len(names):
            raise MismatchError(
                f"the ranks would resume from {wishes}; give all the same resume_from_checkpoint"
            )
        wish = _last(os.path.dirname(os.path.abspath(wish)) if isinstance(own, str) else output_dir)
    elif wish is True:
        wish = _last(output_dir)
    place = _Checkpoint(wish)
    staging.recover([place.root], finding.failure_of(wish))
    finding.supply(place)
    return wish
