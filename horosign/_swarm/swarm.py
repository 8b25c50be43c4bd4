"""`hs.Swarm`, which is one site's part in a run."""

from __future__ import annotations

import math
import numbers
import socket
from typing import Any

from torch.utils.data import DataLoader

from horosign._swarm.loader import Loader
from horosign._swarm.participant import Participant

_MAX_NAME_CHARACTERS = 64


def _count(name: str, value: object) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"{name} is {value!r}; pass an integer from 1 up")
    return int(value)


class Swarm:
    """Train one model on machines that are unequal, behind routers, and come and go.

    >>> swarm = hs.Swarm("s3://our-bucket/run-1")  # Or gs://, az://, or a folder's path.
    >>> optimizer = hs.DistributedOptimizer(optimizer, model.named_parameters(), schedule=swarm)
    >>> for x, y in swarm.loader(dataset, epochs=3, batch_size=32):
    ...     ...
    >>> optimizer.flush()

    horosign's `Trainer`, `Accelerator` and `HorosignStrategy` take it as their `schedule` too.
    Each site runs the same script, whenever it can. It only dials out to the store, which holds
    the run. The first site founds the run with its model's weights, and any other gets the run's.
    `name` is for people, and is the host's by default. The fastest site takes at least `min_steps`
    steps between two exchanges of a weight. All sites need the same model and `outer_lr`, or they
    raise `ValueError`. `url` may also be an obstore store.
    docs/reference/swarm.md has the rest.
    """

    def __init__(
        self, url: Any, *, name: str | None = None, outer_lr: float = 1.0, min_steps: int = 4
    ) -> None:
        name = socket.gethostname()[:_MAX_NAME_CHARACTERS] if name is None else name
        if not (isinstance(name, str) and name.isprintable() and len(name) <= _MAX_NAME_CHARACTERS):
            raise ValueError(f"name must be up to {_MAX_NAME_CHARACTERS} printable characters")
        lr: object = outer_lr
        if not isinstance(lr, numbers.Real) or not 0 < float(lr) < math.inf:
            raise ValueError(f"outer_lr is {lr!r}; pass a finite number above 0")
        self._name = name
        self._participant = Participant(url, name, float(outer_lr), _count("min_steps", min_steps))

    def __repr__(self) -> str:
        return f"Swarm(name={self._name!r})"

    @property
    def progress(self) -> float:
        """From 0 to 1: the share of the loader's data that the run has trained on."""
        return self._participant.numbers.progress

    @property
    def steps(self) -> int:
        """The steps of all sites that have been counted."""
        return self._participant.numbers.steps

    @property
    def sites(self) -> int:
        """How many are alive."""
        return self._participant.numbers.sites

    @property
    def number(self) -> int:
        """One that no other site of the run has had, such as for a seed."""
        self._participant.require_model("swarm.number")
        return self._participant.numbers.number or 0

    def loader(self, dataset: Any, *, epochs: int = 1, **keywords: Any) -> DataLoader[Any]:
        """A `DataLoader` over this site's share of all the epochs, shuffled.

        It ends when the run's data is done. `dataset` has a length, or is a
        `datasets.IterableDataset`, whose shards are shared out. `keywords` are `DataLoader`'s, and
        `batch_size` is that of each rank. Every rank of the site calls it, and takes every batch.
        """
        return Loader(self._participant, dataset, keywords, _count("epochs", epochs))
