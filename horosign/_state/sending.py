"""Sending tensors of any dtype, and objects that hold them, from one rank to all."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from horosign import _torch
from horosign._collectives import packing, requests
from horosign._collectives.objects import broadcast_plain
from horosign._errors import NotPlainError
from horosign._job.process_sets import ProcessSet, global_process_set
from horosign._job.session import CPU, Label
from horosign._state.tensors import bits, is_dense
from horosign._state.together import Call, blaming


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


def send_objects(
    call: Call, objects: Mapping[str, Any], root_rank: int, among: ProcessSet = global_process_set
) -> Callable[[str], Any]:
    """Send the root's `objects`. The result unpacks one by its key, with dense tensors on the CPU.

    They go as plain data. Only one that holds an object of the user's follows the rule of
    `broadcast_object`.
    """
    tensors: list[torch.Tensor] = []
    packed = {}
    with call.together():
        for key, value in objects.items():
            with blaming(f"{key} cannot be sent"):
                packed[key] = _pack(value, tensors)
    layouts = [(tuple(t.shape), t.stride(), t.dtype) for t in tensors]
    packed, layouts = broadcast_plain((packed, layouts), call.label, root_rank, among)
    if call.rank != root_rank:
        tensors = [
            torch.empty_strided(shape, strides, dtype=dtype, device=CPU)
            for shape, strides, dtype in layouts
        ]
    send_tensors(tensors, root_rank, call.label, among)
    return lambda key: packing.unpack(packed[key], tensors)


def _pack(value: object, tensors: list[torch.Tensor]) -> bytes:
    """Its dense tensors are added to `tensors` instead, to travel as they are."""

    def set_aside(tensor: torch.Tensor) -> int | None:
        if type(tensor) is not torch.Tensor or not is_dense(tensor):
            return None
        own = tensor.detach().cpu().resolve_conj().resolve_neg()
        # Fused optimizers take it for granted that state is laid out like its parameter.
        like = torch.empty_like(tensor, device="meta")
        tensors.append(own if own.stride() == like.stride() else own.clone())
        return len(tensors) - 1

    before = len(tensors)
    try:
        return packing.pack_plain(value, set_aside)
    except NotPlainError:
        del tensors[before:]
        if not packing.trusts_peers():
            raise
        return packing.pack(value, set_aside)
