"""An optimizer's parameters in one order, with what the kernels need to know of each."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from horosign import _kernels, _torch

Groups = Sequence[dict[str, Any]]
Gradients = Sequence[torch.Tensor | None]  # None counts as zeros.


class Entry:
    """One parameter. Kernels walk it in memory order: the dimensions as listed in `order`."""

    def __init__(self, parameter: torch.Tensor, index: int, group: int, name: str) -> None:
        if type(parameter) is not torch.Tensor and _torch.is_sharded(parameter):
            raise ValueError(
                f"parameter '{name}' is sharded (FSDP or DTensor); horosign needs the whole model "
                "on every rank"
            )
        if parameter.requires_grad and parameter.dtype not in _kernels.VOTING_DTYPES:
            raise ValueError(
                f"parameter '{name}' is {parameter.dtype}; use a float of 16, 32 or 64 bits"
            )
        self.parameter, self.index, self.group, self.name = parameter, index, group, name
        self.dtype, self.device, self.shape = parameter.dtype, parameter.device, parameter.shape
        self.numel = parameter.numel()
        self.stride = parameter.stride()
        self.order = sorted(range(len(self.shape)), key=lambda dim: -self.stride[dim])
        self.is_dense = parameter.detach().permute(self.order).is_contiguous()

    def still_fits(self) -> bool:
        now = self.parameter
        return (
            now.dtype is self.dtype
            and now.shape == self.shape
            and now.stride() == self.stride
            and now.device == self.device
        )

    def describe(self, with_layout: bool) -> str:
        order = [dim for dim in self.order if self.shape[dim] > 1]
        layout = f" in memory order {order}" if with_layout and order != sorted(order) else ""
        return f"{self.dtype} {list(self.shape)} on {self.device.type}{layout}"

    def conformed(self, tensor: torch.Tensor, dtype: torch.dtype, what: str) -> torch.Tensor:
        """`tensor` if a kernel can walk it beside the parameter, or else a copy that it can."""
        if tensor.shape != self.shape:
            raise ValueError(
                f"{what} of '{self.name}' has the shape {list(tensor.shape)}, the parameter "
                f"{list(self.shape)}; was it made for another model?"
            )
        if tensor.layout is not torch.strided:
            tensor = tensor.to_dense()
        if (
            tensor.dtype is dtype
            and tensor.device == self.device
            and not tensor.is_neg()
            and (
                (self.is_dense and tensor.stride() == self.stride)
                or tensor.permute(self.order).is_contiguous()
            )
        ):
            return tensor
        return self.empty(dtype).copy_(tensor.detach())

    def master_in(self, state: dict[str, Any]) -> torch.Tensor:
        """The fp32 copy of a 16-bit weight."""
        master = self.conformed(state.get("master", self.parameter), torch.float32, "the master")
        state["master"] = master
        return master

    def empty(self, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_permuted(self.shape, self.order, dtype=dtype, device=self.device)


class Parameters:
    def __init__(self, names: Mapping[torch.Tensor, str] | None = None) -> None:
        self.entries: list[Entry] = []
        self._names = names or {}
        self._groups: list[list[int]] = []

    def refresh(self, groups: Groups) -> bool:
        """Catch up with added, moved or converted parameters, and say whether there were any."""
        ids = [list(map(id, group["params"])) for group in groups]
        if ids == self._groups and all(map(Entry.still_fits, self.entries)):
            return False
        entries: dict[torch.Tensor, Entry] = {}
        for number, group in enumerate(groups):
            torchs_names = dict(zip(group["params"], group.get("param_names", ()), strict=False))
            for parameter in group["params"]:
                if parameter not in entries:
                    index = len(entries)
                    name = self._names.get(parameter) or torchs_names.get(parameter)
                    entries[parameter] = Entry(
                        parameter, index, number, name or f"parameter.{index}"
                    )
        self.entries, self._groups = list(entries.values()), ids
        return True

    def with_gradients(self) -> int:
        """The parameters that have a gradient, as a mask."""
        return mask_of([entry.parameter.grad is not None for entry in self.entries])

    def sparse_gradients(self) -> list[tuple[int, int]]:
        """The index and the number of sparse dimensions of each."""
        pairs = enumerate(gradients_of(self.entries))
        return [(index, g.sparse_dim()) for index, g in pairs if g is not None and g.is_sparse]


def gradients_of(entries: Sequence[Entry], as_zeros: bool = False) -> Gradients:
    return [None] * len(entries) if as_zeros else [entry.parameter.grad for entry in entries]


# A set of parameters is a mask: an integer with bit i set for entry i.


def mask_of(chosen: Sequence[bool]) -> int:
    return int(b"0" + bytes(chosen[::-1]).translate(b"01".ljust(256)), 2)


def select(entries: Iterable[Entry], mask: int) -> list[Entry]:
    bits = f"{mask:b}"[::-1]
    return [entry for entry in entries if bits[entry.index : entry.index + 1] == "1"]
