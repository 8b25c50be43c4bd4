"""What torch does on a GPU and not on the CPU, for tests that have none."""

import contextlib
import sys
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


class DividingAsCuda(TorchDispatchMode):
    """CUDA divides by a number on the host by multiplying with its reciprocal."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (aten.div.Tensor, aten.div.Scalar) and args[0].is_floating_point():
            values, divisor = args
            if not torch.is_tensor(divisor) or (divisor.is_cpu and divisor.dim() == 0):
                wide = torch.promote_types(values.dtype, torch.float32)
                return (values.to(wide) * (1 / torch.tensor(float(divisor), dtype=wide))).to(values)
        return func(*args, **(kwargs or {}))


class HostReads(TorchFunctionMode):
    """Lists horosign's calls that, on a GPU, would make the host wait for the device."""

    NAMES = ("item", "tolist", "cpu", "equal", "nonzero", "__bool__", "__int__", "__float__")

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        caller = sys._getframe(1)
        module = caller.f_globals["__name__"]
        if getattr(func, "__name__", "") in self.NAMES and module.startswith("horosign"):
            self.calls.append(f"{func.__name__} in {module}:{caller.f_lineno}")
        return func(*args, **(kwargs or {}))


class _ReadableMeta(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.__name__.startswith("_fused_"):
            return None
        if func is aten._local_scalar_dense.default and args[0].is_meta:
            return False if args[0].dtype is torch.bool else 0.5
        if func is aten._to_copy.default and args[0].is_meta:
            return torch.ones_like(args[0], dtype=kwargs.get("dtype"), device=kwargs.get("device"))
        return func(*args, **kwargs)


@contextlib.contextmanager
def other_than_the_cpu(device):
    """Gives `device` if that is a GPU. Else "meta", whose tensors then read as made-up values."""
    if device != "cpu":
        yield device
        return
    with contextlib.ExitStack() as stack:
        for module in [m for name, m in sys.modules.items() if name.startswith("torch.optim.")]:
            for name in vars(module).keys() & {
                "_get_capturable_supported_devices",
                "_get_fused_kernels_supported_devices",
            }:
                stack.enter_context(mock.patch.object(module, name, lambda **_: ["cuda", "meta"]))
        stack.enter_context(_ReadableMeta())
        yield "meta"
