"""elastic.run, its states and its sampler, at a fixed size."""

import copy
import random

import pytest
import torch

import horosign as hs
import horosign.torch as hvd
from horosign.common import elastic as common
from horosign.common.exceptions import HorovodInternalError, HostsUpdatedInterrupt
from horosign.torch.elastic.sampler import ElasticSampler
from horosign.torch.elastic.state import TorchState

pytestmark = pytest.mark.ranks(2, 3)

OPTIMIZERS = {
    "averaged Adam": lambda p: hs.DistributedOptimizer(torch.optim.Adam(p, lr=0.01)),
    "Signum": lambda p: hs.DistributedOptimizer(hs.optim.Signum(p, lr=0.01)),
    "voting SGD": lambda p: hs.DistributedOptimizer(
        torch.optim.SGD(p, lr=0.01, momentum=0.9), op=hs.MajorityVote
    ),
}


def make_model(device, seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(5, 3), torch.nn.Linear(3, 2)).to(device)


def backward(model, step):
    generator = torch.Generator().manual_seed(100 * step + hs.rank())
    x = torch.randn(4, 5, generator=generator)
    x[:, 0] = 0  # Gradients of zero vote by the count of commits, which must roll back too.
    model(x.to(model[0].weight)).square().sum().backward()


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()


class Log(common.State):
    def __init__(self):
        super().__init__(hs.broadcast_object, hs.rank)
        self.events = []
        self.register_reset_callbacks([lambda: self.events.append("callback")])

    def save(self):
        self.events.append("save")

    def restore(self):
        self.events.append("restore")

    def sync(self):
        self.events.append("sync")

    def reset(self):
        self.events.append("reset")


def raising(*errors):
    errors = list(errors)

    @hs.elastic.run
    def train(state, *args, **kwargs):
        state.events.append("call")
        hs.barrier()
        if errors:
            raise errors.pop(0)
        return args, kwargs

    return train


def test_both_packages_have_the_same_names():
    assert hs.elastic is hvd.elastic
    assert (hs.elastic.State, hs.elastic.ObjectState) == (common.State, common.ObjectState)
    assert (hs.elastic.TorchState, hs.elastic.ElasticSampler) == (TorchState, ElasticSampler)


@pytest.mark.parametrize(
    ("error", "between"),
    [
        (HorovodInternalError(), ["restore", "reset", "callback", "sync"]),
        (HostsUpdatedInterrupt(skip_sync=False), ["reset", "callback", "sync"]),
        (HostsUpdatedInterrupt(skip_sync=True), ["reset", "callback"]),
    ],
)
def test_run_starts_over_in_the_documented_order(error, between):
    state = Log()
    assert raising(error)(state, 1, lr=2) == ((1,), {"lr": 2})
    assert state.events == ["sync", "call", *between, "call"]


@pytest.mark.parametrize("kind", [hs.MismatchError, hs.NonFiniteError, KeyError])
def test_other_errors_pass_through(kind):
    state = Log()
    with pytest.raises(kind):
        raising(kind())(state)
    assert state.events == ["sync", "call"]


def test_a_third_failure_without_a_commit_is_raised():
    with pytest.raises(hs.HorosignError, match="third"):
        raising(*map(hs.HorosignError, ["first", "second", "third", "fourth"]))(Log())


