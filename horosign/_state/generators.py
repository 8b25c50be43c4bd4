"""The state of the global random generators, as values that a checkpoint can hold."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from horosign._state.trees import map_leaves


def random_state() -> dict[str, Any]:
    def plain(_: str, leaf: object) -> object:
        return leaf.tolist() if isinstance(leaf, np.ndarray | np.generic) else leaf

    return {
        "python": random.getstate(),
        "numpy": map_leaves(np.random.get_state(legacy=False), plain),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
    }


def set_random_state(state: Mapping[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])
