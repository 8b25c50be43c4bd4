"""Batch normalization over the batches of all ranks together."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from horosign import _torch
from horosign._collectives import requests
from horosign._collectives.options import Sum
from horosign._job.process_sets import global_process_set
from horosign._job.session import Label

_STATISTICS = Label("the statistics of a SyncBatchNorm", counted=True)
_GRADIENT_SUMS = Label("the backward of a SyncBatchNorm", counted=True)


def _all_but_channels(batch: torch.Tensor) -> list[int]:
    return [0, *range(2, batch.dim())]


def _joint_statistics(batch: torch.Tensor) -> tuple[int, torch.Tensor, torch.Tensor]:
    """The number of values in a channel on all ranks, and each channel's mean and variance."""
    real = torch.promote_types(batch.dtype, torch.float32)
    own = batch.new_zeros(1, 3, batch.shape[1], dtype=torch.float64)
    if batch.numel():
        own[0, 0] = batch.numel() // batch.shape[1]
        own[0, 1], own[0, 2] = torch.var_mean(
            batch.to(real), _all_but_channels(batch), correction=0
        )
    (gathered,) = requests.allgather([own], _STATISTICS, global_process_set, wake=False).wait()
    counts, variances, means = gathered.tensor.unbind(1)
    count = int(counts[:, 0].sum())
    if count < 2:
        raise ValueError(
            f"SyncBatchNorm got {count} values for each channel on all ranks together; it needs at "
            "least 2, so use a larger batch"
        )
    # From each rank's own mean and variance, as sums of squares would cancel under a large mean.
    mean = _torch.divided((counts * means).sum(0), count)
    variance = _torch.divided((counts * (variances + (means - mean) ** 2)).sum(0), count)
    return count, mean.to(real), variance.to(real)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        batch: torch.Tensor,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        mean: torch.Tensor,
        variance: torch.Tensor,
        count: int,
        eps: float,
    ) -> torch.Tensor:
        weight, bias = (None if p is None else p.to(mean.dtype) for p in (weight, bias))
        ctx.save_for_backward(batch, weight, mean, (variance + eps).rsqrt())
        ctx.count = count
        return torch.nn.functional.batch_norm(batch, mean, variance, weight, bias, eps=eps)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        batch, weight, mean, inverse_std = ctx.saved_tensors
        per_channel = (-1, *[1] * (batch.dim() - 2))
        dims = _all_but_channels(batch)
        gradient = gradient.to(mean.dtype)
        normalized = (batch - mean.view(per_channel)).mul_(inverse_std.view(per_channel))
        own = torch.stack([(gradient * normalized).sum(dims), gradient.sum(dims)])
        of_batch = None
        if ctx.needs_input_grad[0]:
            how = requests.Reduce(Sum, postscale=1 / ctx.count)
            pending = requests.allreduce([own], how, _GRADIENT_SUMS, global_process_set, wake=False)
            slope, offset = (row.view(per_channel) for row in pending.wait()[0])
            scale = inverse_std if weight is None else inverse_std * weight
            of_batch = normalized.mul_(-slope).add_(gradient).sub_(offset)
            of_batch.mul_(scale.view(per_channel))
        of_weight, of_bias = (own[i] if ctx.needs_input_grad[1 + i] else None for i in range(2))
        return of_batch, of_weight, of_bias, None, None, None, None


class SyncBatchNorm(_BatchNorm):
    """Batch normalization as if all ranks' batches, even or not, were one.

    >>> layer = hs.SyncBatchNorm(64)         # in place of BatchNorm1d, 2d or 3d

    Every rank must run the same layers in the same order, forward and backward. The gradients of
    weight and bias stay local, like any parameter's. With running statistics, `eval()` mode sends
    nothing.
    """

    def _check_input_dim(self, input: torch.Tensor) -> None:
        if input.dim() < 2 or input.shape[1] != self.num_features:
            raise ValueError(
                f"SyncBatchNorm got an input of shape {list(input.shape)}; it needs at least 2 "
                f"dimensions, the second of size {self.num_features}"
            )

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not self.training and self.running_mean is not None:
            return super().forward(input)
        self._check_input_dim(input)
        count, mean, variance = _joint_statistics(input.detach())
        if self.training and self.track_running_stats:
            self._track(mean, variance * (count / (count - 1)))
        output: torch.Tensor = _Normalize.apply(  # type: ignore[no-untyped-call]
            input, self.weight, self.bias, mean, variance, count, self.eps
        )
        return output

    def _track(self, mean: torch.Tensor, unbiased_variance: torch.Tensor) -> None:
        if self.num_batches_tracked is None:
            return
        self.num_batches_tracked.add_(1)
        share = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        for running, new in ((self.running_mean, mean), (self.running_var, unbiased_variance)):
            if running is not None:
                # Not counted as a change, as in torch: an earlier eval() pass may have saved it.
                running.data.copy_(running.to(new.dtype).lerp(new, share))
