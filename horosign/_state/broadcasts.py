"""Giving every rank the root's weights and optimizer state."""

from __future__ import annotations

import io
import pickle
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import cloudpickle
import torch

from horosign import _kernels
from horosign._collectives import objects, requests
from horosign._errors import MismatchError
from horosign._job.process_sets import global_process_set, resolve
from horosign._job.reports import difference
from horosign._job.session import CPU, Members, Own
from horosign._state.optimizers import OnCpu, load_unconverted, on_cpu, parameters_of, states_in
from horosign._training.schedules.deferred import flush_all
from horosign.optim._base import SignOptimizerBase

Parameters = Mapping[str, torch.Tensor] | Iterable[torch.Tensor | tuple[str, torch.Tensor]]
_Layout = tuple[str, tuple[int, ...], tuple[int, ...]]  # Dtype, shape and strides.


def _by_label(params: Parameters) -> dict[str, torch.Tensor]:
    advice = "pass model.state_dict(), model.named_parameters() or a list of tensors"
    if isinstance(params, torch.Tensor) or not isinstance(params, Iterable):
        raise ValueError(f"params is a {type(params).__name__}; {advice}")
    tensors: dict[str, torch.Tensor] = {}
    uses: Counter[str] = Counter()
    for place, item in enumerate(params.items() if isinstance(params, Mapping) else params):
        name, tensor = item if isinstance(item, tuple) and len(item) == 2 else (place, item)
        label = f"tensor {name!r}"
        if not isinstance(tensor, torch.Tensor):
            raise ValueError(f"params has a {type(tensor).__name__} at {name!r}; {advice}")
        uses[label] += 1
        tensors[label if uses[label] == 1 else f"{label} ({uses[label]})"] = tensor
    return dict(sorted(tensors.items()))


def _describe_root(root_rank: int, members: Members) -> dict[str, object]:
    if root_rank not in members.ranks:
        raise ValueError(f"root_rank is {root_rank!r}; pass a rank from 0 to {members.size - 1}")
    return {"root_rank": int(root_rank)}


def _broadcast_all(tensors: Iterable[torch.Tensor], root_rank: int, label: str) -> None:
    """In place. A CUDA tensor goes alone, as ranks may spread a model over GPUs differently."""
    groups: list[list[torch.Tensor]] = [[]]
    for tensor in tensors:
        if tensor.device == CPU:
            groups[0].append(tensor)
        else:
            groups.append([tensor])
    name = Own(label, counted=True)
    for pending in [
        requests.broadcast(group, root_rank, name, global_process_set, in_place=True)
        for group in groups
        if group
    ]:
        pending.wait()


def broadcast_parameters(params: Parameters, root_rank: int) -> None:
    """Overwrite every rank's tensors with those of `root_rank`.

    >>> hs.broadcast_parameters(model.state_dict(), root_rank=0)

    `params` is a dict, matched by key, or an iterable of tensors or of (name, tensor) pairs. If the
    ranks' names, shapes or dtypes differ, all raise `MismatchError` and nothing changes.
    """
    session, members = resolve(global_process_set)
    description = _describe_root(root_rank, members)
    tensors = _by_label(params)
    distinct: dict[object, str] = {}  # Tied weights travel once.
    for label, tensor in tensors.items():
        is_dense = tensor.layout == torch.strided and tensor.numel()
        memory = (
            (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()) if is_dense else label
        )
        first = distinct.setdefault(memory, label)
        description[label] = f"{tensor.dtype} {list(tensor.shape)} on {tensor.device.type}" + (
            "" if first == label else f", tied to {first}"
        )
    if text := difference(session, members, "broadcast_parameters", description):
        raise MismatchError(f"in broadcast_parameters, {text}; build the same model on every rank")
    flush_all()
    chosen = (tensors[label] for label in distinct.values())
    real = (torch.view_as_real(t.detach()) if t.is_complex() else t for t in chosen)
    _broadcast_all(real, root_rank, "the tensors of broadcast_parameters")


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Leaves plain tensors out, to travel as they are."""

    def __init__(self, file: io.BytesIO, tensors: list[torch.Tensor]) -> None:
        super().__init__(file)
        self._tensors = tensors

    def persistent_id(self, obj: object) -> _Layout | None:
        if (
            type(obj) is torch.Tensor
            and obj.layout == torch.strided
            and obj.dtype in _kernels.DTYPES
        ):
            self._tensors.append(obj.detach().cpu().contiguous())
            # Fused optimizers take it for granted that state is laid out like its parameter.
            strides = torch.empty_like(obj, device="meta").stride()
            return str(obj.dtype).removeprefix("torch."), tuple(obj.shape), strides
        return None


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, tensors: list[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(data))
        self._tensors = tensors

    def persistent_load(self, pid: _Layout) -> torch.Tensor:
        dtype, shape, strides = getattr(torch, pid[0]), pid[1], pid[2]
        self._tensors.append(torch.empty_strided(shape, strides, dtype=dtype, device=CPU))
        return self._tensors[-1]


def _load(optimizer: torch.optim.Optimizer, state_dict: dict[str, Any], known: OnCpu) -> None:
    if isinstance(optimizer, SignOptimizerBase):
        for parameter, roots in states_in(state_dict, optimizer):
            own = optimizer.state.get(parameter, {})
            if own.get("step") == roots.get("step"):
                roots.update({key: value for key, value in own.items() if key != "master"})
    load_unconverted(optimizer, state_dict, known)


def _give_zero_gradients(optimizer: torch.optim.Optimizer, model: torch.nn.Module | None) -> None:
    embeddings = (torch.nn.Embedding, torch.nn.EmbeddingBag)
    modules = () if model is None else model.modules()
    sparse = {id(m.weight) for m in modules if isinstance(m, embeddings) and m.sparse}
    for parameter in parameters_of(optimizer):
        if parameter.requires_grad and parameter.grad is None:
            zeros = torch.zeros_like(parameter)
            is_sparse = isinstance(optimizer, torch.optim.SparseAdam) or id(parameter) in sparse
            parameter.grad = zeros.to_sparse(1) if is_sparse else zeros


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer, root_rank: int, model: torch.nn.Module | None = None
) -> None:
    """Give every rank's optimizer, wrapped or not, the state and options of `root_rank`'s.

    With an `hs.optim` optimizer, a rank that is already at the root's step keeps its own momentum.
    If the root has no state, trainable parameters without a gradient are given zeros: sparse ones
    under `SparseAdam`, or for a sparse embedding of `model`.
    """
    session, members = resolve(global_process_set)
    description = _describe_root(root_rank, members)
    for number, group in enumerate(optimizer.param_groups):
        for place, parameter in enumerate(group["params"]):
            description[f"parameter {place} of group {number}"] = str(list(parameter.shape))
    if text := difference(session, members, "broadcast_optimizer_state", description):
        raise MismatchError(
            f"in broadcast_optimizer_state, {text}; build the same optimizer on every rank"
        )
    flush_all()
    tensors: list[torch.Tensor] = []

    def pickled() -> bytes:
        file = io.BytesIO()
        _Pickler(file, tensors).dump((optimizer.state_dict(), on_cpu(optimizer)))
        return file.getvalue()

    name = Own("broadcast_optimizer_state")
    data = objects.broadcast_pickle(pickled, root_rank, name, global_process_set)
    roots = None if session.rank == root_rank else _Unpickler(data, tensors).load()
    _broadcast_all(tensors, root_rank, "the tensors of broadcast_optimizer_state")
    if roots is not None:
        _load(optimizer, *roots)
    if not any(optimizer.state.values()):
        _give_zero_gradients(optimizer, model)
