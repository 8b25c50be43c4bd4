"""The step times and the advice that `python -m horosign.bench` works out from a link."""

from dataclasses import replace

import pytest

from horosign._collectives.forecast import Job, advice, recipes


def job(r, round_trip=0.0, voters=2, ranks=None):
    """With steps of a second, of which fp32 gradients take `r` on the link."""
    return Job(1e6, 1.0, 4e6 / r, round_trip, voters, ranks or voters)


@pytest.mark.parametrize(
    ("voters", "expected"),
    [(2, [160.5, 10.5, 3.125, 1.5625, 1, 1]), (8, [280.5, 18, 5.469, 2.734, 1.367, 1])],
)
def test_on_a_slow_link_a_step_takes_as_long_as_its_bits(voters, expected):
    seconds = [recipe.seconds for recipe in recipes(job(320, voters=voters))]
    assert seconds == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("given", "phrase"),
    [
        (job(1), "Plain averaging is enough"),
        (job(10), "(hs.optim.SignMuon(model, lr), model.named_parameters())"),
        (job(10, voters=2, ranks=16), 'parameters(), voters="hosts")'),
        (job(75), "schedule=hs.Local(4))"),
        (job(75, voters=4), "schedule=hs.Local(8"),
        (job(1, round_trip=1.5), "hs.Local(4, delay=3))"),
        (job(500, voters=4), 'hs.Local(44, 1.1, 0.4), exchange="sharded")'),
        (job(1e5), "times as many samples into a step"),
    ],
)
def test_the_advice_sends_no_less_than_the_link_needs(given, phrase):
    assert phrase in "\n".join(advice(given))


def test_trainer_gets_the_same_schedule_and_makes_muon_itself():
    scratch, fine_tune = (line for line in advice(job(75)) if "Trainer(" in line)
    assert scratch.endswith("schedule=hs.Local(4), muon=True)")
    assert fine_tune.endswith("schedule=hs.Local(8))")


@pytest.mark.parametrize("r", [10, 75, 300, 1e5])
def test_each_recommendation_has_its_measured_cost_in_loss(r):
    lines = advice(job(r))
    assert sum("ended at a held-out loss" in line for line in lines) == 2
    assert not any("AdamW" in line and "Local(44" in line for line in lines)


@pytest.mark.parametrize(("voters", "is_measured"), [(2, True), (16, True), (17, False)])
def test_it_says_when_the_cost_was_measured_on_fewer_ranks(voters, is_measured):
    from_scratch = next(line for line in advice(job(5, voters=voters)) if "held-out" in line)
    assert ("has not been measured" not in from_scratch) == is_measured


@pytest.mark.parametrize(("round_trip", "is_measured"), [(1.5, True), (2.5, False)])
def test_it_says_when_the_cost_was_measured_with_a_shorter_delay(round_trip, is_measured):
    from_scratch = next(line for line in advice(job(1, round_trip)) if "held-out" in line)
    assert ("a shorter delay" not in from_scratch) == is_measured


def test_it_says_when_swarm_is_the_better_choice():
    assert "hs.Swarm is the better choice if" in advice(job(1))[-1]
    assert "3.0 times as fast" in advice(replace(job(75), speed_ratio=3))[-1]
