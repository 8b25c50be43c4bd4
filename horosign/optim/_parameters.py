"""An optimizer's parameters in one order, with what the kernels need to know of each."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from horosign import _kernels, _torch
from horosign.optim import _shards

Groups = Sequence[dict[str, Any]]
Gradients = Sequence[torch.Tensor | None]  # None counts as zeros.
# The key, in the state of a parameter that several ranks share out, of the first element held
# here, the end, and the dimensions in memory order.
HELD = "held_elements"
_gradient = operator.attrgetter("grad")
# The dtype of a leaf's gradients.
_declared = operator.attrgetter("grad_dtype" if hasattr(torch.Tensor, "grad_dtype") else "dtype")


class Matrices(NamedTuple):
    number: int  # More than one in a stack of experts.
    rows: int
    columns: int


def _form(
    parameter: torch.Tensor,
) -> tuple[torch.dtype, torch.Size, tuple[int, ...], torch.device, torch.dtype | None]:
    dtype, weight = parameter.dtype, _torch.local(parameter)
    stride = weight.stride() if weight.layout is torch.strided else ()
    declared = _declared(parameter) if parameter.is_leaf else dtype
    return dtype, weight.shape, stride, weight.device, declared


def _matrix(parameter: torch.Tensor, group: dict[str, Any], place: int) -> Matrices | None:
    """As what it takes Muon's direction, if it does. `place` is its place in its group."""
    has_rows, choice = parameter.dim() > 1, group.get("muon", False)
    if not (parameter.numel() and (has_rows if choice is None else choice)):
        return None
    stacked = group.get("stacked") or ()
    if parameter.dim() > 2 and (stacked is True or place in stacked):
        *stack, rows, columns = parameter.shape
        return Matrices(math.prod(stack), rows, columns)
    rows = len(parameter) if has_rows else 1
    return Matrices(1, rows, parameter.numel() // rows)


class Entry:
    """One parameter, or under FSDP2 this rank's shard of it, which may be empty.

    Kernels walk it in memory order: the dimensions as listed in `order`.
    """

    matrix: Matrices | None = None

    def __init__(self, parameter: torch.Tensor, index: int, group: int, name: str) -> None:
        self.is_shard = _torch.is_dtensor(parameter)
        if _torch.is_sharded(parameter) and not (self.is_shard and _shards.is_supported(parameter)):
            raise ValueError(
                f"parameter '{name}' is sharded by FSDP1, or over more than one flat mesh; shard "
                "the model with fully_shard(model, mesh=hs.host_mesh(device_type)) alone, and pass "
                'voters="hosts"'
            )
        self.parameter, self.index, self.group, self.name = parameter, index, group, name
        self._form = _form(parameter)
        self.dtype, self.shape, self.stride, self.device, declared = self._form
        # The dtype of its state. torch promotes no float8, which a frozen parameter may be.
        self.wide = torch.promote_types(
            self.dtype if self.dtype.itemsize > 1 else torch.half, torch.float32
        )
        # With none declared any dtype may come, and 16 bits could round it.
        self.grad_dtype = declared or self.wide
        self.numel, self.whole_numel = self.shape.numel(), parameter.numel()
        self.order = sorted(range(len(self.stride)), key=lambda dim: -self.stride[dim])

    @property
    def weight(self) -> torch.Tensor:
        return _torch.local(self.parameter) if self.is_shard else self.parameter

    @property
    def gradient(self) -> torch.Tensor | None:
        gradient = self.parameter.grad
        return _torch.local(gradient) if self.is_shard and gradient is not None else gradient

    @gradient.setter
    def gradient(self, gradient: torch.Tensor) -> None:
        if gradient is not self.gradient:
            self.parameter.grad = _torch.sharded_like(self.parameter, gradient)

    def adopt(self, state: dict[str, Any], names: Sequence[str]) -> None:
        """Take over the tensors by those `names` in its `state`, which may have been loaded."""
        if HELD in state and state[HELD][:2] != [0, self.numel]:
            first, last = state[HELD][:2]
            raise ValueError(
                f"the loaded optimizer state of '{self.name}' covers only its elements {first} to "
                f'{last}, the shard that one rank held under voters="hosts"; load each rank\'s '
                "own state_dict(), or use hs.save_checkpoint and hs.load_checkpoint. Those also "
                "work after the number of ranks, the memory format or the parameter groups have "
                "changed"
            )
        state.pop(HELD, None)

    @functools.cached_property
    def is_dense(self) -> bool:
        return self.weight.detach().permute(self.order).is_contiguous()

    def still_fits(self) -> bool:
        return _form(self.parameter) == self._form

    def require(self, takes_signs: bool) -> None:
        """Refuse a parameter whose gradient cannot be reduced. A frozen one may be anything."""
        layout, is_real = self.parameter.layout, self.dtype in _kernels.VOTING_DTYPES
        if not is_real and (takes_signs or not self.dtype.is_complex):
            remedy = "use a float of 16, 32 or 64 bits"
            if self.dtype.is_complex:
                remedy += ", or average its gradients with one of torch's optimizers"
            raise ValueError(f"parameter '{self.name}' is {self.dtype}; {remedy}")
        if layout is not torch.strided and (takes_signs or layout is not torch.sparse_coo):
            raise ValueError(f"parameter '{self.name}' is {layout}; make it dense, or freeze it")

    def describe(self, with_layout: bool) -> str:
        order = [dim for dim in self.order if self.shape[dim] > 1]
        layout = f" in memory order {order}" if with_layout and order != sorted(order) else ""
        gradient = f" with {self.grad_dtype} gradients" if self.grad_dtype != self.dtype else ""
        return f"{self.dtype} {list(self.shape)} on {self.device.type}{layout}{gradient}"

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

    def conform_state(self, state: dict[str, Any], names: Sequence[str]) -> None:
        """Have its `state` hold a conformed tensor under each name. A new one is of zeros."""
        for name in names:
            if name in state:
                state[name] = self.conformed(state[name], self.wide, f"the {name}")
            else:
                state[name] = self.empty(self.wide).zero_()

    def master_in(self, state: dict[str, Any]) -> torch.Tensor:
        """The fp32 copy of a 16-bit weight."""
        master = self.conformed(state.get("master", self.weight), torch.float32, "the master")
        state["master"] = master
        return master

    def exact_in(self, state: dict[str, Any]) -> torch.Tensor:
        """The weight, or for 16 bits its master, once that has adopted any edits of the weight."""
        weight = self.weight.detach()
        if self.dtype.itemsize != 2:
            return weight
        master = self.master_in(state)
        return torch.where(master.to(self.dtype) == weight, master, weight, out=master)

    def empty(self, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_permuted(self.shape, self.order, dtype=dtype, device=self.device)


class Table:
    """Some entries. What a step asks of them all takes a few calls, not a few for each."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._entries, self.parameters = entries, [entry.parameter for entry in entries]
        self._has_shards = any(entry.is_shard for entry in entries)
        self._forms = _torch.Forms()
        self._grad_dtypes: list[torch.dtype | None] = []

    def gradients(self) -> Gradients:
        if self._has_shards:
            return gradients_of(self._entries)
        return list(map(_gradient, self.parameters))

    def still_fits(self) -> bool:
        parameters = self.parameters
        if self._forms.knows(parameters) and list(map(_declared, parameters)) == self._grad_dtypes:
            return True
        fits = all(map(Entry.still_fits, self._entries))
        if fits and all(parameter.is_leaf for parameter in parameters):
            self._forms.learn(parameters)
            self._grad_dtypes = list(map(_declared, parameters))
        return fits


def _ids(groups: Groups) -> list[list[object]]:
    return [[own.get("muon"), own.get("stacked"), *map(id, own["params"])] for own in groups]


class Parameters:
    def __init__(
        self, names: Mapping[torch.Tensor, str] | None = None, *, takes_signs: bool = True
    ) -> None:
        self._takes_signs = takes_signs
        self._lazy: list[torch.Tensor] = []  # They are left out until a forward gives them a shape.
        self.entries: list[Entry] = []
        self.table = Table(self.entries)
        self._names = names or {}
        self._groups: list[list[object]] = []

    @property
    def has_lazy(self) -> bool:
        return bool(self._lazy)

    @property
    def has_materialised(self) -> bool:
        """Whether a forward has given a lazy one its shape, since the last `refresh`."""
        return not all(map(is_lazy, self._lazy))

    def has_members_of(self, groups: Groups) -> bool:
        return _ids(groups) == self._groups and not self.has_materialised

    def refresh(self, groups: Groups) -> bool:
        """Catch up with added, moved or converted parameters, and say whether there were any."""
        if self.has_members_of(groups) and self.table.still_fits():
            return False
        entries: dict[torch.Tensor, Entry] = {}
        lazy: list[torch.Tensor] = []
        for number, group in enumerate(groups):
            torchs_names = dict(zip(group["params"], group.get("param_names", ()), strict=False))
            for place, parameter in enumerate(group["params"]):
                if is_lazy(parameter):
                    lazy.append(parameter)
                elif parameter not in entries:
                    index = len(entries)
                    name = self._names.get(parameter) or torchs_names.get(parameter)
                    entry = Entry(parameter, index, number, name or f"parameter.{index}")
                    entry.matrix = _matrix(parameter, group, place) if self._takes_signs else None
                    entries[parameter] = entry
        for entry in entries.values():
            if entry.parameter.requires_grad:
                entry.require(self._takes_signs)
        self.entries, self._groups, self._lazy = list(entries.values()), _ids(groups), lazy
        self.table = Table(self.entries)
        return True

    def with_gradients(self) -> int:
        """The parameters that have a gradient, as a mask."""
        return mask_of([parameter.grad is not None for parameter in self.table.parameters])

    def sparse_gradients(self) -> list[tuple[int, int]]:
        """The index and the number of sparse dimensions of each."""
        pairs = enumerate(gradients_of(self.entries))
        return [(index, g.sparse_dim()) for index, g in pairs if g is not None and g.is_sparse]


def gradients_of(entries: Sequence[Entry], as_zeros: bool = False) -> Gradients:
    return [None] * len(entries) if as_zeros else [entry.gradient for entry in entries]


# A set of parameters is a mask: an integer with bit i set for entry i.


def mask_of(chosen: Sequence[bool]) -> int:
    # As binary digits, the last entry's first. Every step calls it, and a loop would be slower.
    digits = bytes(chosen[::-1]).translate(bytes.maketrans(b"\0\1", b"01"))
    return int(b"0" + digits, 2)


def select(entries: Iterable[Entry], mask: int) -> list[Entry]:
    bits = f"{mask:b}"[::-1]
    return [entry for entry in entries if bits[entry.index : entry.index + 1] == "1"]
