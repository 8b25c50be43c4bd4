"""`hs.Swarm`, which is one site's part in a run, on every rank of that site."""

from __future__ import annotations

import atexit
import contextlib
import math
import numbers
import os
import socket
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from horosign import _log
from horosign._errors import HorosignError
from horosign._job import exits, lifecycle
from horosign._job.session import current
from horosign._job.settings import SECRET
from horosign._swarm.founding import Options
from horosign._swarm.loader import Loader
from horosign._swarm.model import Model
from horosign._swarm.site import Numbers, Site
from horosign._swarm.store import Store

_MAX_NAME_CHARACTERS = 64
_open: list[Swarm] = []
os.register_at_fork(after_in_child=_open.clear)  # A child has not got their threads.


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

    Each site runs the same script, whenever it can. It only dials out to the store, which holds
    the run. The first site founds the run with its model's weights, and any other gets the run's.
    `name` is for people, and is the host's by default. The fastest site takes at least `min_steps`
    steps between two exchanges of a weight. All sites need the same model and `outer_lr`, or they
    raise `ValueError`. `url` may also be an obstore store. docs/swarm.md has the rest.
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
        self._url, self._name, self._outer_lr = url, name, float(outer_lr)
        self._min_steps = _count("min_steps", min_steps)
        self._model: Model | None = None
        self._site: Site | None = None  # On the leading rank.
        self._numbers, self._has_left = Numbers(), False

    def __repr__(self) -> str:
        return f"Swarm(name={self._name!r})"

    @property
    def progress(self) -> float:
        """From 0 to 1: the share of the loader's data that the run has trained on."""
        return self._numbers.progress

    @property
    def steps(self) -> int:
        """The steps of all sites that have been counted."""
        return self._numbers.steps

    @property
    def sites(self) -> int:
        """How many are alive."""
        return self._numbers.sites

    @property
    def number(self) -> int:
        """One that no other site of the run has had, such as for a seed."""
        self._require_model("swarm.number")
        return self._numbers.number or 0

    def loader(self, dataset: Any, *, epochs: int = 1, **keywords: Any) -> DataLoader[Any]:
        """A `DataLoader` over this site's share of all the epochs, shuffled.

        It ends when the run's data is done. `dataset` has a length, or is a
        `datasets.IterableDataset`, whose shards are shared out. `keywords` are `DataLoader`'s, and
        `batch_size` is that of each rank. Every rank of the site calls it, and takes every batch.
        """
        self._require_model("swarm.loader()")
        return Loader(self._lead, dataset, _count("epochs", epochs), keywords)

    def _require_model(self, call: str) -> Model:
        if self._model is None:
            raise ValueError(
                f"{call} needs the run; call DistributedOptimizer(..., schedule=swarm) first"
            )
        return self._model

    def _start(self, model: Model, raises_on_nonfinite: bool) -> None:
        """Found or join the run. Every rank calls it."""
        settings, secret = current().settings, os.environ.get(SECRET, "").strip()
        limits = settings.swarm_patience_seconds, settings.timeout_seconds, raises_on_nonfinite
        options = Options(self._name, self._outer_lr, self._min_steps, secret, *limits)

        def start() -> Numbers:
            self._site = site = Site(model, Store(self._url, bool(secret)), options)
            site.attempt(site.start, lambda: None)
            return site.numbers()

        try:
            self._numbers = Numbers(*model.together(lambda: list(start())))
        except BaseException:
            self._close("it could not start")
            raise
        self._model, self._has_left = model, False
        _open.append(self)

    def _lead(self, work: Callable[[Site], Any], repeats: bool = True) -> Any:
        """Every rank calls it. If the site restarts, `work` is done again only if it `repeats`."""
        model = self._require_model("this")
        if self._has_left:
            raise HorosignError("this site has left its run; start the script again to rejoin it")
        if model.shows_shared:
            raise ValueError("this cannot be done inside shared_weights(); leave that block first")

        def lead() -> list[Any]:
            site = self._site
            assert site is not None
            result = site.attempt(lambda: work(site), lambda: work(site) if repeats else None)
            return [result, list(site.numbers())]

        result, found = model.together(lead)
        self._numbers = Numbers(*found)
        return result

    @contextlib.contextmanager
    def _shared_weights(self) -> Iterator[None]:
        model = self._require_model("shared_weights()")
        if model.shows_shared:
            yield
            return
        model.show_shared()
        try:
            yield
        finally:
            model.show_own()

    def _close(self, reason: str) -> None:
        site, self._site, self._has_left = self._site, None, True
        if site is not None:
            site.close(reason)


def _leave_all() -> None:
    while _open:
        swarm = _open.pop()
        if exits.is_failing():
            swarm._close("its script failed")
        elif swarm._site is not None and swarm._site.has_uncounted_steps:
            swarm._close("its script ended without a flush")
            _log.warn_once(
                "this site has left without optimizer.flush(), so its model does not hold the "
                "run's weights, and the data of its last steps will be trained on again",
                _log.THIS_RANK,
            )
        else:
            swarm._close("its script ended")


lifecycle.before_shutdown.append(_leave_all)
atexit.register(_leave_all)
