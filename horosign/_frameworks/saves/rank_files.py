"""What a rank adds to a framework's checkpoint, which has rank 0's optimizers alone.

Each rank keeps its part on its own disk. docs/maintainers/formats.md has the layout.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from horosign._collectives.checksums import checksums
from horosign._frameworks.learner import Learner
from horosign._job.hosts import Hosts
from horosign._job.process_sets import global_process_set
from horosign._job.reports import digest
from horosign._state.checkpoints import numbering
from horosign._state.checkpoints.parts import Part
from horosign._state.generators import random_state
from horosign._state.optimizers import on_cpu, parameters_of
from horosign._state.together import Call
from horosign._training.handle import Handle

FORMAT, VERSION = "horosign rank", 1
REMEDY = (
    "restore that file, or delete horosign's file of every rank to resume from the framework's "
    "checkpoint alone"
)


def _parameters(learner: Learner) -> list[torch.Tensor]:
    return [p for optimizer in learner.optimizers for p in parameters_of(optimizer)]


def weights_digest(learner: Learner, places: Collection[int]) -> str:
    """It ties a part to the framework's files."""
    return digest(checksums(p for place, p in enumerate(_parameters(learner)) if place in places))


def own_part(call: Call, learner: Learner, disk: list[int], replaced: Mapping[int, str]) -> Part:
    """After a sync point, with the ranks that write on this `disk` and the files that go."""
    number = numbering.following(call, (numbering.of_file(Path(p)) for p in replaced.values()))
    # The framework has rank 0's state, and with whole gradients all ranks have the same.
    is_known = (call.rank == 0 and not learner.is_by_host) or learner.is_dense
    optimizers = [
        {
            "kind": type(optimizer).__name__,
            "state": None if is_known else optimizer.state_dict(),
            "on_cpu": on_cpu(optimizer),
            "job": Handle(optimizer).shared_state(),
        }
        for optimizer in learner.optimizers
    ]
    # Frozen weights need not be in the framework's files.
    trainable = [place for place, p in enumerate(_parameters(learner)) if p.requires_grad]
    return {
        "format": FORMAT,
        "version": VERSION,
        numbering.KEY: number,
        "ranks": call.members.size,
        "hosts": Hosts.of(global_process_set).ranks,
        "disk": disk,
        "by_host": learner.is_by_host,
        "trainable": trainable,
        "weights": weights_digest(learner, set(trainable)),
        "optimizers": optimizers,
        "random": random_state(),
    }


def read(paths: Mapping[int, str], saver: int, load: Callable[[str], Any]) -> Part:
    """The part of the rank `saver`, with its `"host"` and the keys that earlier releases omit."""
    path = paths[saver]
    try:
        part = load(path)
    except OSError:
        raise
    except Exception as error:
        raise ValueError(
            f"'{path}' is damaged, or holds more than tensors and plain data; {REMEDY}"
        ) from error
    if not isinstance(part, dict) or (part.get("format"), part.get("version")) != (FORMAT, VERSION):
        raise ValueError(
            f"'{path}' was not written by horosign, or was written by a newer version; upgrade "
            f"horosign, or {REMEDY}"
        )
    host = next(ranks for ranks in part.get("hosts", [[saver]]) if saver in ranks)
    return {numbering.KEY: 0, "by_host": False, "host": host, "disk": host} | part
