"""Choosing the back end where Accelerate starts torch.distributed.

Training arguments and `PartialState()` do that long before the script shows whether it trains with
horosign's classes or with the stock ones. So they get horosign's back end, which needs no further
port, and the first stock `Accelerator`, such as a stock `Trainer` makes, gets torch's back.
"""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Mapping
from typing import Any

import accelerate
import torch

from horosign._frameworks import startup
from horosign._job import lifecycle

# These need torch's back ends, and horosign's classes refuse them. Each is asked for by an argument
# of the constructor, or by a variable of `accelerate launch`.
_UNSUPPORTED = {
    "DeepSpeed": (("deepspeed_plugin", "deepspeed_plugins"), "ACCELERATE_USE_DEEPSPEED"),
    "FSDP": (("fsdp_plugin",), "ACCELERATE_USE_FSDP"),
    "Megatron-LM": (("megatron_lm_plugin",), "ACCELERATE_USE_MEGATRON_LM"),
    "tensor or context parallelism": (
        ("parallelism_config", "torch_tp_plugin"),
        "ACCELERATE_USE_PARALLELISM_CONFIG",
    ),
}
_in_stock_class = threading.local()


def _unsupported(arguments: Mapping[str, object]) -> str | None:
    for feature, (names, variable) in _UNSUPPORTED.items():
        if any(map(arguments.get, names)) or os.getenv(variable, "").lower() == "true":
            return feature
    return None


def require_supported(arguments: Mapping[str, object]) -> None:
    if feature := _unsupported(arguments):
        raise ValueError(
            f"the framework's {feature} sends gradients itself, and in full, so horosign cannot "
            "work with it; turn it off, or use the stock class. To save memory, try a PEFT "
            "adapter, activation checkpointing, or accumulation with a smaller batch"
        )


def install() -> None:
    stock_state = accelerate.PartialState.__init__
    stock_accelerator = accelerate.Accelerator.__init__

    @functools.wraps(stock_state)
    def make_state(state: Any, *args: Any, **kwargs: Any) -> None:
        if state._shared_state or _unsupported({}) or getattr(_in_stock_class, "is_set", False):
            stock_state(state, *args, **kwargs)
            return
        with startup.replacing_backend("Accelerate", lifecycle.init_provisionally):
            stock_state(state, *args, **kwargs)

    @functools.wraps(stock_accelerator)
    def make_accelerator(accelerator: Any, *args: Any, **kwargs: Any) -> None:
        if not startup.has_joined:
            startup.give_back()
        _in_stock_class.is_set = not startup.has_joined
        try:
            stock_accelerator(accelerator, *args, **kwargs)
        finally:
            _in_stock_class.is_set = False

    # Accelerate has no hook for this, and the script makes these objects with its own arguments.
    accelerate.PartialState.__init__ = make_state
    accelerate.Accelerator.__init__ = make_accelerator
    # The shapes of a batch that rank 0 dispatches travel in this record, also with no secret.
    torch.serialization.add_safe_globals([accelerate.utils.TensorInformation])
