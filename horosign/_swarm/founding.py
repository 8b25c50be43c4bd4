"""Founding a run, or checking that this site fits the one that stands."""

from collections.abc import Mapping
from typing import NamedTuple

from horosign._outer.flat import ballot_bytes
from horosign._outer.parts import Code
from horosign._swarm.model import Model
from horosign._swarm.replay import SharedWeights
from horosign._swarm.run import Description, Run
from horosign._swarm.store import Store

# A site is silent while it sends a ballot, so the patience allows for that at this rate.
_SLOW_BYTES_A_SECOND = 125_000


class Options(NamedTuple):
    name: str
    outer_lr: float
    min_steps: int
    secret: str
    patience: float
    timeout: float
    raises_on_nonfinite: bool

    def __repr__(self) -> str:
        return "Options(...)"  # A traceback with locals must not show the secret.


def _first_difference(theirs: Mapping[str, object], ours: Mapping[str, object]) -> str | None:
    return next((key for key in {**theirs, **ours} if theirs.get(key) != ours.get(key)), None)


def _check_fit(theirs: Description, ours: Description, where: str) -> None:
    remedy = (
        "build the same model on every site, or start another run in an empty folder or bucket "
        "prefix"
    )
    for kind, *both in (
        ("weight", theirs.weights, ours.weights),
        ("buffer", theirs.buffers, ours.buffers),
    ):
        in_run, here = ({tensor.name: list(tensor.shape) for tensor in own} for own in both)
        if (name := _first_difference(in_run, here)) is not None:
            raise ValueError(
                f"the run in {where} trains another model: the {kind} '{name}' is "
                f"{in_run.get(name, 'missing')} there, but {here.get(name, 'missing')} on this "
                f"site; {remedy}"
            )
    if (name := _first_difference(theirs.frozen, ours.frozen)) is not None:
        raise ValueError(
            f"the frozen weight '{name}' on this site is not that of the run in {where}; load the "
            "same base model, in the same dtype, on every site. If the weight is random, set the "
            "same seed before you build the model"
        )
    if theirs.outer_lr != ours.outer_lr:
        raise ValueError(
            f"the run in {where} has outer_lr={theirs.outer_lr}, but this site has "
            f"{ours.outer_lr}; pass outer_lr={theirs.outer_lr} to hs.Swarm"
        )


async def found_or_open(
    store: Store, model: Model, shared: SharedWeights, options: Options
) -> tuple[Run, bool]:
    """`shared` holds this site's weights. Also says whether they have founded the run."""
    digests = [shared.digest(part) for part in range(len(model.layout.parts))]
    sending = ballot_bytes(len(model.layout.parts[0]), Code.FINE) / _SLOW_BYTES_A_SECOND
    patience = options.patience or 30 + round(sending)
    ours = Description(
        model.weights, model.buffers, model.frozen, digests, options.outer_lr, patience
    )
    run, has_founded = await Run.open(store, options.secret), False
    if run is not None:
        _check_fit(run.description, ours, store.name)
    await Run.probe(store)
    store.is_proven = True
    if run is None:
        run, has_founded = await Run.found(store, options.secret, ours, shared.values.numpy())
        _check_fit(run.description, ours, store.name)
    # A part that already equals the run's first, as pretrained weights do, needs no snapshot.
    shared.at = [
        0 if a == b else None for a, b in zip(digests, run.description.first_digests, strict=True)
    ]
    return run, has_founded
