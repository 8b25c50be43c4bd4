"""Under a schedule a recovery loses no sample. Each sample of each epoch has a weight of its own,
which stays 0 unless that sample's step has reached the model."""

import math

import pytest
import torch

import horosign as hs
from support.scheduling import assert_replicas_equal, wrap
from support.training import warns

pytestmark = pytest.mark.ranks(3)
SAMPLES, EPOCHS = 12, 3
ASYNC = hs.Async(math.inf, quorum=1)


class Training:
    def __init__(self, device, schedule):
        self.weight = torch.nn.Parameter(torch.zeros(EPOCHS, SAMPLES, device=device))
        self.optimizer = wrap([self.weight], schedule, "SignSGD", weight_decay=0, abstain=True)
        self.sampler = hs.elastic.ElasticSampler(range(SAMPLES))
        model = torch.nn.ParameterList([self.weight])
        self.state = hs.elastic.TorchState(model, self.optimizer, sampler=self.sampler, epoch=0)
        self.starts = []

    def steps(self, flushes):
        sampler, state = self.sampler, self.state
        while state.epoch < EPOCHS:
            for index, sample in enumerate(sampler):
                self.weight.grad = torch.zeros_like(self.weight)
                self.weight.grad[sampler.epoch, sample] = 1
                self.optimizer.step()
                sampler.record_batch(index, 1)
                state.commit()
                yield
            if flushes:
                self.optimizer.flush()
            state.epoch += 1
            sampler.set_epoch(state.epoch)
            state.commit()

    def run(self, faults, error=hs.HorosignError, flushes=False):
        """Each fault follows some turns, in which one rank takes some steps."""

        @hs.elastic.run
        def train(state):
            self.starts.append(self.sampler.state_dict())
            steps = self.steps(flushes)
            if len(self.starts) <= len(faults):
                for rank, count in faults[len(self.starts) - 1]:
                    for _ in range(count if rank in (hs.rank(), None) else 0):
                        next(steps, None)
                    hs.barrier()
                raise error
            for _ in steps:
                hs.barrier()  # So that no rank is left alone, and has ballots discarded.
            self.optimizer.flush()

        train(self.state)
        assert (self.weight == 0).nonzero().tolist() == []
        assert_replicas_equal([self.weight])


@pytest.mark.parametrize(
    "turns",
    [
        pytest.param([(1, 1), (2, 3), (0, 3)], id="rank 0 is fast"),
        pytest.param([(0, 1), (1, 3), (2, 3)], id="rank 0 is slow"),
        pytest.param([(0, 3), (1, 3), (2, 3)], id="rank 0 has not seen the others' ballots"),
        pytest.param([(1, 2), (2, 6), (0, 10)], id="in three epochs"),
        pytest.param([(1, 6), (2, 13), (0, 13)], id="two ranks have finished"),
    ],
)
@pytest.mark.parametrize(
    "error", [hs.HorosignError(), *map(hs.elastic.HostsUpdatedInterrupt, (False, True))], ids=repr
)
def test_ranks_may_be_anywhere_in_their_shares(device, turns, error):
    Training(device, ASYNC).run([turns], error)


def test_two_recoveries_in_an_epoch_keep_what_all_ranks_have_done(device):
    training = Training(device, hs.Async(math.inf, quorum=3))
    training.run([[(None, 3)], [(None, 3)]])
    first, second = (start["processed_num"] for start in training.starts[1:])
    assert 0 < first < second


@pytest.mark.parametrize("steps", [1, 3, 5])
def test_the_batch_of_a_delayed_verdict_is_repeated(device, steps):
    Training(device, hs.Delayed()).run([[(None, steps)]])


@pytest.mark.parametrize("steps", [1, 3, 5, 9])
def test_the_batches_of_a_round_of_local_steps_are_repeated(device, steps):
    training = Training(device, hs.Local(2, bits=32))
    training.run([[(None, steps)]])
    start = training.starts[1]
    assert start["epoch"] * SAMPLES + start["processed_num"] >= (steps - 4) * hs.size()


@pytest.mark.parametrize(
    ("schedule", "processed"), [(None, 3), (hs.Delayed(), 0), (hs.Async(math.inf, quorum=3), 0)]
)
def test_nothing_from_before_a_flush_is_repeated(device, schedule, processed):
    training = Training(device, schedule)
    training.run([[(None, 5)]], flushes=True)
    assert training.starts[1] == {"epoch": 1, "processed_num": processed}


def test_a_loop_that_passes_over_a_repeated_epoch_is_told(device):
    training = Training(device, ASYNC)
    sampler = training.sampler

    @hs.elastic.run
    def train(state):
        if not training.starts:
            training.starts.append(list(training.steps(False)) if hs.rank() == 0 else None)
            hs.barrier()
            raise hs.HorosignError
        sampler.set_epoch(EPOCHS)

    with warns("back to epoch 0", "state.epoch"):
        train(training.state)
