"""A call before and after each outermost `backward()`, for which torch has no hook.

A parameter's own hooks cannot stand in: a swap of tensors takes them away, and a backward that
reaches no parameter runs none. So `torch.autograd.backward` is wrapped, as the only way.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from horosign import _torch


@functools.cache
def watch(before: Callable[[], None], after: Callable[[Any], None]) -> None:
    """`after` is given the backward's roots, or None if it was asked for some `inputs` alone."""
    stock = torch.autograd.backward

    @functools.wraps(stock)
    @_torch.frame_never_compiled
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
        if _torch.backward_id() != -1:  # As under re-entrant checkpointing.
            return stock(tensors, *args, **kwargs)
        before()
        stock(tensors, *args, **kwargs)
        after(tensors if kwargs.get("inputs") is None else None)

    torch.autograd.backward = backward


def is_stand_in(loss: object) -> bool:
    """Whether it is what a script takes for the loss of an empty batch, and so trains nothing.

    Any other backward may be one rank's own business, as for a probe or a saliency map.
    """
    if isinstance(loss, tuple | list):
        return all(map(is_stand_in, loss))
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or loss.is_meta:
        return False
    if loss.grad_fn is None:
        return True
    nodes, seen = [loss.grad_fn], set[object]()
    while nodes:
        if isinstance(getattr(node := nodes.pop(), "variable", None), torch.nn.Parameter):
            return False
        found = {own for own, _ in node.next_functions if own is not None} - seen
        seen |= found
        nodes += found
    return not loss.detach().nan_to_num()  # The mean of nothing is a NaN.
