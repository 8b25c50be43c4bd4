"""Muon's direction (Jordan et al., 2024), and which weights of a module take it."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from horosign import _torch
from horosign.optim import _shards
from horosign.optim._parameters import Entry, Gradients, Groups

# Five iterations of this odd polynomial take every singular value that is not tiny to about 1.
_ITERATIONS, _LINEAR, _CUBIC, _QUINTIC = 5, 3.4445, -4.7750, 2.0315
_LEAST_NORM = 1e-7

_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, *_TRANSPOSED)
_LAYERS = (nn.Linear, nn.MultiheadAttention, *CONVOLUTIONS)


def _factor(gram: torch.Tensor, iterations: int) -> torch.Tensor:
    """What so many iterations multiply a matrix by, found with no product along its longer side.

    Errors in `gram` grow twelvefold in each iteration, which only fp32 can bear.
    """
    first = torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
    first.diagonal(dim1=1, dim2=2).add_(_LINEAR)
    return first if iterations == 1 else _factor(first @ gram @ first, iterations - 1) @ first


def _orthogonalised(stack: torch.Tensor) -> torch.Tensor:
    """By Newton-Schulz, with the Gram matrices of the shorter side. It overwrites `stack`."""
    x = stack.div_(torch.linalg.matrix_norm(stack, keepdim=True).clamp_(min=_LEAST_NORM))
    if x.dtype is torch.float32 and _torch.multiplies_bfloat16(x.device):
        x = x.bfloat16()
    short, long = sorted(x.shape[1:])
    is_wide = x.shape[1] == short
    with torch.autocast(x.device.type, enabled=False):
        if 2 * long > 3 * short and _torch.multiplies_exactly(x.device):
            return (
                _factor(x @ x.mT, _ITERATIONS) @ x
                if is_wide
                else x @ _factor(x.mT @ x, _ITERATIONS)
            )
        for _ in range(_ITERATIONS):
            gram = x @ x.mT if is_wide else x.mT @ x
            factor = torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
            x = torch.baddbmm(x, *((factor, x) if is_wide else (x, factor)), beta=_LINEAR)
    return x.to(stack.dtype)


@torch.no_grad()
def directions(
    entries: Sequence[Entry], gradients: Gradients, momenta: Sequence[torch.Tensor], groups: Groups
) -> list[torch.Tensor]:
    """For entries of one `matrix`, from their momenta as they were before these gradients.

    The ranks that hold the shards of a matrix call it together, and each orthogonalises it whole.
    """
    shape = entries[0].matrix
    assert shape is not None
    stack = momenta[0].new_empty(len(entries), *shape)
    for entry, gradient, momentum, matrix in zip(entries, gradients, momenta, stack, strict=True):
        kept = float(groups[entry.group]["momentum"]) ** 2  # Nesterov's look ahead decays it twice.
        own = momentum.new_empty(entry.shape) if entry.is_shard else matrix.view(entry.shape)
        if gradient is None:
            torch.mul(momentum, kept, out=own)
        else:
            torch.lerp(momentum, gradient.to(momentum.dtype), 1 - kept, out=own)
        if entry.is_shard:
            matrix.copy_(_shards.whole(_torch.sharded_like(entry.parameter, own)).reshape(shape))
    found = _orthogonalised(stack.flatten(0, 1)).view(stack.shape)
    return [
        _shards.own_shard(entry.parameter, matrix.view(entry.parameter.shape)).mul_(
            float(groups[entry.group]["gain"]) * math.sqrt(max(shape.rows, shape.columns))
        )
        for entry, matrix in zip(entries, found, strict=True)
    ]


def split(groups: Groups, module: nn.Module) -> list[dict[str, Any]]:
    """Each group as two: the weights of the module's hidden layers, and then the rest."""
    hidden = _hidden_weights(module)
    return [
        {**group, "params": params, "muon": muon}
        for group in groups
        for muon in (True, False)
        if (params := [own for own in group["params"] if (own in hidden) == muon])
    ]


def _hidden_weights(module: nn.Module) -> set[nn.Parameter]:
    layers = [m for m in module.modules() if isinstance(m, _LAYERS) or _is_conv1d(m)]
    output = getattr(module, "get_output_embeddings", lambda: None)()
    of_output = set(map(id, layers[-1:] if output is None else output.modules()))
    layers = [layer for layer in layers if id(layer) not in of_output]
    holders = Counter(p for part in module.modules() for p in part.parameters(recurse=False))
    return {
        parameter
        for layer in layers
        for name, parameter in layer.named_parameters(recurse=False)
        if name.endswith("weight") and holders[parameter] == 1
    }


def _is_conv1d(module: nn.Module) -> bool:
    """The linear layer of transformers' GPT-2, known by name so as not to import that."""
    return any(kind.__name__ == "Conv1D" for kind in type(module).__mro__)
