"""The FSDP2 of torch 2.6 runs only on GPUs. This lends the CPU what it asks of a device."""

import importlib

import torch
import torch.distributed as dist


def allow():
    if hasattr(torch.cpu.Stream, "record_event"):
        return
    importlib.import_module("torch.distributed.fsdp")  # It defines the operator below.

    stock_scatter, stock_split = dist.reduce_scatter_tensor, torch.ops.fsdp.split_with_sizes_copy

    def scatter(output, input, op=dist.ReduceOp.SUM, group=None):
        """That torch's gloo has no mean."""
        is_mean = op == dist.ReduceOp.AVG
        stock_scatter(output, input, dist.ReduceOp.SUM if is_mean else op, group)
        if is_mean:
            output.div_(dist.get_world_size(group))

    def split(*args, out, **kwargs):
        """Gathering weights again for backward must not count as a change to them."""
        stock_split(*args, out=[tensor.data for tensor in out], **kwargs)

    split.default = stock_split.default  # For the compiler's tables.
    dist.reduce_scatter_tensor, torch.ops.fsdp.split_with_sizes_copy = scatter, split
    torch.cpu.Stream.record_event = lambda _: torch.cpu.Event()
    torch.cpu.Stream.wait_event = lambda *_: None
