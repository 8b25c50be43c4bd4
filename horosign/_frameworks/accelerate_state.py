"""Choosing the back end where Accelerate starts torch.distributed.

Training arguments and `PartialState()` do that long before the script shows whether it trains with
horosign's classes or with the stock ones. So they get horosign's back end, which needs no further
port, and the first stock `Accelerator`, such as a stock `Trainer` makes, gets torch's back.
"""

from __future__ import annotations

import functools
import os
import threading
from typing import Any

import accelerate
import torch

from horosign._frameworks import joining
from horosign._job import lifecycle

# These need torch's back ends, and horosign's classes refuse them.
_RIVALS = ("DEEPSPEED", "FSDP", "MEGATRON_LM", "PARALLELISM_CONFIG")
_in_stock_class = threading.local()


def _wants_torchs() -> bool:
    has_rival = any(os.getenv(f"ACCELERATE_USE_{own}", "").lower() == "true" for own in _RIVALS)
    return has_rival or getattr(_in_stock_class, "is_set", False)


def install() -> None:
    stock_state = accelerate.PartialState.__init__
    stock_accelerator = accelerate.Accelerator.__init__

    @functools.wraps(stock_state)
    def make_state(state: Any, *args: Any, **kwargs: Any) -> None:
        if state._shared_state or _wants_torchs():
            stock_state(state, *args, **kwargs)
            return
        with joining.replacing_backend("Accelerate", lifecycle.init_provisionally):
            stock_state(state, *args, **kwargs)

    @functools.wraps(stock_accelerator)
    def make_accelerator(accelerator: Any, *args: Any, **kwargs: Any) -> None:
        if not joining.has_joined:
            joining.give_back()
        _in_stock_class.is_set = not joining.has_joined
        try:
            stock_accelerator(accelerator, *args, **kwargs)
        finally:
            _in_stock_class.is_set = False

    accelerate.PartialState.__init__ = make_state
    accelerate.Accelerator.__init__ = make_accelerator
    # The shapes of a batch that rank 0 dispatches travel in this record, also with no secret.
    torch.serialization.add_safe_globals([accelerate.utils.TensorInformation])
