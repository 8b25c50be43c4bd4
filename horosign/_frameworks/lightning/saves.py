"""Saving, linking, removing and finding the checkpoints of Lightning's `Trainer`."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO

from horosign import _log
from horosign._collectives.objects import allgather_plain, broadcast_plain
from horosign._frameworks.saves import disk, finding, rank_files, resume, staging
from horosign._frameworks.saves.staging import LABEL
from horosign._job import queries
from horosign._state.checkpoints import file, numbering

_NUMBER = "horosign_number"  # In a checkpoint at a URL: the number of the save.


def _is_url(path: str) -> bool:
    return "://" in path


def _resolved(path: str) -> str:
    return path if _is_url(path) else os.path.realpath(path)


def _beside(checkpoint: str) -> list[str]:
    folder = os.path.dirname(checkpoint)
    if not _is_url(checkpoint):
        return disk.paths_in(folder)
    store = get_filesystem(checkpoint)
    found = store.ls(folder, detail=False) if store.exists(folder) else []
    return [os.path.join(folder, os.path.basename(own)) for own in found]


def _rank_stem(checkpoint: str) -> str:
    """Lightning numbers its checkpoints for SLURM by all the digits in any name like theirs."""
    name = os.path.basename(checkpoint)
    return checkpoint.removesuffix(name) + re.sub("^hpc_ckpt_", "hpc_ckpt-", name) + ".rank"


def _rank_files(checkpoint: str, suffix: str = "") -> dict[int, str]:
    """By either form of their names."""
    name, paths = os.path.basename(checkpoint), _beside(checkpoint)
    older = disk.by_number(paths, f"{name}.rank", suffix)
    return older | disk.by_number(paths, _rank_stem(name), suffix)


def _all_rank_files(checkpoint: str) -> list[str]:
    """With those that still have the number of their save in their names."""
    name = os.path.basename(checkpoint)
    pattern = rf"({re.escape(name)}\.rank|{re.escape(_rank_stem(name))})[0-9]+(\.[0-9]+)?"
    return [path for path in _beside(checkpoint) if re.fullmatch(pattern, os.path.basename(path))]


class _File(disk.Checkpoint):
    """With the files of the ranks beside it."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.folder = self.path.parent

    def rank_files(self) -> dict[int, str]:
        return _rank_files(str(self.path))

    def names(self) -> list[str]:
        inner = filter(Path.is_file, (self.path, *self.path.rglob("*")))
        return [str(path.relative_to(self.folder)) for path in (*self.replaced_files(), *inner)]

    def is_finished(self) -> bool:
        return os.path.exists(self.path) and disk.is_complete(self.path)


def _link(trainer: Any, filepath: str, linkpath: str) -> None:
    trainer.strategy._saves.link(trainer, filepath, linkpath)


def _resume(connector: Any, checkpoint_path: Any = None, *args: Any, **kwargs: Any) -> None:
    path = connector.trainer.strategy._saves.find(checkpoint_path)
    type(connector).resume_start(connector, path, *args, **kwargs)


def take_charge(trainer: Any) -> None:
    """Left to itself, each rank looks for a checkpoint alone, and rank 0 alone makes a link."""
    connector = trainer._checkpoint_connector
    connector.resume_start = functools.partial(_resume, connector)
    for callback in trainer.checkpoint_callbacks:
        if getattr(type(callback), "_link_checkpoint", None) is ModelCheckpoint._link_checkpoint:
            callback._link_checkpoint = _link


