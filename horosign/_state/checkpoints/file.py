"""A checkpoint's file: written whole or not at all, and believed only once it is checked."""

from __future__ import annotations

import contextlib
import os
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch

from horosign._state.checkpoints import numbering, temporary
from horosign._state.checkpoints.parts import Part

FORMAT = "horosign checkpoint"
CHUNK_BYTES = 1 << 24
# The keys of a rank's part, by version (docs/maintainers/formats.md). A file gets the lowest
# version that holds it, so that an older horosign reads all that it can, and refuses the rest.
_KEYS = {1: {"state", "shared", "random"}, 2: {"state", "shared", "random", "frozen"}}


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


def write(path: Path, number: int, kinds: dict[str, Any], parts: list[Part]) -> None:
    version = next(version for version, keys in _KEYS.items() if parts[0].keys() == keys)
    head = {"format": FORMAT, "version": version, numbering.KEY: number}
    path = path.resolve()  # A link stays a link.
    make_room(path)
    write_whole(path, {**head, "kinds": kinds, "ranks": parts})


def make_room(path: Path) -> None:
    """Remove the files that killed saves have left beside `path`."""
    temporary.sweep(path.parent)
    path.with_name(f"{path.name}.partial").unlink(missing_ok=True)  # As older releases named it.


def write_whole(path: Path, content: object) -> None:
    try:
        with temporary.create(path) as file, _with_checksums():
            torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
            os.replace(file.name, path)
    except RuntimeError as error:
        # After a failed write, torch fails again to close its archive, which hides the cause.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise
    sync(path.parent)


def sync(path: Path) -> None:
    """Or a power cut could undo what was written to a file, or a rename in a folder."""
    descriptor = os.open(path, os.O_RDONLY)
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


def _foreign(path: Path) -> ValueError:
    return ValueError(
        f"hs.save_checkpoint did not write it. If '{path}' comes from torch.save, open it with "
        "torch.load; if it was edited, use an unmodified copy"
    )


def mapped(path: Path) -> dict[str, Any]:
    """The dict in any file of a checkpoint. Its tensors are mapped rather than read."""
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except OSError:
        raise
    except Exception as error:
        raise _foreign(path) from error
    if not isinstance(content, dict):
        raise _foreign(path)
    return content


def versioned(path: Path, versions: Collection[int]) -> dict[str, Any]:
    """As `mapped`, for a file that must be in one of these `versions` of the format."""
    content = mapped(path)
    if content.get("format") != FORMAT:
        raise _foreign(path)
    if (version := content.get("version")) not in list(versions):
        raise ValueError(
            f"it has format version {version}, and this horosign reads versions up to "
            f"{max(versions)}; upgrade horosign"
        )
    return content


def read(path: Path) -> tuple[dict[str, Any], list[Part]]:
    """The kinds and the parts. After `check_whole`."""
    content = versioned(path, _KEYS)
    version = content["version"]
    kinds, parts = content.get("kinds"), content.get("ranks")
    if not (
        isinstance(kinds, dict)
        and isinstance(parts, list)
        and parts
        and all(isinstance(p, dict) and p.keys() == _KEYS[version] for p in parts)
        and all(part["state"].keys() == kinds.keys() for part in parts)
    ):
        raise ValueError(
            f"parts of it are missing for format version {version}, as if it was edited; use an "
            "unmodified copy of the checkpoint"
        )
    return kinds, parts
