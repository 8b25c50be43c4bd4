"""A framework's checkpoint as one rank sees it on its disk. Nothing here knows other ranks."""

from __future__ import annotations

import abc
import functools
import importlib
import json
import os
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path

import torch

from horosign._frameworks.saves import rank_files
from horosign._state.checkpoints import file, numbering, temporary
from horosign._state.checkpoints.parts import Part

HIDDEN = re.compile(r"\.horosign-save-[0-9a-f]{16}")  # The folder in which a save is staged.
_OF_ONE_RANK = re.compile(r"(horosign_rank|rng_state|random_states)_[0-9]+\.(pt|pth|pkl)")
_OF_STATE = re.compile(
    r"((pytorch_|adapter_)?model|optimizer|scheduler)([-_][-0-9of]+)?\.(safetensors|bin|pt)"
)
_OF_TORCH = re.compile(r"\.(pt|pth|bin|pkl|ckpt|rank[0-9]+)")
_OF_JSON = {
    "trainer_state.json",
    "config.json",
    "adapter_config.json",
    "model.safetensors.index.json",
}


def _is_temporary(name: str) -> bool:
    return temporary.is_temporary(name) or HIDDEN.fullmatch(name) is not None


def is_complete(path: Path) -> bool:
    """Whether the file is there, with its end if its format shows that without reading it all."""
    try:
        if not path.exists():
            return False
        if path.name in _OF_JSON:
            json.loads(path.read_text())
        elif path.suffix == ".safetensors":
            with importlib.import_module("safetensors").safe_open(path, "pt"):
                pass
        elif _OF_TORCH.fullmatch(path.suffix) and not path.is_dir():
            with path.open("rb") as opened:
                return not b"PK".startswith(opened.read(2)) or zipfile.is_zipfile(opened)
    except Exception:  # Each reader has errors of its own.
        return False
    return True


def paths_in(folder: str | Path) -> list[str]:
    return [os.path.join(folder, name) for name in temporary.names_in(Path(folder))]


def by_number(paths: Iterable[str], stem: str, suffix: str = "") -> dict[int, str]:
    """Those whose name is a number between `stem` and `suffix`."""
    pattern = re.compile(f"{re.escape(stem)}([0-9]+){re.escape(suffix)}")
    return {int(found[1]): path for path in paths if (found := pattern.fullmatch(Path(path).name))}


class Checkpoint(abc.ABC):
    of_optimizers = ".*"  # The names of the framework's files that hold their state.

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.abspath(path))
        self.folder = self.path  # Which holds its files.
        self.roots = [self.path.parent]  # Where a save is staged: in the last of them that exists.

    @abc.abstractmethod
    def rank_files(self) -> dict[int, str]:
        """horosign's, by rank."""

    def replaced_files(self) -> list[Path]:
        """Those of single ranks, which a new save must not leave standing beside its own."""
        return list(map(Path, self.rank_files().values()))

    @abc.abstractmethod
    def names(self) -> list[str]:
        """In `folder`, of all that a host needs."""

    @abc.abstractmethod
    def is_finished(self) -> bool:
        """Whether the framework's own files are there, and complete."""

    def lost(self) -> list[str]:
        """The names that its save is known to have written, and that are now missing or damaged."""
        return []

    def state_names(self) -> list[str]:
        """Of weights, optimizers and schedulers. Without a list, only another copy shows a loss."""
        return []

    def has_all_ranks(self) -> bool:
        """Whether the files of the ranks that have saved on this disk are there, and complete."""
        return all(map(is_complete, self.replaced_files()))

    def is_whole(self) -> bool:
        return self.is_finished() and not self.lost() and self.has_all_ranks()

    def claimed_number(self) -> int:
        """Of its save. 0 without complete files of ranks, 1 with those of earlier releases."""
        paths = map(Path, self.rank_files().values())
        return max((numbering.of_file(path) or int(is_complete(path)) for path in paths), default=0)

    def number(self) -> int | None:
        """None unless it is finished."""
        return self.claimed_number() if self.is_finished() else None


class Folder(Checkpoint):
    """Of `Trainer` or Accelerate."""

    of_optimizers = "optimizer.*"
    required: tuple[str, ...] = ()  # A finished one has a name that fits each of these patterns.
    unlisted: tuple[str, ...] = ()  # What a save wrote, if the files of its ranks have no list.

    def rank_files(self) -> dict[int, str]:
        return by_number(paths_in(self.path), "horosign_rank_", ".pt")

    def write_rank_file(self, rank: int, part: Part) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        file.write_whole(self.path / f"horosign_rank_{rank}.pt", part)

    def first_part(self) -> Part:
        """That of the lowest rank which has a complete file here, or an empty one."""
        load = functools.partial(torch.load, map_location="cpu", weights_only=True, mmap=True)
        paths = {rank: path for rank, path in self.rank_files().items() if is_complete(Path(path))}
        return rank_files.read(paths, min(paths), load) if paths else {}

    def replaced_files(self) -> list[Path]:
        return [self.path / n for n in temporary.names_in(self.path) if _OF_ONE_RANK.fullmatch(n)]

    def names(self) -> list[str]:
        found = [path.relative_to(self.path) for path in self.path.rglob("*") if path.is_file()]
        return [str(name) for name in found if not any(map(_is_temporary, name.parts))]

    def is_finished(self) -> bool:
        names = temporary.names_in(self.path)
        if not all(any(re.fullmatch(own, name) for name in names) for own in self.required):
            return False
        return all(is_complete(self.path / n) for n in names if not _OF_ONE_RANK.fullmatch(n))

    def lost(self) -> list[str]:
        try:
            part = self.first_part()
        except ValueError:
            return []  # `has_all_ranks` tells.
        names = part.get("files", self.unlisted) if part else ()
        return [n for n in names if not (_OF_ONE_RANK.fullmatch(n) or is_complete(self.path / n))]

    def state_names(self) -> list[str]:
        return list(filter(_OF_STATE.fullmatch, temporary.names_in(self.path)))

    def has_all_ranks(self) -> bool:
        try:
            disk = self.first_part().get("disk", ())
        except ValueError:
            return False
        return set(disk) <= self.rank_files().keys() and super().has_all_ranks()
