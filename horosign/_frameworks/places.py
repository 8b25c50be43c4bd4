"""A framework's checkpoint as one rank sees it on its disk. Nothing here knows other ranks."""

from __future__ import annotations

import abc
import importlib
import json
import os
import re
import zipfile
from pathlib import Path

from horosign._frameworks import rank_files, staging
from horosign._state.checkpoints import claims, numbering

_OF_ONE_RANK = re.compile(r"(horosign_rank|rng_state|random_states)_[0-9]+\.(pt|pth|pkl)")
_OF_TORCH = {".pt", ".pth", ".bin", ".pkl", ".ckpt"}


def _is_complete(path: Path) -> bool:
    """Whether the file has its end, where its format can tell that without reading it all."""
    try:
        if path.name == "trainer_state.json":
            json.loads(path.read_text())
        elif path.suffix == ".safetensors":
            with importlib.import_module("safetensors").safe_open(path, "pt"):
                pass
        elif path.suffix in _OF_TORCH and not path.is_dir():
            with path.open("rb") as opened:
                return not b"PK".startswith(opened.read(2)) or zipfile.is_zipfile(opened)
    except Exception:  # Each reader has errors of its own.
        return False
    return True


class Place(abc.ABC):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.abspath(path))

    @property
    @abc.abstractmethod
    def folder(self) -> Path:
        """Which holds its files."""

    @property
    def root(self) -> Path:
        """Where a save of it is staged."""
        return self.path.parent

    @abc.abstractmethod
    def rank_files(self) -> dict[int, str]: ...

    def files_of_ranks(self) -> list[Path]:
        """Those that a new save must not leave standing beside its own."""
        return list(map(Path, self.rank_files().values()))

    @abc.abstractmethod
    def names(self) -> list[str]:
        """In `folder`, of all that a host needs."""

    @abc.abstractmethod
    def is_finished(self) -> bool:
        """Whether the framework's own files are there, and complete."""

    def number(self) -> int | None:
        """Of its save. None unless it is finished, 0 without files of ranks, 1 with older ones."""
        if not self.is_finished():
            return None
        return max((numbering.of_file(Path(p)) or 1 for p in self.rank_files().values()), default=0)


class File(Place):
    """Lightning's, with the files of the ranks beside it."""

    @property
    def folder(self) -> Path:
        return self.path.parent

    def rank_files(self) -> dict[int, str]:
        paths = [str(self.folder / name) for name in claims.names_in(self.folder)]
        return rank_files.beside(self.path.name, paths)

    def names(self) -> list[str]:
        inner = filter(Path.is_file, (self.path, *self.path.rglob("*")))
        return [str(path.relative_to(self.folder)) for path in (*self.files_of_ranks(), *inner)]

    def is_finished(self) -> bool:
        return os.path.exists(self.path) and _is_complete(self.path)


class Folder(Place):
    marks: tuple[str, ...]  # A finished one has a name that fits each.

    @property
    def folder(self) -> Path:
        return self.path

    def _entries(self) -> list[Path]:
        return [self.path / name for name in claims.names_in(self.path)]

    def rank_files(self) -> dict[int, str]:
        return rank_files.in_folder(self.path)

    def files_of_ranks(self) -> list[Path]:
        return [path for path in self._entries() if _OF_ONE_RANK.fullmatch(path.name)]

    def names(self) -> list[str]:
        found = [path.relative_to(self.path) for path in self.path.rglob("*") if path.is_file()]
        return [str(name) for name in found if not any(map(staging.is_temporary, name.parts))]

    def is_finished(self) -> bool:
        entries = self._entries()
        return all(any(re.fullmatch(m, path.name) for path in entries) for m in self.marks) and all(
            _is_complete(path) for path in entries if not _OF_ONE_RANK.fullmatch(path.name)
        )

    def is_whole(self) -> bool:
        """With the files of all ranks that have saved on this disk."""
        is_complete = self.is_finished() and all(map(_is_complete, self.files_of_ranks()))
        return is_complete and rank_files.are_all_there(self.rank_files())
