"""Which tensors of three dimensions are stacks of matrices, and which are a Conv1d's kernels."""

import gc
from collections.abc import Sequence

import torch
from torch import nn
from torch.nn.parameter import is_lazy

_WIDEST_KERNEL = 31


def _looks_like_kernel(shape: torch.Size) -> bool:
    """A depthwise one, or one of the usual widths. An expert's sides are long, or even."""
    outputs, inputs, width = shape
    return inputs == 1 or (width <= min(outputs, _WIDEST_KERNEL) and (width % 2 == 1 or width == 2))


def _kernels() -> set[int]:
    """It scans the heap, since an optimizer gets bare parameters, which do not know their layer."""
    kinds = nn.Conv1d, nn.ConvTranspose1d
    layers = [thing for thing in gc.get_objects() if issubclass(type(thing), kinds)]
    # One whose constructor has raised may linger without its attributes.
    return {id(own) for layer in layers if vars(layer) for own in layer.parameters()}


def places_of_stacks(parameters: Sequence[torch.Tensor]) -> list[int]:
    places = [
        place
        for place, parameter in enumerate(parameters)
        if not is_lazy(parameter)
        and parameter.dim() == 3
        and not _looks_like_kernel(parameter.shape)
    ]
    kernels = _kernels() if places else set()
    return [place for place in places if id(parameters[place]) not in kernels]
