"""Saving and loading the state of an `Accelerator`."""

from __future__ import annotations

import functools
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import accelerate.checkpointing
import numpy as np
import torch

from horosign._collectives.objects import allgather_plain
from horosign._frameworks import finding, places, rank_files, staging
from horosign._frameworks.staging import LABEL
from horosign._state.together import together
from horosign._torch import setting

_STEM = "checkpoint_"


class _State(places.Folder):
    marks = (r".*\.(bin|safetensors)", r"random_states_[0-9]+\.pkl")

    @property
    def root(self) -> Path:
        """A folder that is there may be a mount point, or the only one that can be written to."""
        return self.path if self.path.is_dir() else self.path.parent

    def names(self) -> list[str]:
        """The folder may hold much else."""
        names, saved = super().names(), rank_files.saved_beside(self.rank_files())
        if saved is None:
            return names
        return [
            name for name in names if name in saved or self.path / name in self.files_of_ranks()
        ]

    def recover(self, failure: str) -> None:
        staging.recover([self.path.parent, self.path], failure)


def _automatic_folder(accelerator: Any) -> str:
    return os.path.join(accelerator.project_dir, "checkpoints")


def save(accelerator: Any, output_dir: str | None, stock: Callable[[str], object]) -> Path:
    """Around the `stock` save, on every rank. Older checkpoints go once this one is whole."""
    config = accelerator.project_configuration
    if is_automatic := config.automatic_checkpoint_naming:
        output_dir = os.path.join(_automatic_folder(accelerator), f"{_STEM}{config.iteration}")
    if output_dir is None:
        raise ValueError("save_state() needs an output_dir, or automatic_checkpoint_naming")
    place, failure = _State(output_dir), f"cannot save '{output_dir}'"
    place.recover(failure)
    with together(LABEL, failure):
        if is_automatic and accelerator.is_main_process and place.is_whole():
            raise ValueError(
                "it already exists; call load_state() first, or set the ProjectConfiguration's "
                "iteration to the number to start with"
            )
    part = rank_files.own_part(accelerator._team, place.rank_files())
    with staging.staged(place.root, place.files_of_ranks, failure) as staged:
        hidden = staged.of(place.path)
        with (
            together(LABEL, failure),
            setting(config, "automatic_checkpoint_naming", False),
            setting(config, "save_on_each_node", staged.is_first),
        ):
            stock(str(hidden))
        with together(LABEL, failure):
            names = _State(hidden).names()
        with together(LABEL, failure):
            rank_files.write_in(hidden, part | {"files": names}, staged.disk)
    with together(LABEL, failure):
        if is_automatic and config.total_limit is not None and staged.is_first:
            found = sorted(finding.numbered(place.path.parent, _STEM).items())
            others = [path for _, path in found if path != place.path]
            for path in others[: max(len(found) - config.total_limit, 0)]:
                shutil.rmtree(path)
    return Path(output_dir)


def _find(accelerator: Any, input_dir: str | None) -> _State:
    config = accelerator.project_configuration
    if input_dir is None:
        if not config.automatic_checkpoint_naming:
            raise ValueError("load_state() needs an input_dir, or automatic_checkpoint_naming")
        folder = _automatic_folder(accelerator)
        if (number := finding.last_in(folder, _STEM, _State)) is None:
            raise FileNotFoundError(f"no rank has a whole checkpoint in '{folder}'")
        input_dir = os.path.join(folder, f"{_STEM}{number}")
        config.iteration = max(config.iteration, number + 1)  # Or the next save would be refused.
    place = _State(os.path.expanduser(input_dir))
    place.recover(finding.failure_of(input_dir))
    finding.supply(place)
    return place


def load(
    accelerator: Any,
    input_dir: str | None,
    load_kwargs: dict[str, Any] | None,
    stock: Callable[[str], object],
) -> None:
    """Around the `stock` load, on every rank."""
    path, read = _find(accelerator, input_dir).path, accelerate.checkpointing.load
    is_free = (load_kwargs or {}).get("weights_only") is False

    @functools.wraps(read)
    def read_safely(*args: Any, **kwargs: Any) -> Any:
        """Accelerate would unpickle the state of a registered object without limits."""
        return read(*args, **kwargs | ({} if is_free else {"weights_only": True}))

    def load_stock() -> None:
        with (
            setting(accelerate.checkpointing, "load", read_safely),
            # Before NumPy 1.25, Accelerate omits this class, and silently restores no generator.
            torch.serialization.safe_globals([type(np.dtype(np.uint32))]),
        ):
            stock(str(path))

    rank_files.load_from(path, accelerator._team, load_stock)
    # The count of batches, which decides when to step, is in a file that a new rank lacks.
    has_own = (path / f"random_states_{accelerator.process_index}.pkl").exists()
    steps = allgather_plain(accelerator.step if has_own else None, LABEL)
    if not has_own:
        accelerator.step = next((step for step in steps if step is not None), accelerator.step)
