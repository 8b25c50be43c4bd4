"""The jobs in which the tests marked `ranks` run. Each runs in every kind whose size it allows."""

import sys
from dataclasses import dataclass, field
from pathlib import Path

from support.jobs import MPICH_PYTHON

# The files whose tests lean most on the transport, or on the number of ranks.
CORE = frozenset({"collectives", "matching", "vote", "elastic", "stragglers"})
TRAINING = frozenset({"sign_steps", "local", "async"})


@dataclass(frozen=True)
class Kind:
    name: str  # In the test's id. No name is part of another, so that `-k` can pick one.
    size: int
    python: Path = Path(sys.executable)
    variables: dict[str, str] = field(default_factory=dict)
    leaves_to: tuple[int, ...] = ()  # It leaves out a test that allows one of these sizes.
    # It repeats what the sizes 2 and 3 show, so outside `core` its runs of those tests are `long`.
    repeats: bool = True
    core: frozenset[str] = CORE


ZEROMQ = {"HOROSIGN_TRANSPORT": "zmq"}
KINDS = [
    Kind("np1", 1, repeats=False),
    Kind("np2", 2, repeats=False),
    Kind("np3", 3, repeats=False),
    Kind("np4", 4),
    Kind("np5", 5),
    Kind("mpich2", 2, python=MPICH_PYTHON),
    # Each test once over ZeroMQ. horosignrun only starts these, and gives them torch's variables.
    Kind("zmq3", 3, variables={**ZEROMQ, "HOROSIGN_SECRET": "open sesame"}, core=CORE | TRAINING),
    Kind("zmq2", 2, variables=ZEROMQ, leaves_to=(3,)),
    Kind("zmq4", 4, variables=ZEROMQ, leaves_to=(2, 3)),
]


def is_long(item, kind):
    is_core = item.path.stem.removeprefix("test_") in kind.core
    return kind.repeats and not is_core and (runs_at(item, 2) or runs_at(item, 3))


def runs_at(item, size):
    mark = item.get_closest_marker("ranks")
    return not mark.args or size in mark.args
