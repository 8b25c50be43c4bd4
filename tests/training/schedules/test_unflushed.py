"""Verdicts that are outstanding when a session or an optimizer ends."""

import contextlib
import gc
import math
import warnings

import pytest
import torch

import horosign as hs
from support.scheduling import assert_replicas_equal, parameters, take_steps, values, wrap
from support.training import warns

pytestmark = pytest.mark.ranks

two = pytest.mark.ranks(2)
SCHEDULES = {"Delayed": hs.Delayed(), "Async": hs.Async(math.inf, quorum=1)}
either_schedule = pytest.mark.parametrize("schedule", SCHEDULES)
every_kind = pytest.mark.parametrize(
    ("schedule", "rule", "dtype"),
    [
        ("Delayed", "SignAdamW", torch.bfloat16),
        ("Delayed", "SGD", torch.float32),
        ("Async", "Signum", torch.float32),
        ("Async", "Lion", torch.float16),
    ],
)


@pytest.fixture(autouse=True)
def _no_optimizer_of_another_test():
    gc.collect()


def restart():
    hs.shutdown()
    hs.init()


def step_in_turns(optimizer):
    """Under Async this leaves the ranks at different verdicts."""
    for step in range(3):
        for turn in range(hs.size()):
            take_steps(optimizer, [step] * (hs.rank() == turn))
            hs.barrier()


@contextlib.contextmanager
def silence():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert [str(each.message) for each in caught] == []


@two
@every_kind
@pytest.mark.parametrize("more_steps", [0, 2])
def test_replicas_are_identical_after_shutdown_and_init(device, schedule, rule, dtype, more_steps):
    params = parameters(device, dtype)
    optimizer = wrap(params, SCHEDULES[schedule], rule)
    step_in_turns(optimizer)
    with warns("flush()"):
        restart()
    with silence():
        take_steps(optimizer, range(more_steps))
        optimizer.flush()
    assert_replicas_equal(params)
    assert_replicas_equal([optimizer.state[p].get("master", p) for p in params])


@two
@every_kind
def test_skip_sync_makes_the_replicas_identical_and_syncs_nothing_else(
    device, schedule, rule, dtype
):
    model = torch.nn.ParameterList(parameters(device, dtype))
    optimizer = wrap(model.parameters(), SCHEDULES[schedule], rule)

    @hs.elastic.run
    def train(state):
        step_in_turns(optimizer)
        if state.own is None:
            state.own = hs.rank()
            raise hs.elastic.HostsUpdatedInterrupt(skip_sync=True)
        optimizer.flush()
        return state.own

    with silence():
        assert train(hs.elastic.TorchState(model, optimizer, own=None)) == hs.rank()
    assert_replicas_equal(model)


@two
def test_no_rank_skips_the_sync_if_one_has_gone_back(device):
    model = torch.nn.ParameterList(parameters(device))
    optimizer, calls = wrap(model.parameters(), hs.Async()), []

    @hs.elastic.run
    def train(state):
        calls.append(state)
        for step in range(5):
            take_steps(optimizer, [step])
            if (len(calls), step, hs.rank()) == (1, 1, 1):
                raise hs.elastic.HostsUpdatedInterrupt(skip_sync=True)
        optimizer.flush()

    train(hs.elastic.TorchState(model, optimizer))
    assert len(calls) == 2
    assert_replicas_equal(model)


@two
def test_weights_that_are_loaded_after_shutdown_stay(device):
    params = parameters(device, torch.bfloat16)
    optimizer = wrap(params, SCHEDULES["Async"])
    step_in_turns(optimizer)
    with warns("flush()"):
        restart()
    params[0].data.fill_(3)
    optimizer.flush()
    assert (params[0] == 3).all()
    assert_replicas_equal(params)


@two
def test_shutdown_warns_once_for_all_optimizers(device):
    optimizers = [wrap(parameters(device), schedule) for schedule in SCHEDULES.values()]
    for optimizer in optimizers:
        step_in_turns(optimizer)
    with warns("flush()"):
        restart()
        del optimizer, optimizers
        gc.collect()
        restart()


@two
@pytest.mark.parametrize(("schedule", "steppers"), [("Delayed", [0, 1]), ("Async", [1])])
def test_dropping_an_optimizer_warns_whichever_rank_has_stepped(device, schedule, steppers):
    optimizer = wrap(parameters(device), SCHEDULES[schedule])
    take_steps(optimizer, range(3) if hs.rank() in steppers else [])
    hs.barrier()
    with warns("flush()"):
        del optimizer
        gc.collect()


@pytest.mark.ranks(3)
def test_the_first_member_of_a_process_set_warns(device):
    process_set = hs.add_process_set([1, 2])
    optimizer = wrap(parameters(device), hs.Delayed(), process_set=process_set)
    step_in_turns(optimizer)
    with warns("flush()", rank=1):
        restart()


@pytest.mark.ranks(1, 2)
@either_schedule
def test_nothing_is_said_or_changed_after_a_flush_or_in_a_world_of_one(device, schedule):
    params = parameters(device)
    optimizer = wrap(params, SCHEDULES[schedule])
    step_in_turns(optimizer)
    if hs.size() > 1:
        optimizer.flush()
    before = values(params)
    with silence():
        restart()
    assert all((old == new).all() for old, new in zip(before, values(params), strict=True))


@two
def test_a_shutdown_on_the_way_out_of_an_error_does_not_warn(device):
    optimizer = wrap(parameters(device), hs.Delayed())
    step_in_turns(optimizer)
    with silence(), pytest.raises(KeyError):
        try:
            raise KeyError
        finally:
            restart()
