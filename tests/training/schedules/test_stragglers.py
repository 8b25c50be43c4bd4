"""Under hs.Async a slow rank neither sets back the rates nor outvotes ranks that have finished."""

import math

import pytest
import torch

import horosign as hs
from horosign._job.session import Kind
from horosign._training.gradients.reducers.rounds import Rounds
from support.scheduling import assert_replicas_equal, wrap

pytestmark = pytest.mark.ranks


def pull(optimizer, optimum, rates):
    (group,) = optimizer.param_groups
    for group["lr"] in rates:
        group["params"][0].grad = group["params"][0].detach() - optimum
        optimizer.step()


def start(device, **options):
    weight = torch.nn.Parameter(torch.zeros(1, device=device))
    return weight, wrap([weight], hs.Async(**options), "SignSGD", lr=0.125, weight_decay=0)


@pytest.fixture
def outlast(monkeypatch):
    """The `slow` ranks take one step, and the rest once the sequencer knows that others flush."""

    def run(optimizer, slow, slow_steps, fast_steps):
        submit, handles = Rounds._submit, []

        def then_signal(rounds, kind, *args, **kwargs):
            pending = submit(rounds, kind, *args, **kwargs)
            if kind is Kind.FLUSH and rounds is optimizer._driver.schedule._rounds:
                handles.append(hs.allreduce_async(torch.zeros(1), name="flushing"))
            return pending

        pull(optimizer, -1, [0.125] * (hs.rank() in slow))
        hs.barrier()
        if hs.rank() in slow:
            hs.allreduce(torch.zeros(1), name="flushing")
            pull(optimizer, -1, [0.125] * (slow_steps - 1))
            optimizer.flush()
        else:
            pull(optimizer, 1, [0.125] * fast_steps)
            with monkeypatch.context() as patch:
                patch.setattr(Rounds, "_submit", then_signal)
                optimizer.flush()
            hs.synchronize(*handles)

    return run


def steps_of(optimizer, rank):
    return [each.ballots[rank] for each in optimizer.recent_rounds() if rank in each.ballots]


@pytest.mark.ranks(3, 5)
@pytest.mark.filterwarnings("ignore:horosign.*discarded")
@pytest.mark.parametrize("steps", [12, 20])
@pytest.mark.parametrize(("ratio", "quorum"), [(1.5, None), (math.inf, None), (math.inf, 1)])
def test_a_minority_that_is_left_alone_cannot_undo_the_training(
    device, outlast, ratio, quorum, steps
):
    weight, optimizer = start(device, lagged_grad_discard_ratio=ratio, quorum=quorum)
    slow = range(hs.size() // 2)
    outlast(optimizer, slow, steps, 12)
    assert weight.item() > 0.5
    assert [steps_of(optimizer, rank) for rank in slow] == [[0]] * len(slow)
    assert_replicas_equal([weight])


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("others", "counted"), [(0, range(7)), (2, range(7)), (3, [0, 3, 4, 5, 6]), (6, [0])]
)
def test_steps_beyond_the_others_count_and_a_flush_forgives(device, outlast, others, counted):
    _, optimizer = start(device, lagged_grad_discard_ratio=math.inf, quorum=1)
    outlast(optimizer, [1], 7, others)
    assert steps_of(optimizer, 1) == list(counted)
    outlast(optimizer, [1], 3, 1)
    assert steps_of(optimizer, 1) == [*counted, 7, 8, 9]


@pytest.mark.ranks(3)
def test_a_majority_goes_on_after_a_fast_rank_has_finished(device, outlast):
    _, optimizer = start(device, lagged_grad_discard_ratio=math.inf, quorum=1)
    outlast(optimizer, [0, 1], 2, 5)
    assert 1 in steps_of(optimizer, 0) + steps_of(optimizer, 1)


@pytest.mark.ranks(2)
def test_rates_follow_the_furthest_step_up_and_down_and_start_anew_at_a_flush(device):
    _, optimizer = start(device, lagged_grad_discard_ratio=math.inf, quorum=1)
    for rank, rates in [(0, [1, 4]), (1, [1]), (0, [2, 0]), (1, [4, 2]), (0, [3]), (1, [0])]:
        pull(optimizer, 1, rates if hs.rank() == rank else [])
        hs.barrier()
    optimizer.flush()
    pull(optimizer, 1, [5] * hs.rank())
    optimizer.flush()
    applied = [each.rates[0][0] for each in optimizer.recent_rounds()]
    assert applied == [1, 4, 4, 2, 0, 0, 0, 3, 3, 5]
