"""A checkpoint of hosts on disk, as in docs/maintainers/formats.md. It knows no other ranks."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from horosign._state.checkpoints import file, numbering, temporary

VERSION = 3
MANIFEST = "manifest.pt"  # A host's part counts once this is there.
_SAVE = re.compile(r"save-([0-9]+)-[0-9a-f]{8}")
_HOST = re.compile(r"host-([0-9]+)")

# What one disk has, by the name of a save: how many hosts made it, and whose parts are whole here.
Listing = dict[str, tuple[int, list[int]]]


def _beside(path: Path) -> Path:
    """Where the folder grows while a file of an older format has its name."""
    return Path(f"{path}.hosts")


def for_writing(path: Path) -> Path:
    if path.is_file() or (_beside(path).is_dir() and not path.exists()):
        return _beside(path)
    return path


def saves(path: Path) -> dict[str, Path]:
    """By name, whole or not."""
    folders = (folder for folder in (_beside(path), path) if os.path.isdir(folder))
    return {p.name: p for folder in folders for p in folder.iterdir() if _SAVE.fullmatch(p.name)}


def is_checkpoint(path: Path) -> bool:
    """Whether it is a folder of saves, or all that a first save has left of one."""
    if not os.path.isdir(path):
        return False
    return bool(saves(path)) or all(map(temporary.is_temporary, os.listdir(path)))


def idle_saves(path: Path) -> dict[str, Path]:
    """Those that no live process is writing. A writer takes its lock before it makes a folder."""
    found = saves(path)
    live = temporary.sweep(path) | temporary.sweep(_beside(path))
    return {name: save for name, save in found.items() if name not in live}


def number_of(save: str) -> int:
    return int(save.split("-")[1])


def numbers_at(path: Path) -> list[int]:
    """Of the file and the saves that go by this name."""
    return [numbering.of_file(path), *map(number_of, saves(Path(os.path.realpath(path))))]


def name_for(number: int) -> str:
    return f"save-{number}-{secrets.token_hex(4)}"


def part_of(save: Path, host: int) -> Path:
    return save / f"host-{host}"


def whole_parts(save: Path) -> list[int]:
    names = (_HOST.fullmatch(manifest.parent.name) for manifest in save.glob(f"*/{MANIFEST}"))
    return sorted(int(name[1]) for name in names if name)


def files_in(part: Path) -> list[str]:
    """With the manifest last."""
    names = (own.name for own in part.iterdir() if not temporary.is_temporary(own.name))
    return sorted(names, key=lambda name: (name == MANIFEST, name))


def checksum(path: Path) -> int:
    found = 0
    with path.open("rb") as opened:
        while chunk := opened.read(file.CHUNK_BYTES):
            found = zlib.crc32(chunk, found)
    return found


def seal(part: Path, kinds: dict[str, str], sizes: list[int], checksums: dict[str, int]) -> None:
    content = {"kinds": kinds, "ranks_by_host": sizes, "checksums": checksums}
    file.write_whole(part / MANIFEST, {"format": file.FORMAT, "version": VERSION, **content})
    for folder in list(part.parents)[:3]:
        file.sync(folder)


def manifest(part: Path) -> dict[str, Any]:
    file.check_whole(part / MANIFEST)
    return file.versioned(part / MANIFEST, [VERSION])


def listing(path: Path) -> Listing:
    found = {}
    for name, save in saves(path).items():
        if parts := whole_parts(save):
            found[name] = len(manifest(part_of(save, parts[0]))["ranks_by_host"]), parts
    return found


def check(part: Path, checksums: Iterable[tuple[str, int]]) -> None:
    for name, expected in checksums:
        if not (part / name).is_file() or checksum(part / name) != expected:
            raise ValueError(
                f"'{part / name}' is missing, truncated or damaged; copy it again, or remove "
                f"'{part}' to go on from another host's part"
            )


def remove(path: Path, names: Iterable[str]) -> None:
    """Hosts that share a disk may do this at once."""
    for save in filter(None, map(saves(path).get, names)):
        with contextlib.suppress(FileNotFoundError):
            for sealed in list(save.glob(f"*/{MANIFEST}")):
                sealed.unlink(missing_ok=True)
        shutil.rmtree(save, ignore_errors=True)


def keep_only(path: Path, save: str) -> None:
    """Once every host has its part of `save`."""
    remove(path, idle_saves(path).keys() - {save})


def take_name(path: Path) -> None:
    """From a file of an older format."""
    if _beside(path).is_dir() and not path.is_dir():
        path.unlink(missing_ok=True)
        _beside(path).rename(path)
        file.sync(path.parent)
