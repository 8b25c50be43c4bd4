"""The private names and habits of torch that horosign needs; see test_torch_internals.py."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import importlib
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])

version: Callable[[torch.Tensor], int] = operator.attrgetter("_version")
backward_id: Callable[[], int] = torch._C._current_graph_task_id
# Whether a TCPStore on libuv, its default backend, can serve on a socket that it is given.
LIBUV_TAKES_SOCKETS = torch.__version__ >= "2.8"


@contextlib.contextmanager
def setting(holder: object, name: str, value: object = True) -> Iterator[None]:
    """Give an attribute another value for the length of a block."""
    before = getattr(holder, name)
    setattr(holder, name, value)
    try:
        yield
    finally:
        setattr(holder, name, before)


def mark_changed(tensors: Iterable[torch.Tensor]) -> None:
    """Tell autograd of writes through raw pointers."""
    torch.autograd.graph.increment_version(list(tensors))


def _is_plain(tensor: Any) -> bool:
    is_torchs = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return is_torchs and tensor.layout is torch.strided and not tensor.is_nested


class Forms:
    """Knows tensors again by their class, dtype, device, shape, strides and flags, in one call.

    It uses a private guard of Dynamo's, as reading those in Python takes five times as long.
    """

    _check: Callable[..., bool] | None = None
    _count = 0

    def learn(self, tensors: Sequence[torch.Tensor | None]) -> None:
        """It holds none of them. Unless all are plain and dense, it then knows nothing."""
        self._check, self._count = None, len(tensors)
        if all(map(_is_plain, tensors)):
            guards = torch._C._dynamo.guards.TensorGuards
            self._check = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check

    def knows(self, tensors: Sequence[torch.Tensor | None]) -> bool:
        return self._check is not None and len(tensors) == self._count and self._check(*tensors)


def parallel_region() -> int:
    """The address of GOMP_parallel in the OpenMP library of torch's threads, or 0 without one."""
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def never_compiled(function: _Function) -> _Function:
    """As `torch.compiler.disable`, without importing the compiler until the first call."""
    return cast(_Function, torch._disable_dynamo(function))  # type: ignore[attr-defined]


def default_store() -> Any:
    """The store of torch.distributed's default group, or None if that is not up."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.distributed_c10d._get_default_store()
    return None


def has_nccl_group() -> bool:
    """Whether any group of torch.distributed's runs on NCCL."""
    if not torch.distributed.is_available():
        return False
    configs = torch.distributed.distributed_c10d._world.pg_backend_config
    return any("nccl" in config for config in list(configs.values()))


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def divided(values: torch.Tensor, divisor: int) -> torch.Tensor:
    """With the CPU's bits everywhere: given a plain number, CUDA multiplies by its reciprocal."""
    wide = values.to(torch.promote_types(values.dtype, torch.float32))
    return (wide / wide.new_full((1,), divisor)).to(values.dtype)


def multiplies_exactly(device: torch.device) -> bool:
    """Whether no setting, such as TF32 or Arm's fast math, can make products of fp32 coarser."""
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return device.type == "cpu" and is_x86 and not multiplies_bfloat16(device)


