"""A call before torch clips or unscales gradients, for which it has no hook.

A backward cannot know that it is the last of a short accumulation, and in `step()` the gradients
have been clipped already. So torch's functions are wrapped, as the only way.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

Before = Callable[[Sequence[torch.Tensor]], None]


def _wrap_clip(function: Any, before: Before) -> None:
    """Inside torch's own decorator, since a script may have imported the function by name."""
    stock = inspect.unwrap(function)

    def clip(parameters: Any, *args: Any, **kwargs: Any) -> Any:
        listed = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        before(listed)
        return stock(listed or parameters, *args, **kwargs)  # It warns of an empty generator.

    decorator = inspect.unwrap(function, stop=lambda own: vars(own).get("__wrapped__") is stock)
    for cell in getattr(decorator, "__closure__", None) or ():
        if cell.cell_contents is stock:
            cell.cell_contents = clip


@functools.cache
def watch(before: Before) -> None:
    """`before` is given the parameters."""
    stock = torch.amp.GradScaler.unscale_
    _wrap_clip(torch.nn.utils.clip_grad_norm_, before)
    _wrap_clip(torch.nn.utils.clip_grad_value_, before)

    @functools.wraps(stock)
    def unscale_(self: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> None:
        if self.is_enabled():
            before([own for group in optimizer.param_groups for own in group["params"]])
        stock(self, optimizer)

    torch.amp.GradScaler.unscale_ = unscale_  # type: ignore[method-assign]
