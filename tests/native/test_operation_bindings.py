"""An operation of the engine takes only the settings of its own kind."""

import pytest

from horosign import _core

# In the order of their numbers in csrc/engine/request.h.
KINDS = [
    *("allreduce", "allgather", "broadcast", "alltoall", "reducescatter", "barrier", "join"),
    *("cast", "ballot", "verdict", "flush", "mean"),
]
SUM, MAJORITY_VOTE = 1, 6

SETTERS = [
    ("set_reduction", (SUM, 1.0, 1.0), {"allreduce", "allgather", "reducescatter"}),
    ("set_reduction", (MAJORITY_VOTE, 1.0, 1.0), {"allreduce"}),
    ("set_exchange", (True, True), {"majority_vote", "cast", "ballot"}),
    ("set_exchange", (True, False), {"majority_vote", "cast"}),
    ("set_zeros", (0, True), {"majority_vote"}),
    ("set_bits", (1, (0, 0), (0, 0), None), {"cast", "ballot"}),
    ("set_bits", (1, (0, 0), (0, 0), (0, 0)), {"cast"}),
    ("set_round", (0, 1.0, 1), {"ballot"}),
    ("set_mean", (False, None), {"mean"}),
    ("set_awaits_joined", (), {"barrier"}),
    ("set_root", (0,), {"broadcast"}),
    ("set_splits", ([1],), {"alltoall"}),
    ("set_report", (b"",), {"barrier", "cast", "ballot"}),
]
ACCESSORS = {
    "rows": {"allgather", "alltoall"},
    "last_rank": {"join"},
    "verdict_words": {"verdict"},
    "discards": {"verdict", "flush"},
    "is_discarded": {"ballot", "mean"},
    "reports": {"barrier", "cast", "verdict"},
}


def operations():
    for number, kind in enumerate(KINDS):
        yield kind, _core.Operation(number, b"\1", "x", -1, [])
    vote = _core.Operation(0, b"\1", "x", -1, [])
    vote.set_reduction(MAJORITY_VOTE, 1.0, 1.0)
    yield "majority_vote", vote


@pytest.mark.parametrize(("setter", "arguments", "kinds"), SETTERS)
def test_a_setter_on_the_wrong_kind_raises(setter, arguments, kinds):
    for kind, operation in operations():
        if kind in kinds:
            getattr(operation, setter)(*arguments)
        else:
            with pytest.raises(TypeError, match=f"^{setter}.* does not apply to {kind} 'x'$"):
                getattr(operation, setter)(*arguments)


@pytest.mark.parametrize("accessor", ACCESSORS)
def test_a_result_is_refused_on_the_wrong_kind_and_before_success(accessor):
    for kind, operation in operations():
        error = RuntimeError if kind in ACCESSORS[accessor] else TypeError
        with pytest.raises(error, match=f"^{accessor} .* {kind} 'x'"):
            getattr(operation, accessor)()


@pytest.mark.parametrize("number", [-1, len(KINDS)])
def test_an_unknown_kind_is_refused(number):
    with pytest.raises(ValueError, match="is no kind of operation"):
        _core.Operation(number, b"\1", "x", -1, [])
