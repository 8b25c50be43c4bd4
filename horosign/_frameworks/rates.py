"""Learning rates that follow a swarm's progress."""

import warnings
from collections.abc import Iterable

from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau


def counts_steps(scheduler: object) -> bool:
    """Any other, such as one that waits for a plateau, is left to its framework."""
    return isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau)


def advance(scheduler: LRScheduler, count: int) -> None:
    """Until it has been stepped that often."""
    if scheduler.last_epoch == 0 < count:
        with warnings.catch_warnings():  # A site that joins late has taken no step yet.
            warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step\(\)` before")
            scheduler.step()
    for _ in range(count - scheduler.last_epoch):
        scheduler.step()


def refresh(schedulers: Iterable[object]) -> None:
    """A `LambdaLR` of `swarm.progress` has set its first rate before the site knew of the run."""
    for own in schedulers:
        if isinstance(own, LambdaLR):
            groups = own.optimizer.param_groups
            for group, base, factor in zip(groups, own.base_lrs, own.lr_lambdas, strict=True):
                group["lr"] = base * factor(own.last_epoch)
            own._last_lr = [group["lr"] for group in groups]
