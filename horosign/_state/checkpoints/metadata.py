"""The index of torch.distributed.checkpoint, which is a pickle, read without running its code."""

from __future__ import annotations

import importlib
import pickle
from pathlib import Path
from typing import Any

import torch

_CLASSES = {
    "torch": "Size",
    "torch.serialization": "_get_layout",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.distributed.checkpoint.metadata": (
        "Metadata MetadataIndex StorageMeta ChunkStorageMetadata TensorStorageMetadata "
        "TensorProperties _MEM_FORMAT_ENCODING"
    ),
    "builtins": "getattr",  # By which Python 3.11.2, as in Debian 12, pickles an enum.
    "pathlib": "PosixPath",
    "pathlib._local": "PosixPath",
}


class _Record:
    """It stands for an object of the pickle, and only keeps what that would have been given."""

    state: Any

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return name
        if name not in _CLASSES.get(module, "").split():
            raise pickle.UnpicklingError(f"it would call {module}.{name}")
        return type(name, (_Record,), {})  # A class of its own, since a pickle can alter it.


def _size(record: _Record) -> torch.Size:
    return torch.Size(record.arguments[0])


def _rebuilt(saved: dict[str, Any]) -> Any:
    """With tensors alone, since torch would unpickle any other entry freely."""
    kinds: Any = importlib.import_module("torch.distributed.checkpoint.metadata")
    files: Any = importlib.import_module("torch.distributed.checkpoint.filesystem")
    tensors, places = {}, {}
    for name, record in saved["state_dict_metadata"].items():
        tensor = record.state
        chunks = [
            kinds.ChunkStorageMetadata(_size(chunk.state["offsets"]), _size(chunk.state["sizes"]))
            for chunk in tensor["chunks"]
        ]
        if not isinstance(dtype := vars(torch).get(tensor["properties"].state[0]), torch.dtype):
            raise ValueError(f"{name} has no dtype")
        properties = kinds.TensorProperties(dtype)
        tensors[name] = kinds.TensorStorageMetadata(properties, _size(tensor["size"]), chunks)
    for index, record in saved["storage_data"].items():
        name, first, length = (record.state[key] for key in ("relative_path", "offset", "length"))
        if Path(name).name != name:
            raise ValueError(f"it points at '{name}', outside its folder")
        key = kinds.MetadataIndex(index.state["fqn"], _size(index.state["offset"]))
        places[key] = files._StorageInfo(name, int(first), int(length))
    return kinds.Metadata(tensors, storage_data=places)


def read(part: Path) -> Any:
    """In place of `FileSystemReader.read_metadata`."""
    with (path := part / ".metadata").open("rb") as opened:
        try:
            return _rebuilt(_Unpickler(opened).load().state)
        except Exception as error:
            raise ValueError(
                f"'{path}' is not an index of tensors that hs.save_checkpoint has written "
                f"({type(error).__name__}: {error}); use an unmodified copy of the checkpoint"
            ) from error
