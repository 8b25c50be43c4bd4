"""Narrower numbers on the wire, for dense reductions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

import torch


class Compressor(Protocol):
    def compress(self, tensor: torch.Tensor) -> tuple[torch.Tensor, Any]: ...

    def decompress(self, tensor: torch.Tensor, ctx: Any) -> torch.Tensor: ...


@dataclass(frozen=True)
class Conversion:
    """Sends floats as `dtype`, or as they are if that is None. Integers are left alone."""

    dtype: torch.dtype | None

    def compress(self, tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
        if self.dtype is None:
            return tensor, None
        return tensor.to(self.dtype) if tensor.is_floating_point() else tensor, tensor.dtype

    def decompress(self, tensor: torch.Tensor, ctx: Any) -> torch.Tensor:
        return tensor if ctx is None else tensor.to(ctx)


class Compression:
    """The values of a `compression` argument. Any object with their two methods serves too."""

    none: Compressor = Conversion(None)
    fp16: Compressor = Conversion(torch.float16)
    bf16: Compressor = Conversion(torch.bfloat16)
