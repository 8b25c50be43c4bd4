"""A checkpoint of hosts on disk; docs/hosts.md has the layout. Nothing here knows other ranks."""

from __future__ import annotations

import os
import re
import secrets
import shutil
import time
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from horosign._state.checkpoints import file

VERSION = 3
MANIFEST = "manifest.pt"  # A host's part counts once this is there.
CHUNK_BYTES = 1 << 24
_SAVE = re.compile(r"save-([0-9]+)-[0-9a-f]{8}")
_HOST = re.compile(r"host-([0-9]+)")


def _beside(path: Path) -> Path:
    """Where the folder grows while a file of an older format has its name."""
    return Path(f"{path}.hosts")


def for_writing(path: Path) -> Path:
    return (
        _beside(path) if path.is_file() or (_beside(path).is_dir() and not path.exists()) else path
    )


def saves(path: Path) -> dict[str, Path]:
    """By name, whole or not."""
    folders = (folder for folder in (_beside(path), path) if os.path.isdir(folder))
    return {p.name: p for folder in folders for p in folder.iterdir() if _SAVE.fullmatch(p.name)}


def number_of(save: str) -> int:
    return int(save.split("-")[1])


def name_after(others: Iterable[str]) -> str:
    """By the clock, since a host that is not in this job may keep what an older run has left."""
    number = max([time.time_ns() // 10**6, *(number_of(other) + 1 for other in others)])
    return f"save-{number}-{secrets.token_hex(4)}"


def part_of(save: Path, host: int) -> Path:
    return save / f"host-{host}"


def whole_parts(save: Path) -> list[int]:
    names = (_HOST.fullmatch(manifest.parent.name) for manifest in save.glob(f"*/{MANIFEST}"))
    return sorted(int(name[1]) for name in names if name)


def files_in(part: Path) -> list[str]:
    """With the manifest last."""
    return sorted((own.name for own in part.iterdir()), key=lambda name: (name == MANIFEST, name))


def chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as opened:
        while chunk := opened.read(CHUNK_BYTES):
            yield chunk


def checksum(path: Path) -> int:
    found = 0
    for chunk in chunks(path):
        found = zlib.crc32(chunk, found)
    return found


def seal(part: Path, kinds: dict[str, str], sizes: list[int], checksums: dict[str, int]) -> None:
    content = {"kinds": kinds, "ranks_by_host": sizes, "checksums": checksums}
    file.write_whole(part / MANIFEST, {"format": file.FORMAT, "version": VERSION, **content})
    for folder in list(part.parents)[:3]:
        file.sync(folder)


def manifest(part: Path) -> dict[str, Any]:
    file.check_whole(part / MANIFEST)
    content: dict[str, Any] = torch.load(part / MANIFEST, weights_only=True)
    if content.get("version") != VERSION:
        raise ValueError(
            f"it has format version {content.get('version')}, and this horosign reads versions up "
            f"to {VERSION}; upgrade horosign"
        )
    return content


def check(part: Path, checksums: Iterable[tuple[str, int]]) -> None:
    for name, expected in checksums:
        if not (part / name).is_file() or checksum(part / name) != expected:
            raise ValueError(
                f"'{part / name}' is missing, truncated or damaged; copy it again, or remove "
                f"'{part}' to go on from another host's part"
            )


def keep_only(path: Path, save: str) -> None:
    """Once every host has its part of `save`. Hosts that share a disk may do this at once."""
    for name, other in saves(path).items():
        if name != save:
            for sealed in list(other.glob(f"*/{MANIFEST}")):
                sealed.unlink(missing_ok=True)
            shutil.rmtree(other, ignore_errors=True)


def take_name(path: Path) -> None:
    """From a file of an older format."""
    if (_beside(path)).is_dir() and not path.is_dir():
        path.unlink(missing_ok=True)
        _beside(path).rename(path)
        file.sync(path.parent)
