"""The step times and the advice that `python -m horosign.bench` works out from a link."""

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
        (job(10), "(hs.optim.SignMuon(model, lr))"),
        (job(10, voters=2, ranks=16), 'lr), voters="hosts")'),
        (job(75), "schedule=hs.Local(4))"),
        (job(75, voters=4), "schedule=hs.Local(8"),
        (job(1, round_trip=1.5), "hs.Local(4, delay=3))"),
        (job(500, voters=4), 'hs.Local(44, 1.1, 0.4), exchange="sharded")'),
        (job(1e5), "put more samples into a step"),
    ],
)
def test_the_advice_sends_no_less_than_the_link_needs(given, phrase):
    assert phrase in "\n".join(advice(given))
