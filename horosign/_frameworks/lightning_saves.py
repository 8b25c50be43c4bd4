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
from horosign._frameworks import finding, places, rank_files, staging
from horosign._frameworks.staging import LABEL
from horosign._job import queries
from horosign._state.checkpoints import file, numbering
from horosign._state.together import together

_NUMBER = "horosign_number"  # In a checkpoint at a URL: the number of the save.


def _is_url(path: str) -> bool:
    return "://" in path


def _beside(checkpoint: str) -> list[str]:
    folder, disk = os.path.dirname(checkpoint), get_filesystem(checkpoint)
    found = disk.ls(folder or ".", detail=False) if disk.exists(folder or ".") else []
    return [os.path.join(folder, os.path.basename(own)) for own in found]


def _own_beside(checkpoint: str) -> str:
    return f"{rank_files.stem_beside(checkpoint)}{queries.rank()}"


def _rank_files(checkpoint: str, suffix: str = "") -> dict[int, str]:
    return rank_files.beside(checkpoint, _beside(checkpoint), suffix)


def _all_rank_files(checkpoint: str) -> list[str]:
    """With those that still have the number of their save in their names."""
    ours = (path for path in _beside(checkpoint) if ".rank" in path)
    bare = ((path, re.sub(r"\.[0-9]+$", "", path)) for path in ours)
    return [path for path, name in bare if rank_files.beside(checkpoint, [name])]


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
        self._strategy = strategy
        self._writes = False  # Whether this rank is the first on its disk.
        self._removed: list[str] = []
        self._loaded_from = ""
        self._paths: dict[str, str] = {}  # Rank 0's name for each checkpoint, by this rank's.

    def _plugin(self) -> Any:
        plugin = self._strategy.checkpoint_io
        if isinstance(plugin, AsyncCheckpointIO) and not self._paths:
            _log.say(
                "a save waits for its files even with AsyncCheckpointIO, to replace them as one"
            )
        return plugin.checkpoint_io if isinstance(plugin, AsyncCheckpointIO) else plugin

    def save(self, checkpoint: dict[str, Any], filepath: Any, options: Any) -> None:
        self.follow_removals()
        plugin = self._plugin()
        # A name may hold a logged number, which differs between ranks.
        path = self._paths[str(filepath)] = broadcast_plain(str(filepath), LABEL)
        save = self._save_at_url if _is_url(path) else self._save_on_disks
        save(checkpoint, path, plugin, options)

    def _own_part(self, checkpoint: Mapping[str, Any], old: Mapping[int, str]) -> Any:
        has_state = "optimizer_states" in checkpoint
        return rank_files.own_part(self._strategy._team, old) if has_state else None

    def _save_on_disks(
        self, checkpoint: dict[str, Any], path: str, plugin: Any, options: Any
    ) -> None:
        place, failure = places.File(path), f"cannot save '{path}'"
        staging.recover([place.root], failure)
        part = self._own_part(checkpoint, place.rank_files())
        with staging.staged(place.root, place.files_of_ranks, failure) as staged:
            self._writes, files = staged.is_first, {}
            if part is not None:
                files[_own_beside(path)] = part | {"disk": staged.disk}
            if self._writes:
                files[path] = checkpoint
            with together(LABEL, failure):
                for name, content in files.items():
                    hidden = str(staged.files / os.path.basename(name))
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
        self._writes, failure = queries.rank() == 0, f"cannot save '{path}'"
        part, own = self._own_part(checkpoint, {}), _own_beside(path)
        number = part[numbering.KEY] if part else 0
        with together(LABEL, failure):
            if part:
                content = part | {"disk": list(range(queries.size()))}
                plugin.save_checkpoint(content, f"{own}.{number}", storage_options=options)
        with together(LABEL, failure):
            if self._writes:
                content = checkpoint | {_NUMBER: number}
                plugin.save_checkpoint(content, path, storage_options=options)
        with together(LABEL, failure):
            for old in _all_rank_files(path) if self._writes else ():
                if not old.endswith(f".{number}"):
                    plugin.remove_checkpoint(old)
        with together(LABEL, failure):
            if part:
                get_filesystem(path).mv(f"{own}.{number}", own)

    def link(self, trainer: Any, filepath: str, linkpath: str) -> None:
        """On every disk, and with no moment at which the link is missing."""
        own = self._paths.get(str(filepath), str(filepath)), str(linkpath)
        filepath, linkpath = broadcast_plain(own, LABEL)
        target, place, failure = (
            places.File(filepath),
            places.File(linkpath),
            f"cannot link '{own[1]}'",
        )
        if _is_url(linkpath) or target.path == place.path:
            ModelCheckpoint._link_checkpoint(trainer, filepath, linkpath)
        else:
            with (
                staging.staged(place.root, place.files_of_ranks, failure) as staged,
                together(LABEL, failure),
            ):
                if staged.is_first:
                    hidden = staged.of(place.path)
                    try:
                        hidden.symlink_to(os.path.relpath(target.path, place.folder))
                    except OSError:  # The file system has no links.
                        shutil.copy(target.path, hidden)
                        for rank, path in target.rank_files().items():
                            shutil.copy(path, f"{rank_files.stem_beside(str(hidden))}{rank}")
        self.follow_removals()

    def remove(self, filepath: Any) -> None:
        """On any rank alone. Ranks may differ on which is the worst, so rank 0's word counts."""
        if queries.rank() == 0:
            self._removed.append(path := str(filepath))
            callbacks = self._strategy.lightning_module.trainer.checkpoint_callbacks
            links = filter(os.path.islink, (getattr(c, "last_model_path", "") for c in callbacks))
            if os.path.realpath(path) not in map(
                os.path.realpath, links
            ):  # Or once that has moved.
                self._remove(path)

    def _remove(self, path: str) -> None:
        for name in (path, *_all_rank_files(path)):
            with contextlib.suppress(FileNotFoundError):
                self._strategy.checkpoint_io.remove_checkpoint(name)

    def follow_removals(self) -> None:
        removed, self._removed = broadcast_plain(self._removed, LABEL), []
        for path in removed if self._writes or queries.rank() == 0 else ():
            if queries.rank() or get_filesystem(path).exists(path):
                self._remove(path)

    def find(self, wish: Any) -> Any:
        """What this rank is to load, given what it has found or been given.

        With `ckpt_path="last"` each has looked on its own disk, and may have found none.
        """
        own = self._paths.get(str(wish), str(wish)) if wish else None
        wishes = allgather_plain(own and (own if _is_url(own) else os.path.realpath(own)), LABEL)
        if not any(wishes) or any(_is_url(path) for path in wishes if path):
            return wish or next(filter(None, wishes), None)
        first, rank = next(filter(None, wishes)), queries.rank()
        place = places.File(wishes[rank] or first)
        staging.recover([place.root], finding.failure_of(own or first))
        if len({path and os.path.basename(path) for path in wishes}) > 1:
            found = finding.numbers(place)
            if self._strategy.lightning_module.trainer.state.fn != "fit" and None not in found:
                return wish
            newest = wishes[found.index(max(found, key=lambda n: -1 if n is None else n))] or first
            if not own or place.path.name != os.path.basename(newest):
                place, wish = places.File(newest), newest
        finding.supply(place)
        return wish

    def load(
        self, checkpoint_path: Any, weights_only: bool | None, stock: Callable[..., Any]
    ) -> Any:
        """On any rank alone."""
        path = self._paths.get(str(checkpoint_path), str(checkpoint_path))
        self._loaded_from = path if _is_url(path) else os.path.realpath(path)
        # Lightning would unpickle a download without limits.
        is_download = path.startswith("http") and weights_only is None
        return stock(path, weights_only=True if is_download else weights_only)

    def restore(self, checkpoint: Mapping[str, Any], stock: Callable[[Any], None]) -> None:
        """The optimizers and the random generators, around the `stock` load of the former."""
        path, strategy = self._loaded_from, self._strategy
        paths = _rank_files(path)
        if _NUMBER in checkpoint:
            paths |= _rank_files(path, f".{checkpoint[_NUMBER]}")
        read = functools.partial(strategy.checkpoint_io.load_checkpoint, weights_only=True)
        restore_generators = rank_files.restore(
            strategy._team, path, paths, read, lambda: stock(checkpoint)
        )
        restore_generators()