def test_a_commit_earns_further_tries():
    @hs.elastic.run
    def train(state):
        state.tries += 1
        state.commit()
        hs.barrier()
        if state.tries < 5:
            raise hs.HorosignError
        return state.tries

    assert train(TorchState(tries=0)) == 5


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("victim", [0, 1])
def test_one_ranks_failure_leaves_no_trace_in_the_weights(name, victim, device):
    def train(fails_at):
        model = make_model(device, seed=hs.rank())
        optimizer = OPTIMIZERS[name](model.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        steps = []

        @hs.elastic.run
        def loop(state):
            while state.step < 8:
                steps.append(state.step)
                backward(model, state.step)
                if len(steps) == fails_at and hs.rank() == victim:
                    raise hs.HorosignError("the others wait for this rank's step")
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
                state.step += 1
                if state.step % 4 == 0:
                    state.commit()

        loop(TorchState(model, optimizer, scheduler=scheduler, step=0))
        return weights(model), steps

    undisturbed, _ = train(fails_at=None)
    disturbed, steps = train(fails_at=6)
    assert steps[:6] == [0, 1, 2, 3, 4, 5] and steps[-4:] == [4, 5, 6, 7]
    assert hs.allgather_object(disturbed) == [undisturbed] * hs.size()


@pytest.mark.parametrize("schedule", ["Delayed", "Async"])
def test_a_schedule_starts_over_with_verdicts_outstanding(schedule, device):
    model = make_model(device, seed=hs.rank())
    optimizer = hs.optim.Signum(model.parameters(), lr=0.01)
    optimizer = hs.DistributedOptimizer(optimizer, schedule=getattr(hs, schedule)())
    starts = []

    @hs.elastic.run
    def loop(state):
        starts.append(weights(model))
        for step in range(6):
            optimizer.zero_grad()
            backward(model, step)
            optimizer.step()
            state.commit()
            if (len(starts), step, hs.rank()) == (1, 3, 1):
                raise hs.HorosignError
        optimizer.flush()

    loop(TorchState(model, optimizer))
    assert len(starts) == 2 and starts[1] != weights(model)
    assert hs.allgather_object([starts, weights(model)]) == [[starts, weights(model)]] * hs.size()


def test_restore_is_local_and_keeps_sign_adamws_replicas_equal(device):
    model = make_model(device, seed=0).bfloat16()
    optimizer = hs.DistributedOptimizer(hs.optim.SignAdamW(model.parameters(), lr=0.01))
    state = TorchState(model, optimizer)
    for step in range(6):
        optimizer.zero_grad()
        backward(model, step)
        optimizer.step()
        if step == 2 and hs.rank() == 1:
            before = copy.deepcopy(optimizer.state_dict()["state"])
            state.commit()
            state.restore()
            torch.testing.assert_close(optimizer.state_dict()["state"], before, rtol=0, atol=0)
    assert hs.allgather_object(weights(model)) == [weights(model)] * hs.size()


def test_process_sets_survive_a_restart(device):
    first, last = hs.add_process_set([0]), hs.add_process_set([hs.size() - 1])
    hs.remove_process_set(first)
    number = last.process_set_id
    raising(hs.HorosignError())(Log())
    assert (last.process_set_id, last.ranks, first.process_set_id) == (
        number,
        [hs.size() - 1],
        None,
    )
    if last.included():
        assert hs.allreduce(torch.ones(1, device=device), op=hs.Sum, process_set=last).item() == 1
    assert hs.remove_process_set(last)


def test_an_object_state_saves_deep_copies():
    state = common.ObjectState(hs.broadcast_object, hs.rank, seen=[hs.rank()], best=hs.rank())
    for _ in range(2):
        state.seen.append("later")
        state.best = "later"
        state.restore()
        assert (state.seen, state.best) == ([hs.rank()], hs.rank())
    state.best += 7
    state.sync()
    state.best = "later"
    state.restore()
    assert (state.seen, state.best) == ([0], 7)


def test_a_keyword_cannot_hide_a_method():
    with pytest.raises(ValueError, match="'commit'"):
        TorchState(commit=1)


class Counting(torch.nn.BatchNorm1d):
    count = 0

    def get_extra_state(self):
        return self.count

    def set_extra_state(self, count):
        self.count = count


def test_objects_are_synced_and_restored_in_place_under_any_keyword(device):
    critic = Counting(2).to(device)
    critic.count = hs.rank() + 5
    critic.running_mean.fill_(hs.rank() + 1)
    second = torch.optim.SGD(critic.parameters(), lr=hs.rank() + 1)
    sampler = ElasticSampler(range(12), shuffle=False)
    sampler.record_batch(0, hs.rank() + 1)
    state = TorchState(critic=critic, second=second, sampler=sampler)

    def check():
        assert state.critic is critic and state.second is second and state.sampler is sampler
        assert (critic.count, critic.running_mean.tolist()) == (5, [1, 1])
        assert second.param_groups[0]["lr"] == 1 and critic.weight.grad is None
        assert list(sampler) == list(range(hs.size() + hs.rank(), 12, hs.size()))

    state.sync()
    check()
    critic.count = second.param_groups[0]["lr"] = 9
    critic(torch.randn(3, 2, device=device)).sum().backward()
    sampler.set_epoch(3)
    state.restore()
    check()


def test_an_assigned_model_replaces_the_old_one(device):
    state = TorchState(make_model(device, seed=0))
    state.model = wider = torch.nn.Linear(9, 9).to(device)
    before = weights(wider)
    torch.nn.init.zeros_(wider.weight)
    state.restore()
    assert state.model is wider and weights(wider) == before


@pytest.mark.parametrize("length", [0, 1, 7, 12, 25])
@pytest.mark.parametrize("batches", [0, 1, 9])
def test_the_sampler_shares_out_what_is_left(length, batches):
    sampler = ElasticSampler(range(length), seed=3)
    sampler.record_batch(0, 5)
    sampler.set_epoch(2)
    for index in range(batches):
        sampler.record_batch(index, 2)
    used = 2 * batches * hs.size()
    assert sampler.state_dict() == {"epoch": 2, "processed_num": used}
    resumed = ElasticSampler(range(length), seed=3)
    resumed.load_state_dict(sampler.state_dict())
    sampler.reset()
    order = list(range(length))
    random.Random(5).shuffle(order)
    left = order[used:]
    padded = left + (left * hs.size())[: -len(left) % hs.size()]
    assert list(sampler) == list(resumed) == padded[hs.rank() :: hs.size()]
    assert len(sampler) == len(padded) // hs.size()
