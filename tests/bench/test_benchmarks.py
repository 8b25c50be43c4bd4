"""The search and the store of results that all of benchmarks/ share. Nothing is trained here."""

import importlib
import json
import math
import sys
from dataclasses import replace

import pytest

from support import jobs


@pytest.fixture
def load(monkeypatch):
    # Last on the path, so that the clone does not hide an installed horosign.
    monkeypatch.setattr(sys, "path", [*sys.path, str(jobs.ROOT), str(jobs.ROOT / "examples")])
    return lambda name: importlib.import_module(f"benchmarks.{name}")


def halved_and_doubled(rate):
    return [rate / 2, rate * 2]


@pytest.mark.parametrize(
    ("best", "tried"), [(8, {4, 8, 16}), (32, {4, 8, 16, 32, 64}), (2, {1, 2, 4, 8})]
)
def test_a_search_ends_with_a_worse_rate_on_each_side(load, best, tried):
    found = load("search").descend(8, halved_and_doubled, lambda rate: abs(math.log(rate / best)))
    assert (found[0], set(found)) == (best, tried)


def test_a_search_leaves_a_rate_that_diverges_and_stays_on_a_tie(load):
    costs = {2: 1.0, 4: 1.0, 8: math.inf}
    assert load("search").descend(8, halved_and_doubled, costs.get) == [4, 2, 8]


def test_a_search_that_never_ends_is_an_error(load):
    with pytest.raises(RuntimeError, match="still improves"):
        load("search").descend(8, halved_and_doubled, lambda rate: rate)


def test_a_store_measures_only_what_it_lacks_unless_it_starts_afresh(load, tmp_path):
    Store, path = load("store").Store, tmp_path / "new" / "results.jsonl"
    assert Store(path).ensure("a", lambda: (1, 2)) == [1, 2]
    assert Store(path).ensure("a", pytest.fail, "it is measured again") == [1, 2]
    assert Store(path, resume=False).ensure("b", abs, -3) == 3
    assert Store(path).results == {"b": 3}


def test_an_interrupted_search_goes_on_from_its_file(load, tmp_path, monkeypatch):
    runs, path, trained = load("runs"), tmp_path / "runs.jsonl", []

    def measure(trial):
        trained.append(lr := trial.recipe.lr)
        if len(trained) == 3:
            raise InterruptedError
        return runs.Outcome([1], [{4: 3.0, 8: 2.0, 16: 1.0, 32: math.nan}[lr]], [0])

    monkeypatch.setattr(runs, "measure", measure)
    start = runs.Trial("task", replace(load("recipes").MUON_LOCAL, lr=8), steps=1)
    with pytest.raises(InterruptedError):
        runs.Runs(path).search(start)
    again = runs.Runs(path)
    assert again.describe(again.search(start)) == "4: 3.000, 8: 2.000, **16: 1.000**, 32: diverged"
    assert trained == [8, 4, 16, 16, 32]


def test_the_stored_search_has_every_racer_near_the_loss_of_its_race(load, monkeypatch):
    monkeypatch.setattr(load("runs"), "measure", lambda trial: pytest.fail(f"it lacks {trial}"))
    race, sites = load("race"), load("sites")
    for runs, racers in (
        (race.searched(), [race.DENSE, race.OURS, race.PEER, *race.OTHERS]),
        (sites.RaceRuns(sites._alone(), sites.SLOPE), sites.PEERS),
    ):
        assert all(runs.best(racer.start.contender) for racer in racers)


def test_a_race_runs_again_only_what_ended_far_off_or_is_forgotten(load, tmp_path, monkeypatch):
    clock, race, lengths = load("clock"), load("race"), []
    monkeypatch.setattr(clock, "RESULTS", tmp_path)
    search = race.searched()

    def timer(trial, _):
        lengths.append(trial.steps)
        loss = search.target + race.SLOPE * math.log(400 / trial.steps)
        return [clock.Timed([(trial.steps / 10, loss)], trial.steps, 0.1, 0, 0, 0)]

    for again in ("", "", "torchft", "horosign"):
        own = clock.Race("race", search, again)
        assert own.settled(race.OURS.start, 200, "a link", timer, range(1)).seconds() == [40]
    assert lengths == [200, 400, 200, 400]


def test_a_ratio_has_the_range_of_every_pair_of_runs(load):
    assert load("clock").ratio([4, 6, 5], [2, 2.5, 1]) == "2.50 (1.60 to 6.00)"


def test_the_studies_open_their_files_of_earlier_formats(load, tmp_path):
    runs, recipes, tasks = load("runs"), load("recipes"), load("tasks")
    outer = {"outer_lr": 0.8, "outer_momentum": 0.6}
    of_quality = {
        "task": {"name": "Transformer", "steps": 640, "batch_size": 32},
        "contender": {"optimizer": "muon", "local": 16, **outer, "bits": 1, "exchange": "auto"},
        "tuning": {"lr": 0.008, "warm_up": 0.1, "clip": None},
        "ranks": 4,
        "seed": 0,
        "steps": [640],
        "losses": [1.437],
        "bytes_sent": [1e7],
        "fp32_bytes": 2e9,
        "accuracy": None,
    }
    path = tmp_path / "runs.jsonl"
    path.write_text(f'{json.dumps(of_quality)}\n["Signum, Async", 0.008, 1.671]\n')
    assert {trial: outcome.loss for trial, outcome in runs.Runs(path).results.items()} == {
        runs.trial_of(tasks.TRANSFORMER, recipes.MUON_LOCAL): 1.437,
        runs.trial_of(tasks.UNFLUSHED, recipes.SCHEDULES["Signum, Async"]): 1.671,
    }
