"""Saving and loading the state of an `Accelerator`."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import accelerate.checkpointing
import numpy as np
import torch

from horosign._collectives.objects import allgather_plain, broadcast_plain
from horosign._errors import HorosignError
from horosign._frameworks.saves import disk, finding, rank_files, resume, staging
from horosign._job import reports, session
from horosign._torch import setting

_STEM = "checkpoint_"


class _State(disk.Folder):
    required = (r".*\.(bin|safetensors)", r"random_states_[0-9]+\.pkl")

    def __init__(self, path: str | Path) -> None:
        super().__init__(path)
        # A folder that is there may be a mount point, or the only one that can be written to.
        self.roots.append(self.path)

    def names(self) -> list[str]:
        """The folder may hold much else."""
        names, saved = super().names(), self.first_part().get("files")
        if saved is None:
            return names
        of_ranks = self.replaced_files()
        return [name for name in names if name in saved or self.path / name in of_ranks]


def await_all_ranks() -> None:
    """Scripts call `save_state()` on the main process alone, which would then wait for ever."""
    job = session.current()
    pending = reports.post(job, job.everyone, session.Label("save_state() on every rank"), None)
    deadline = time.monotonic() + job.settings.timeout_seconds
    while job.rank == 0 and not pending.poll():
        if time.monotonic() > deadline:
            raise HorosignError(
                "rank 0 has called save_state(), but others have not within "
                f"{job.settings.timeout_seconds:g} s (HOROSIGN_TIMEOUT_SECONDS). Every rank has "
                "its own state to save, so call it outside `if accelerator.is_main_process`"
            )
        time.sleep(0.001)
    pending.wait()


def _automatic_folder(accelerator: Any) -> str:
    return os.path.join(accelerator.project_dir, "checkpoints")


def save(accelerator: Any, output_dir: str | None, stock: Callable[[str], object]) -> Path:
    """Around the `stock` save, on every rank. Older checkpoints go once this one is whole."""
    config = accelerator.project_configuration
    if is_automatic := config.automatic_checkpoint_naming:
        output_dir = os.path.join(_automatic_folder(accelerator), f"{_STEM}{config.iteration}")
    if output_dir is None:
        raise ValueError("save_state() needs an output_dir, or automatic_checkpoint_naming")
    checkpoint, call = _State(output_dir), staging.call_to("save", output_dir)
    with staging.staged(call, checkpoint) as staged:
        with call.together():
            if is_automatic and accelerator.is_main_process and checkpoint.is_whole():
                raise ValueError(
                    "it already exists; call load_state() first, or set the "
                    "ProjectConfiguration's iteration to the number to start with"
                )
        part = rank_files.own_part(call, accelerator._learner, staged.disk, checkpoint.rank_files())
        hidden = disk.Folder(staged.folder)
        with (
            call.together(),
            setting(config, "automatic_checkpoint_naming", False),
            setting(config, "save_on_each_node", staged.is_first),
        ):
            stock(str(hidden.path))
        with call.together():
            part["files"] = hidden.names()
        with call.together():
            hidden.write_rank_file(call.rank, part)
    with call.together():
        if is_automatic and config.total_limit is not None and staged.is_first:
            finding.rotate(checkpoint, _STEM, config.total_limit)
    return Path(output_dir)


def _find(accelerator: Any, input_dir: str | None) -> Path:
    config = accelerator.project_configuration
    if input_dir is None:
        if not config.automatic_checkpoint_naming:
            raise ValueError("load_state() needs an input_dir, or automatic_checkpoint_naming")
        folder = _automatic_folder(accelerator)
        if (number := finding.last_in(folder, _STEM, _State)) is None:
            raise FileNotFoundError(f"no rank has a whole checkpoint in '{folder}'")
        input_dir = os.path.join(folder, f"{_STEM}{number}")
        # A save is refused under any name that rank 0 has whole, even from an earlier run.
        found = finding.numbered(folder, _STEM) if accelerator.is_main_process else {}
        taken = (own for own, path in found.items() if own > number and _State(path).is_whole())
        last = broadcast_plain(max(taken, default=number), staging.LABEL)
        config.iteration = max(config.iteration, last + 1)
    finding.supply(checkpoint := _State(os.path.expanduser(input_dir)))
    return checkpoint.path


def load(
    accelerator: Any,
    input_dir: str | None,
    load_kwargs: dict[str, Any] | None,
    stock: Callable[[str], object],
) -> None:
    """Around the `stock` load, on every rank."""
    path, read = _find(accelerator, input_dir), accelerate.checkpointing.load
    is_free = (load_kwargs or {}).get("weights_only") is False

    @functools.wraps(read)
    def read_safely(*args: Any, **kwargs: Any) -> Any:
        """Accelerate unpickles a registered object's state freely, whatever `load_kwargs` say."""
        return read(*args, **kwargs | ({} if is_free else {"weights_only": True}))

    def load_stock() -> None:
        with (
            setting(accelerate.checkpointing, "load", read_safely),
            # Before NumPy 1.25, Accelerate omits this class, and silently restores no generator.
            torch.serialization.safe_globals([type(np.dtype(np.uint32))]),
        ):
            stock(str(path))

    resume.resume_from_folder(accelerator._learner, path, load_stock)
    # The count of batches, which decides when to step, is in a file that a new rank lacks.
    has_own = (path / f"random_states_{accelerator.process_index}.pkl").exists()
    steps = allgather_plain(accelerator.step if has_own else None, staging.LABEL)
    if not has_own:
        accelerator.step = next((step for step in steps if step is not None), accelerator.step)
