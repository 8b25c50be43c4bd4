"""A checkpoint's file: written whole or not at all, and believed only once it is checked."""

from __future__ import annotations

import contextlib
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

FORMAT = "horosign checkpoint"
# The keys of a rank's part, by version; docs/training.md has the layout. A file gets the lowest
# version that holds it, so that an older horosign reads all that it can, and refuses the rest.
_KEYS = {1: {"state", "shared", "random"}, 2: {"state", "shared", "random", "frozen"}}

Part = dict[str, Any]


@contextlib.contextmanager
def _with_checksums() -> Iterator[None]:
    """Newer releases of torch can be told to leave out the checksums that `read` relies on."""
    if getattr(torch.serialization, "get_crc32_options", lambda: True)():
        yield
        return
    torch.serialization.set_crc32_options(True)
    try:
        yield
    finally:
        torch.serialization.set_crc32_options(False)


def write(path: Path, kinds: dict[str, Any], parts: list[Part]) -> None:
    version = next(number for number, keys in _KEYS.items() if parts[0].keys() == keys)
    write_whole(path, {"format": FORMAT, "version": version, "kinds": kinds, "ranks": parts})


def write_whole(path: Path, content: object) -> None:
    path = path.resolve()  # A link stays a link.
    # One name, so that what a killed job left behind does not pile up.
    partial = path.with_name(f"{path.name}.partial")
    partial.unlink(missing_ok=True)
    try:
        with partial.open("xb") as file, _with_checksums():
            torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except RuntimeError as error:
        # After a failed write, torch fails again to close its archive, which hides the cause.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)


def sync(folder: Path) -> None:
    """Or a power cut could undo a rename in it."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def check_whole(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            raise ValueError("it is empty, or not a horosign checkpoint; check the path")
        # torch.load does not look at its archive's checksums.
        try:
            with zipfile.ZipFile(file) as archive:
                is_whole = archive.testzip() is None
        except Exception:  # Damaged headers fail in many ways.
            is_whole = False
    if not is_whole:
        raise ValueError("it is truncated or damaged; copy it again, or use an earlier one")


def read(path: Path) -> tuple[dict[str, Any], list[Part]]:
    """The kinds and the parts, whose tensors are mapped rather than read."""
    check_whole(path)
    foreign = ValueError(
        "hs.save_checkpoint did not write it; open a file of torch.save with torch.load"
    )
    try:
        content = torch.load(str(path), map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:
        raise foreign from error
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise foreign
    if (version := content.get("version")) not in list(_KEYS):
        raise ValueError(
            f"it has format version {version}, and this horosign reads versions up to "
            f"{max(_KEYS)}; upgrade horosign"
        )
    kinds, parts = content.get("kinds"), content.get("ranks")
    if not (
        isinstance(kinds, dict)
        and isinstance(parts, list)
        and parts
        and all(isinstance(p, dict) and p.keys() == _KEYS[version] for p in parts)
        and all(part["state"].keys() == kinds.keys() for part in parts)
    ):
        raise ValueError(
            f"parts of it are missing for format version {version}, as if it was edited; use the "
            "original"
        )
    return kinds, parts
