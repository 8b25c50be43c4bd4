"""The schedule of `hs.Swarm`: the optimizer steps alone, and horosign/_swarm does the rest."""

import contextlib
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from horosign import _log
from horosign._swarm.model import Model
from horosign._swarm.participant import Participant
from horosign._swarm.site import Site
from horosign._torch import Scaling
from horosign._training import backward
from horosign._training.common.replica import Replica
from horosign._training.schedules.base import Schedule
from horosign.optim._parameters import Entry

SAME_BATCHES = (
    "this training loader would give every site of hs.Swarm the same batches; make it with "
    "swarm.loader(dataset, epochs=..., batch_size=...), which shares the data out among the sites"
)
_models: weakref.WeakSet[Model] = weakref.WeakSet()


def _do_nothing() -> None: ...


def _note_loss(loss: object) -> None:
    if isinstance(loss, torch.Tensor) and loss.numel() == 1:
        for model in _models:
            model.losses.add(loss)


class SwarmSchedule(Schedule):
    moves_weights, steps_alone = False, True

    def __init__(self, replica: Replica, swarm: Participant) -> None:
        super().__init__(replica)
        if swarm.model is not None and not swarm.has_left:
            raise ValueError(
                "this hs.Swarm is already used by another optimizer, and supports only one; put "
                "all parameter groups into one optimizer"
            )
        if not replica.names:
            raise ValueError(
                "hs.Swarm matches weights and buffers between machines by name; pass "
                "named_parameters=model.named_parameters()"
            )
        replica.refresh()
        self.swarm, self._entries, self._trained = swarm, replica.entries, self._trainable()
        self._has_stepped = self.needs_loader = False
        self._scale: torch.Tensor | float = 1.0
        if not self._trained or replica.parameters.has_lazy:
            raise ValueError(
                "hs.Swarm needs the trainable parameters, with their shapes, when the optimizer is "
                "wrapped; unfreeze some, or run a forward pass first if a module is lazy"
            )
        # By name, so that sites may group the parameters as their own optimizers need.
        in_order = sorted(self._trained, key=lambda entry: entry.name)
        self._model = Model(replica.optimizer, in_order, replica.names)
        swarm.start(self._model, raises_on_nonfinite=replica.options.on_nonfinite == "raise")
        _models.add(self._model)
        backward.watch(_do_nothing, _note_loss)

    def _trainable(self) -> list[Entry]:
        return [entry for entry in self.replica.entries if entry.parameter.requires_grad]

    def mode(self) -> str:
        return ""  # The site has said what it does when it joined.

    def reset(self) -> None: ...

    def after_join(self) -> None: ...

    def check_step(self, scaling: Scaling | None) -> None:
        self.swarm.take_back()
        if self.needs_loader and not self.swarm.has_loader:
            raise ValueError(SAME_BATCHES)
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
        if not self._has_stepped and not self.swarm.lead(Site.holds_shared_weights):
            raise ValueError(
                "the model's weights were changed after this site had joined its run, and would "
                "undo the other sites' work; load weights before wrapping the optimizer"
            )
        self._has_stepped = True
        self._scale = 1.0 if scaling is None else scaling.scale
        self.swarm.before_step()

    def step(self, scaling: Scaling | None) -> bool:
        return scaling is None or scaling.allows_step()

    def after_step(self) -> None:
        self._model.losses.end_step(self._scale)
        self.swarm.after_step()

    def flush(self, *, compares: bool = True) -> None:
        self.swarm.flush()

    def shared_weights(self) -> contextlib.AbstractContextManager[None]:
        return self.swarm.shared_weights()

    def bytes_sent_elsewhere(self) -> int:
        return self.swarm.numbers.bytes_sent

    def metrics(self) -> dict[str, float]:
        numbers = self.swarm.numbers
        return {key: getattr(numbers, key) for key in ("sites", "progress", "share", "round_steps")}

    def shared_state(self) -> dict[str, Any]:
        return {"swarm_run": self.swarm.run_id}

    def load_shared_state(self, shared: Mapping[str, Any]) -> None:
        """A checkpoint gives back the optimizer's state, but must not take the run back.

        A site that has left may load any weights, since it takes the run's if it joins again.
        """
        if not self.swarm.has_left:
            self.swarm.lead(Site.take_shared)
            _log.say("the checkpoint is loaded, but the model keeps the swarm's newer weights")