@functools.cache
def multiplies_bfloat16(device: torch.device) -> bool:
    """Whether the hardware does. Elsewhere torch emulates it, more slowly than fp32."""
    if device.type == "cuda":
        return torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.cpu._is_avx512_bf16_supported()


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward, have `callback` run at the end of the outermost one."""

    def at_end() -> None:
        # Re-entrant checkpointing runs a whole backward inside one node of the outer one.
        outer_node = torch._C._current_autograd_node()
        if outer_node is None:
            callback()
            return

        def in_outer_backward(*_: object) -> None:
            handle.remove()
            after_backward(callback)

        handle = outer_node.register_hook(in_outer_backward)

    torch.autograd.Variable._execution_engine.queue_callback(at_end)


def step_if(
    optimizer: torch.optim.Optimizer,
    closure: Callable[[], Any] | None,
    may_update: Callable[[], bool],
) -> Any:
    """Take a step with its hooks and closure, but update only if `may_update`, between them."""

    def step(optimizer: torch.optim.Optimizer, closure: Callable[[], Any] | None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if may_update():
            type(optimizer).step.__wrapped__(optimizer)  # type: ignore[attr-defined]
        return loss

    return torch.optim.Optimizer.profile_hook_step(step)(optimizer, closure)


def hook_gradient(parameter: torch.Tensor, hook: Callable[[torch.Tensor], None]) -> Any:
    """Have `hook` called whenever backward has finished the gradient, and return its handle."""
    # A frozen parameter takes no hook, but keeps one for when it is unfrozen.
    was_trainable = parameter.requires_grad
    parameter.requires_grad_(True)
    handle = parameter.register_post_accumulate_grad_hook(hook)
    # torch.utils.swap_tensors leaves the dict of hooks with the object, but not its connection.
    parameter._post_accumulate_grad_hooks = parameter._post_accumulate_grad_hooks
    parameter.requires_grad_(was_trainable)
    return handle


def after_load(optimizer: torch.optim.Optimizer, call: Callable[[], None]) -> None:
    """An optimizer that has not run torch's constructor, as a Lookahead, has no hooks."""
    if "_optimizer_load_state_dict_post_hooks" in vars(optimizer):
        optimizer.register_load_state_dict_post_hook(lambda _: call())


def note_step(optimizer: torch.optim.Optimizer) -> None:
    """Keep a learning-rate scheduler from warning that a skipped step never happened."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def is_sharded(parameter: torch.Tensor) -> bool:
    """Whether this is a DTensor, or belongs to FSDP."""
    marks = ("device_mesh", "_is_flat_param", "_fsdp_flattened")
    return any(getattr(parameter, mark, None) not in (None, False) for mark in marks)


def is_dtensor(tensor: object) -> bool:
    return hasattr(tensor, "_local_tensor")


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a DTensor, in its own memory. Any other tensor is whole here."""
    return getattr(tensor, "_local_tensor", tensor)


def holds_shards(thing: object) -> bool:
    """Whether this is a module or an optimizer of FSDP2's, even while its weights are gathered."""
    if isinstance(thing, torch.optim.Optimizer):
        return any(is_dtensor(p) for group in thing.param_groups for p in group["params"])
    modules = thing.modules() if isinstance(thing, torch.nn.Module) else ()
    return any(hasattr(type(module), "_get_fsdp_state") for module in modules)


def sharded_like(like: Any, shard: torch.Tensor) -> torch.Tensor:
    """This rank's `shard` as a part of a tensor like `like`. If that is plain, so is the result.

    `DTensor.from_local` would move a shard that is kept on the CPU to the mesh's GPU.
    """
    if not is_dtensor(like):
        return shard
    meta = like._spec.tensor_meta._replace(dtype=shard.dtype)
    spec = dataclasses.replace(like._spec, tensor_meta=meta)
    sharded: torch.Tensor = type(like)(shard.detach(), spec, requires_grad=False)
    return sharded


@contextlib.contextmanager
def saving_in_any_group() -> Iterator[None]:
    """Around `dcp.save`, which in torch 2.6 mistakes its group's first rank for the job's.

    It patches a private class there, since no argument of `dcp.save` sets that rank.
    """
    saver: Any = importlib.import_module("torch.distributed.checkpoint.state_dict_saver")
    if torch.__version__ >= "2.8":
        yield
        return
    stock = saver._DistWrapper

    def mended(group: Any, *args: Any) -> Any:
        wrapper = stock(group, *args)
        if group is not None and not hasattr(wrapper, "global_coordinator_rank"):
            first = torch.distributed.get_global_rank(group, wrapper.coordinator_rank)
            wrapper.coordinator_rank = first
        return wrapper

    with setting(saver, "_DistWrapper", mended):
        yield


