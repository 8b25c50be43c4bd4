"""Sending tensors of any dtype, and objects that hold them, from one rank to all."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterable
from typing import Any

import cloudpickle
import torch

from horosign import _torch
from horosign._collectives import objects, requests
from horosign._job.process_sets import ProcessSet, global_process_set, resolve
from horosign._job.session import CPU, Own
from horosign._state.tensors import bits, is_dense


def send_tensors(
    tensors: Iterable[torch.Tensor],
    root_rank: int,
    label: str,
    among: ProcessSet = global_process_set,
) -> None:
    """In place. A CUDA tensor goes alone, as ranks may spread a model over GPUs differently."""
    tensors = list(tensors)
    groups: list[list[torch.Tensor]] = [[]]
    for tensor in tensors:
        # Through `data`, which can be written to even if it was made in inference mode.
        own = bits(tensor.data)
        if tensor.device == CPU:
            groups[0].append(own)
        else:
            groups.append([own])
    name = Own(f"the tensors of {label}", counted=True)
    with torch.inference_mode(any(tensor.is_inference() for tensor in tensors)):
        for pending in [
            requests.broadcast(group, root_rank, name, among, in_place=True)
            for group in groups
            if group
        ]:
            pending.wait()
    _torch.mark_changed(tensors)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Leaves dense tensors out, to travel as they are."""

    def __init__(self, file: io.BytesIO, tensors: list[torch.Tensor]) -> None:
        super().__init__(file)
        self._tensors = tensors

    def persistent_id(self, obj: object) -> int | None:
        if type(obj) is not torch.Tensor or not is_dense(obj):
            return None
        own = obj.detach().cpu().resolve_conj().resolve_neg()
        # Fused optimizers take it for granted that state is laid out like its parameter.
        like = torch.empty_like(obj, device="meta")
        self._tensors.append(own if own.stride() == like.stride() else own.clone())
        return len(self._tensors) - 1


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, tensors: list[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(data))
        self._tensors = tensors

    def persistent_load(self, pid: int) -> torch.Tensor:
        return self._tensors[pid]


class Parcel:
    """Objects by key. Adding and opening, which may fail, are apart from sending, which waits."""

    def __init__(self) -> None:
        self._pickles: dict[str, bytes] = {}
        self._tensors: list[torch.Tensor] = []

    def add(self, key: str, value: object) -> None:
        file = io.BytesIO()
        _Pickler(file, self._tensors).dump(value)
        self._pickles[key] = file.getvalue()

    def send(self, root_rank: int, label: str, among: ProcessSet = global_process_set) -> None:
        """Every rank calls it, and then has what the root has added."""
        layouts = [(tuple(t.shape), t.stride(), t.dtype) for t in self._tensors]
        data = objects.broadcast_pickle(
            lambda: pickle.dumps((self._pickles, layouts)),
            root_rank,
            Own(label),
            among,
        )
        if resolve(among)[0].rank != root_rank:
            self._pickles, layouts = pickle.loads(data)
            self._tensors = [
                torch.empty_strided(shape, strides, dtype=dtype, device=CPU)
                for shape, strides, dtype in layouts
            ]
        send_tensors(self._tensors, root_rank, label, among)

    def open(self, key: str) -> Any:
        """With its dense tensors on the CPU."""
        return _Unpickler(self._pickles[key], self._tensors).load()
