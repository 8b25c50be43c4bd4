"""A site as each of its ranks sees it. Only the leading rank has the `Site` itself."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
from collections.abc import Callable, Iterator
from typing import Any

import torch

from horosign import _log
from horosign._collectives.objects import allgather_plain
from horosign._errors import HorosignError
from horosign._job import exits, lifecycle
from horosign._job.session import current
from horosign._job.settings import SECRET
from horosign._swarm.founding import Options
from horosign._swarm.model import Model
from horosign._swarm.signals import end_script, listener
from horosign._swarm.site import Numbers, Site
from horosign._swarm.store import Store
from horosign._swarm.waiting import Interrupted

_open: list[Participant] = []
os.register_at_fork(after_in_child=_open.clear)  # A child has not got their threads.


class Participant:
    def __init__(self, url: Any, name: str, outer_lr: float, min_steps: int) -> None:
        self._url, self._name, self._outer_lr, self._min_steps = url, name, outer_lr, min_steps
        self.model: Model | None = None
        self.site: Site | None = None
        self.numbers, self.run_id = Numbers(), ""
        self.has_left = False  # It joins again if the script trains on, unless it is closed.
        self.has_loader = False  # Whether the script has begun to take batches from one.
        self._is_closed = self._hears_signals = False
        self._is_lent = False  # Whether a framework has the shared weights in the model.
        self._sample: list[torch.Tensor] = []  # Of the weights, as the site has last left them.

    def __deepcopy__(self, _memo: object) -> Participant:
        """A copy of a module that holds it, as for an average of the weights, is no other site."""
        return self

    def require_model(self, call: str) -> Model:
        if self.model is None:
            raise ValueError(
                f"{call} is not available until this site has joined the run; call "
                "DistributedOptimizer(..., schedule=swarm) first"
            )
        return self.model

    def start(self, model: Model, raises_on_nonfinite: bool) -> None:
        """Found or join the run. Every rank calls it."""
        settings, secret = current().settings, os.environ.get(SECRET, "").strip()
        limits = settings.swarm_patience_seconds, settings.timeout_seconds, raises_on_nonfinite
        options = Options(self._name, self._outer_lr, self._min_steps, secret, *limits)

        def start() -> list[Any]:
            self.site = site = Site(model, Store(self._url, bool(secret)), options)
            site.attempt(site.start, lambda: None)
            return [site.run.id, *site.numbers()]

        self.close("it has started again")
        try:
            self.run_id, *numbers = model.together(start)
        except BaseException:
            self.close("it could not start")
            raise
        self.numbers, self.model = Numbers(*numbers), model
        self._is_closed = self.has_left = self.has_loader = False
        _open.append(self)
        # Several ranks must first agree on a signal, which they do after a step.
        self._hears_signals = listener.listen(_stop_for_signal if model.ranks == 1 else None)
        if self.site is not None and self._hears_signals:
            self.site.interrupt_waits_if(listener.ends_wait)

    def _holding_signals(self) -> contextlib.AbstractContextManager[None]:
        return listener.holding() if self._hears_signals else contextlib.nullcontext()

    def _on_leader(self, work: Callable[[Site], Any]) -> tuple[Any, int]:
        """Every rank calls it, and gets the result and any signal that the leader has had."""
        model = self.require_model("this")
        if self._is_closed:
            raise HorosignError("this site has left its run; start the script again to rejoin it")
        self.take_back()
        if model.shows_shared:
            raise ValueError("this cannot be done inside shared_weights(); leave that block first")

        def lead() -> list[Any]:
            site, result = self.site, None
            assert site is not None
            with contextlib.suppress(Interrupted):
                result = work(site)
            heard = listener.heard if self._hears_signals else 0
            return [result, heard, site.has_left, *site.numbers()]

        result, heard, self.has_left, *numbers = model.together(lead)
        self.numbers, self._sample = Numbers(*numbers), model.sample()
        return result, heard

    def lead(self, work: Callable[[Site], Any], repeats: bool = True) -> Any:
        """Every rank calls it. If the site restarts, `work` is done again only if it `repeats`."""

        def attempt(site: Site) -> Any:
            return site.attempt(lambda: work(site), lambda: work(site) if repeats else None)

        return self._acting_on_signals(attempt)

    def _acting_on_signals(self, work: Callable[[Site], Any]) -> Any:
        with self._holding_signals():
            result, heard = self._on_leader(work)
            if heard:
                listener.heard = heard
                _stop_for_signal()
        return result

    def before_step(self) -> None:
        listener.is_in_step |= self._hears_signals

    def after_step(self) -> None:
        with self._holding_signals():
            if self._hears_signals:
                listener.is_in_step = False
                if self.require_model("step()").ranks > 1:
                    heard = max(allgather_plain(listener.heard, "the check for signals"))
                    listener.heard = listener.heard or heard
            self.lead(Site.stepped, repeats=False)

    def flush(self) -> None:
        if not self.has_left or self._is_closed:
            self.show_own()
            self.lead(Site.flush)

    def leave(self, *, is_urgent: bool = False) -> None:
        """Every rank calls it. Unless it `is_urgent`, it flushes first."""
        if self.model is not None and not (self.has_left or self._is_closed):
            reason = "the run had finished" if self.numbers.progress == 1 else "it stopped training"
            listener.left_to_framework = 0
            self.show_own()
            self._acting_on_signals(lambda site: site.leave(reason, is_urgent))

    @contextlib.contextmanager
    def shared_weights(self) -> Iterator[None]:
        model = self.require_model("shared_weights()")
        if model.shows_shared:
            yield
            return
        with self._holding_signals():
            model.show_shared()
        try:
            yield
        finally:
            self.show_own()

    def show_own(self) -> None:
        with self._holding_signals():
            self._is_lent = False
            self.require_model("this").show_own()

    def lend_shared_weights(self) -> None:
        """Until training goes on. Weights that the script has swapped in stay. No rank waits."""
        model = self.model
        if model is None or model.shows_shared or self.has_left:
            return
        if all(map(torch.equal, self._sample, model.sample())):
            with self._holding_signals():
                model.show_shared()
                self._is_lent = True

    def take_back(self) -> None:
        if self._is_lent:
            self.show_own()

    def close(self, reason: str) -> None:
        site, self.site, self._is_closed = self.site, None, True
        if self in _open:
            _open.remove(self)
        if self._hears_signals and not any(own._hears_signals for own in _open):
            listener.stop_listening()
        if site is not None:
            site.close(reason)


def _stop_for_signal() -> None:
    """Every rank calls it."""
    number = listener.heard
    reason = "it got Ctrl-C" if number == signal.SIGINT else "it got SIGTERM"
    with listener.holding():
        try:
            for swarm in [own for own in _open if own._hears_signals]:
                swarm.show_own()
                swarm._on_leader(lambda site: site.leave(reason, is_urgent=True))
        finally:
            listener.forget()
    end_script(number)


def _leave_all() -> None:
    while _open:
        swarm = _open[-1]
        if exits.is_failing():
            swarm.close("its script failed")
        elif swarm.site is not None and swarm.site.has_uncounted_steps:
            swarm.close("its script ended without a flush")
            _log.warn_once(
                "this site has left without optimizer.flush(), so its model does not hold the "
                "run's weights, and the data of its last steps will be trained on again",
                _log.THIS_RANK,
            )
        else:
            swarm.close("its script ended")


lifecycle.before_shutdown.append(_leave_all)
atexit.register(_leave_all)
