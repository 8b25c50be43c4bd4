"""The schedule of `hs.Swarm`: the optimizer steps alone, and horosign/_swarm does the rest."""

import contextlib
from collections.abc import Mapping
from typing import Any

from horosign._swarm.model import Model
from horosign._swarm.site import Site
from horosign._swarm.swarm import Swarm
from horosign._torch import Scaling
from horosign._training.common.replica import Replica
from horosign._training.schedules.base import Schedule
from horosign.optim._parameters import Entry


class SwarmSchedule(Schedule):
    moves_weights, steps_alone = False, True

    def __init__(self, replica: Replica, swarm: Swarm) -> None:
        super().__init__(replica)
        if swarm._model is not None:
            raise ValueError("a Swarm serves one optimizer; give that one all parameter groups")
        if not replica.names:
            raise ValueError(
                "the sites of hs.Swarm know each other's weights and buffers by name; pass "
                "named_parameters=model.named_parameters()"
            )
        replica.refresh()
        self._swarm, self._entries, self._trained = swarm, replica.entries, self._trainable()
        self._has_stepped = False
        if not self._trained or replica.parameters.has_lazy:
            raise ValueError(
                "hs.Swarm needs the trainable parameters, with their shapes, when the optimizer is "
                "wrapped; unfreeze some, or run a forward pass first if a module is lazy"
            )
        # By name, so that sites may group the parameters as their own optimizers need.
        in_order = sorted(self._trained, key=lambda entry: entry.name)
        self._model = Model(replica.optimizer, in_order, replica.names)
        swarm._start(self._model, raises_on_nonfinite=replica.options.on_nonfinite == "raise")

    def _trainable(self) -> list[Entry]:
        return [entry for entry in self.replica.entries if entry.parameter.requires_grad]

    def mode(self) -> str:
        return ""  # The site has said what it does when it joined.

    def reset(self) -> None: ...

    def after_join(self) -> None: ...

    def check_step(self, scaling: Scaling | None) -> None:
        if self._model.shows_shared:
            raise ValueError("step() was called inside shared_weights(); leave that block first")
        self.replica.refresh()
        if self.replica.entries is not self._entries or not set(self._trainable()) <= set(
            self._trained
        ):
            raise ValueError(
                "parameters were added, unfrozen, moved or converted after this site had joined "
                "its run; set the model up before wrapping the optimizer, and start another run "
                "to train other parameters"
            )
        if not self._has_stepped and not self._swarm._lead(Site.holds_shared_weights):
            raise ValueError(
                "the model's weights were changed after this site had joined its run, and would "
                "undo the other sites' work; load weights before wrapping the optimizer"
            )
        self._has_stepped = True

    def step(self, scaling: Scaling | None) -> bool:
        return scaling is None or scaling.allows_step()

    def after_step(self) -> None:
        self._swarm._lead(Site.stepped, repeats=False)

    def flush(self, *, compares: bool = True) -> None:
        self._model.show_own()
        self._swarm._lead(Site.flush)

    def shared_weights(self) -> contextlib.AbstractContextManager[None]:
        return self._swarm._shared_weights()

    def bytes_sent_elsewhere(self) -> int:
        return self._swarm._numbers.bytes_sent

    def load_shared_state(self, shared: Mapping[str, Any]) -> None:
        """A checkpoint gives back the optimizer's state, but must not take the run back."""
        self._swarm._lead(Site.take_shared)
