"""Which tensors of three dimensions or more are stacks of matrices, and which are kernels."""

import gc
from collections.abc import Sequence

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from horosign.optim._matrices import CONVOLUTIONS

_WIDEST_KERNEL = 31


def _looks_like_kernel(shape: torch.Size) -> bool:
    """A depthwise one, or one of the usual widths. An expert's sides are long, or even."""
    if len(shape) > 3:  # A patch embedding's is wide, but square and has many outputs.
        return min(shape[-2:]) <= _WIDEST_KERNEL or shape[-2] == shape[-1] < shape[0]
    outputs, inputs, width = shape
    return inputs == 1 or (width <= min(outputs, _WIDEST_KERNEL) and (width % 2 == 1 or width == 2))


def _holds_experts(layer: nn.Module) -> bool:
    """Such layers have no common base. Those of experts that convolve hold kernels."""
    words = " ".join([type(layer).__name__, *vars(layer)]).lower()
    return "expert" in words and "conv" not in words and "kernel_size" not in words


def _stacks_by_layer() -> dict[int, bool]:
    """Whether a parameter is a stack, by its id, wherever its layer tells.

    It scans the heap, since an optimizer gets bare parameters, which do not know their layer.
    """
    layers = [thing for thing in gc.get_objects() if issubclass(type(thing), nn.Module)]
    experts: dict[int, bool] = {}
    kernels: dict[int, bool] = {}
    # One whose constructor has raised may linger without its attributes.
    for layer in (own for own in layers if "_modules" in vars(own)):
        if isinstance(layer, CONVOLUTIONS):  # With those of a parametrization, as for weight_norm.
            kernels |= dict.fromkeys(map(id, layer.parameters()), False)
        elif _holds_experts(layer):
            experts |= dict.fromkeys(map(id, layer.parameters(recurse=False)), True)
    return experts | kernels


def places_of_stacks(parameters: Sequence[torch.Tensor]) -> list[int]:
    found = {n: own for n, own in enumerate(parameters) if not is_lazy(own) and own.dim() > 2}
    known = _stacks_by_layer() if found else {}
    return [n for n, own in found.items() if known.get(id(own), not _looks_like_kernel(own.shape))]
