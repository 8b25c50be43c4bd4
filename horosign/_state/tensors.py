"""Where a tensor of any kind keeps its values, and writing others there."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from horosign import _torch
from horosign._collectives.checksums import checksums

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def has_values(tensor: torch.Tensor) -> bool:
    return not (torch.nn.parameter.is_lazy(tensor) or tensor.is_meta)


def is_dense(value: object) -> bool:
    """Whether this is a tensor of which dtype, shape and the bits at its strides say everything."""
    return (
        isinstance(value, torch.Tensor)
        and not torch.nn.parameter.is_lazy(value)
        and value.layout == torch.strided
        and not (value.is_quantized or value.is_nested or _torch.inner_tensors(value))
    )


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """A dense tensor's memory as integers, which can be sent and copied whatever its dtype."""
    tensor = tensor.detach()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).view(
        _BITS[tensor.dtype.itemsize // (1 + tensor.is_complex())]
    )


def storage_of(value: object) -> torch.UntypedStorage | None:
    """The same object for a tensor, its views and what `state_dict()` gives for it."""
    if not isinstance(value, torch.Tensor) or not has_values(value) or value.is_mkldnn:
        return None
    inner = _torch.inner_tensors(value)
    return storage_of(inner[-1]) if inner else value.untyped_storage()


def is_alias(first: Any, second: Any) -> bool:
    """Whether both are the same elements of the same memory."""
    if (storage := storage_of(first)) is None or storage is not storage_of(second):
        return False
    if not (is_dense(first) and is_dense(second)):
        return bool(first.is_nested or first.shape == second.shape)
    ours, theirs = ((t.storage_offset(), t.shape, t.stride(), t.dtype) for t in (first, second))
    return ours == theirs


def _reach(tensor: torch.Tensor) -> int:
    """The number of elements from a dense tensor's first to its last."""
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def may_repeat(tensor: torch.Tensor) -> bool:
    """Whether two elements of a dense tensor may be one place in memory, as after `expand`."""
    reach = 1
    for step, n in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if n > 1 and step < reach:
            return tensor.numel() > 0
        reach += (n - 1) * step
    return False


def takes_any_bits(value: Any) -> bool:
    """Whether this is a tensor that means just what is written to each of its elements."""
    return is_dense(value) and not (value.is_conj() or value.is_neg() or may_repeat(value))


def overlapping(tensors: Mapping[str, torch.Tensor]) -> set[str]:
    """The keys of those dense tensors that lie within the span of another."""
    spans = sorted(
        (str(t.device), t.data_ptr(), t.data_ptr() + _reach(t) * t.element_size(), key)
        for key, t in tensors.items()
        if t.numel()
    )
    found: set[str] = set()
    furthest = "", 0, ""
    for device, start, end, key in spans:
        if device == furthest[0] and start < furthest[1]:
            found |= {key, furthest[2]}
        furthest = max(furthest, (device, end, key))
    return found


def summary(tensor: torch.Tensor) -> str:
    """Dtype and shape, and the layout unless that is the usual one."""
    if torch.nn.parameter.is_lazy(tensor):
        return "not initialized"
    layout = "" if tensor.layout == torch.strided else f" {tensor.layout}"
    return f"{tensor.dtype} {'nested' if tensor.is_nested else list(tensor.shape)}{layout}"


def fingerprints(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    pairs = zip(tensors.items(), checksums(tensors.values()), strict=True)
    return {key: f"{summary(tensor)} with checksum {own}" for (key, tensor), own in pairs}


def assign(target: torch.Tensor, source: torch.Tensor) -> None:
    """As `target.copy_(source)`, also for the kinds of tensor for which torch refuses that."""
    if target.layout != source.layout or not (target.is_nested or target.shape == source.shape):
        raise ValueError(f"it is {summary(target)}, and cannot become {summary(source)}")
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        source = source.to(target.device)
        if is_dense(target) and may_repeat(target):
            _assign_repeating(target, source.to(target.dtype))
        elif target.layout == torch.strided or target.is_nested or target.is_mkldnn:
            target.copy_(source)
        else:
            _torch.replace_sparse(target, source.to(target.dtype, copy=True))


def _assign_repeating(target: torch.Tensor, source: torch.Tensor) -> None:
    part, values = target, source
    for dim, step in enumerate(target.stride()):
        if step == 0:  # torch writes through any other overlap, as `unfold` makes.
            part, values = part.narrow(dim, 0, 1), values.narrow(dim, 0, 1)
    part.copy_(values)
    if len(set(checksums([target, source]))) > 1:
        raise ValueError(
            "some of its elements share memory, and the new values for those differ; clone() it"
        )