class Saves:
    """Those of one strategy. Every rank makes each call, unless it says otherwise."""

    def __init__(self, strategy: Any) -> None:
        self._strategy, self._learner = strategy, strategy._learner
        self._writes = False  # Whether this rank is the first on its disk.
        self._removed: list[str] = []
        self._loaded_from = ""
        self._paths: dict[str, str] = {}  # Rank 0's name for each checkpoint, by this rank's.

    def _roots_name(self, path: object) -> str:
        return self._paths.get(str(path), str(path))

    def _plugin(self) -> Any:
        plugin = self._strategy.checkpoint_io
        if isinstance(plugin, AsyncCheckpointIO) and not self._paths:
            _log.say(
                "saving a checkpoint blocks even with AsyncCheckpointIO, because all ranks' files "
                "must replace the old ones together"
            )
        return plugin.checkpoint_io if isinstance(plugin, AsyncCheckpointIO) else plugin

    def save(self, checkpoint: dict[str, Any], filepath: Any, options: Any) -> None:
        self.follow_removals()
        plugin = self._plugin()
        # A name may hold a logged number, which differs between ranks.
        path = self._paths[str(filepath)] = broadcast_plain(str(filepath), LABEL)
        save = self._save_at_url if _is_url(path) else self._save_on_disks
        save(checkpoint, path, plugin, options)

    def _save_on_disks(
        self, checkpoint: dict[str, Any], path: str, plugin: Any, options: Any
    ) -> None:
        old, call = _File(path), staging.call_to("save", path)
        with staging.staged(call, old) as staged:
            self._writes, files = staged.is_first, {}
            if "optimizer_states" in checkpoint:
                part = rank_files.own_part(call, self._learner, staged.disk, old.rank_files())
                files[f"{_rank_stem(path)}{call.rank}"] = part
            if self._writes:
                files[path] = checkpoint
            with call.together():
                for name, content in files.items():
                    hidden = str(staged.folder / os.path.basename(name))
                    if type(plugin) is TorchCheckpointIO and options is None:
                        # It would write to the system's temporary folder, where a kill leaves it.
                        file.write_whole(Path(hidden), content)
                        continue
                    plugin.save_checkpoint(content, hidden, storage_options=options)
                    if not os.path.exists(hidden):  # The plugin has a store of its own.
                        plugin.remove_checkpoint(hidden)
                        plugin.save_checkpoint(content, name, storage_options=options)

    def _save_at_url(
        self, checkpoint: dict[str, Any], path: str, plugin: Any, options: Any
    ) -> None:
        """Such a store replaces one object at a time, so the checkpoint names its ranks' files."""
        call = staging.call_to("save", path)
        self._writes, own, number = call.rank == 0, f"{_rank_stem(path)}{call.rank}", 0
        if "optimizer_states" in checkpoint:
            part = rank_files.own_part(call, self._learner, list(call.members.ranks), {})
            number = part[numbering.KEY]
            with call.together():
                plugin.save_checkpoint(part, f"{own}.{number}", storage_options=options)
        with call.together():
            if self._writes:
                content = checkpoint | {_NUMBER: number}
                plugin.save_checkpoint(content, path, storage_options=options)
                for old in _all_rank_files(path):
                    if not old.endswith(f".{number}"):
                        plugin.remove_checkpoint(old)
        with call.together():
            if number:
                get_filesystem(path).mv(f"{own}.{number}", own)

    def link(self, trainer: Any, filepath: str, linkpath: str) -> None:
        """On every disk, and with no moment at which the link is missing."""
        call = staging.call_to("link", linkpath)
        filepath, linkpath = call.broadcast((self._roots_name(filepath), str(linkpath)))
        target, link = _File(filepath), _File(linkpath)
        if _is_url(linkpath) or target.path == link.path:
            ModelCheckpoint._link_checkpoint(trainer, filepath, linkpath)
        else:
            with staging.staged(call, link) as staged, call.together():
                if staged.is_first:
                    hidden = staged.folder / link.path.name
                    try:
                        hidden.symlink_to(os.path.relpath(target.path, link.folder))
                    except OSError:  # The file system has no links.
                        shutil.copy(target.path, hidden)
                        for rank, path in target.rank_files().items():
                            shutil.copy(path, f"{_rank_stem(str(hidden))}{rank}")
        self.follow_removals()

    def remove(self, filepath: Any) -> None:
        """On any rank alone. Ranks may differ on which is the worst, so rank 0's word counts."""
        if queries.rank() == 0:
            self._removed.append(path := str(filepath))
            callbacks = self._strategy.lightning_module.trainer.checkpoint_callbacks
            links = filter(os.path.islink, (getattr(c, "last_model_path", "") for c in callbacks))
            # The target of a link goes only once the link has moved.
            if os.path.realpath(path) not in map(os.path.realpath, links):
                self._remove(path)

    def _remove(self, path: str) -> None:
        for name in (path, *_all_rank_files(path)):
            with contextlib.suppress(FileNotFoundError):
                self._strategy.checkpoint_io.remove_checkpoint(name)

    def follow_removals(self) -> None:
        removed, self._removed = broadcast_plain(self._removed, LABEL), []
        is_root = queries.rank() == 0
        for path in removed:
            if get_filesystem(path).exists(path) if is_root else self._writes:
                self._remove(path)

    def find(self, given: Any) -> Any:
        """What this rank is to load, for the path that Lightning has found or been `given`.

        With `ckpt_path="last"` each has looked on its own disk, and may have found none.
        """
        own = self._roots_name(given) if given else None
        paths = allgather_plain(own and _resolved(own), LABEL)
        if not any(paths) or any(_is_url(path) for path in paths if path):
            return given or next(filter(None, paths), None)
        first = next(filter(None, paths))
        checkpoint = _File(paths[queries.rank()] or first)
        if len({path and os.path.basename(path) for path in paths}) > 1:
            call = staging.call_to("resume from", own or first)
            staging.recover(call, checkpoint.roots)
            found = call.collect(checkpoint.number)
            if self._strategy.lightning_module.trainer.state.fn != "fit" and None not in found:
                return given
            newest = paths[found.index(max(found, key=lambda n: -1 if n is None else n))] or first
            if not own or checkpoint.path.name != os.path.basename(newest):
                checkpoint, given = _File(newest), newest
        finding.supply(checkpoint)
        return given

    def load(
        self, checkpoint_path: Any, weights_only: bool | None, stock: Callable[..., Any]
    ) -> Any:
        """On any rank alone."""
        path = self._roots_name(checkpoint_path)
        self._loaded_from = _resolved(path)
        # Lightning would unpickle a download without limits.
        is_download = path.startswith("http") and weights_only is None
        return stock(path, weights_only=True if is_download else weights_only)

    def restore(self, checkpoint: Mapping[str, Any], stock: Callable[[Any], None]) -> None:
        """The optimizers and the random generators, around the `stock` load of the former."""
        path = self._loaded_from
        paths = _rank_files(path)
        if _NUMBER in checkpoint:
            paths |= _rank_files(path, f".{checkpoint[_NUMBER]}")
        read = functools.partial(self._strategy.checkpoint_io.load_checkpoint, weights_only=True)
        load_stock = functools.partial(stock, checkpoint)
        resume.resume(self._learner, path, paths, read, load_stock, restores_random=True)