def load_shards_alone(shards: dict[str, Any], reader: Any) -> None:
    """`dcp.load` without the other ranks, for which torch 2.6's has no keyword."""
    loader: Any = importlib.import_module("torch.distributed.checkpoint.state_dict_loader")
    has_keyword = "no_dist" in inspect.signature(loader.load).parameters
    load = loader.load if has_keyword else loader._load_state_dict
    load(shards, storage_reader=reader, no_dist=True)


def drop_gathered_weights() -> None:
    """After a forward with no backward, FSDP2 keeps a copy that would hide a change of shards."""
    from torch.distributed._composable_state import _module_state_mapping
    from torch.distributed.fsdp import FSDPModule

    for module in list(_module_state_mapping):
        if isinstance(module, FSDPModule):
            module.reshard()


def inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """What a sparse, nested or wrapping tensor is made of, with its values last. Else nothing."""
    if hasattr(tensor, "__tensor_flatten__") and not tensor.is_nested:
        parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for part in parts if isinstance(part, torch.Tensor)]
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return []


def replace_sparse(target: torch.Tensor, source: torch.Tensor) -> None:
    """`copy_` for any number of stored values. Aliases of `target` may keep the old ones."""
    if target.is_sparse:
        target.data = source
    else:
        target.resize_as_sparse_(source).copy_(source)


class Scaling:
    """The GradScaler whose `step` is calling an optimizer, and what it has found.

    Its scale must fall for another rank's overflow too, so it is taken from the stack: the
    `found_inf` that it hands over is a copy, and the `grad_scaler` keyword is deprecated.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self.has_overflowed = False  # The last answer, which needs no further read of the device.
        self._is_scaled = vars(optimizer)["grad_scale"] is not None
        # A fused optimizer that we go on to call would unscale by these a second time.
        vars(optimizer).update(grad_scale=None, found_inf=None)
        frame = inspect.currentframe()
        while frame and not isinstance(frame.f_locals.get("self"), torch.amp.GradScaler):
            frame = frame.f_back
        if frame is None:
            raise RuntimeError("the optimizer has a found_inf, but no GradScaler is calling it")
        self._scaler = frame.f_locals["self"]

    @classmethod
    @contextlib.contextmanager
    def of(cls, optimizer: torch.optim.Optimizer) -> Iterator[Scaling | None]:
        """Around a step. Gives None if no GradScaler is calling."""
        if vars(optimizer).get("found_inf") is None:
            yield None
            return
        try:
            yield cls(optimizer)
        except BaseException:
            # The scaler removes them only after a step that returns, and trips over them later.
            del vars(optimizer)["grad_scale"], vars(optimizer)["found_inf"]
            raise

    @property
    def scale(self) -> torch.Tensor:
        return self._scaler._scale  # type: ignore[no-any-return]

    def unscale(self) -> None:
        if self._is_scaled:
            self._is_scaled = False
            self._scaler.unscale_(self._optimizer)

    def overflowed(self) -> bool:
        found = self._scaler._found_inf_per_device(self._optimizer)
        self.has_overflowed = any(flag.item() for flag in found.values())
        return self.has_overflowed

    def allows_step(self) -> bool:
        """Unscale, and decide by this rank's gradients alone."""
        self.unscale()
        return not self.overflowed()

    def settle(self, overflowed: bool) -> None:
        """Give the scaler the job's answer, which a rank without gradients needs too."""
        self.has_overflowed, device = overflowed, self._scaler._scale.device
        found = self._scaler._found_inf_per_device(self._optimizer)
        found[device] = torch.full((), float(overflowed), device=device)


def frame_never_compiled(function: _Function) -> _Function:
    """As `never_compiled`, but what `function` calls is compiled if its caller is."""
    return cast(_Function, torch._disable_dynamo(function, False))  # type: ignore[attr-defined]


def count_groups() -> int:
    """How many of torch.distributed's this process is in."""
    return len(torch.distributed.distributed_c10d._world.pg_map)
