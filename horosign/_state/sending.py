"""Sending tensors of any dtype, and objects that hold them, from one rank to all."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from horosign import _torch
from horosign._collectives import packing, requests
from horosign._collectives.objects import broadcast_plain
from horosign._errors import NotPlainError
from horosign._job.process_sets import ProcessSet, global_process_set, resolve
from horosign._job.session import CPU, Label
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
    name = Label(f"the tensors of {label}", counted=True)
    with torch.inference_mode(any(tensor.is_inference() for tensor in tensors)):
        for pending in [
            requests.broadcast(group, root_rank, name, among, in_place=True)
            for group in groups
            if group
        ]:
            pending.wait()
    _torch.mark_changed(tensors)


class Parcel:
    """Objects by key. Adding and opening, which may fail, are apart from sending, which waits.

    They go as plain data. Only an entry that holds an object of the user's follows the rule of
    `broadcast_object`.
    """

    def __init__(self) -> None:
        self._packed: dict[str, bytes] = {}
        self._tensors: list[torch.Tensor] = []

    def _set_aside(self, tensor: torch.Tensor) -> int | None:
        """Leaves dense tensors out, to travel as they are."""
        if type(tensor) is not torch.Tensor or not is_dense(tensor):
            return None
        own = tensor.detach().cpu().resolve_conj().resolve_neg()
        # Fused optimizers take it for granted that state is laid out like its parameter.
        like = torch.empty_like(tensor, device="meta")
        self._tensors.append(own if own.stride() == like.stride() else own.clone())
        return len(self._tensors) - 1

    def add(self, key: str, value: object) -> None:
        before = len(self._tensors)
        try:
            self._packed[key] = packing.pack_plain(value, self._set_aside)
        except NotPlainError:
            del self._tensors[before:]
            if not packing.trusts_peers():
                raise
            self._packed[key] = packing.pack(value, self._set_aside)

    def send(self, root_rank: int, label: str, among: ProcessSet = global_process_set) -> None:
        """Every rank calls it, and then has what the root has added."""
        layouts = [(tuple(t.shape), t.stride(), t.dtype) for t in self._tensors]
        self._packed, layouts = broadcast_plain((self._packed, layouts), label, root_rank, among)
        if resolve(among)[0].rank != root_rank:
            self._tensors = [
                torch.empty_strided(shape, strides, dtype=dtype, device=CPU)
                for shape, strides, dtype in layouts
            ]
        send_tensors(self._tensors, root_rank, label, among)

    def open(self, key: str) -> Any:
        """With its dense tensors on the CPU."""
        return packing.unpack(self._packed[key], self._tensors)
