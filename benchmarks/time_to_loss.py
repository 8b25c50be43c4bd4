"""Seconds until a transformer reaches dense AdamW's held-out loss, beside the peers, by link.

The steps are those that race_search.py has found. This times a step of each, and whole runs of
the best.
"""

from __future__ import annotations

import contextlib
import copy
import json
import math
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

import horosign as hs
import race_report
from harness import RESULTS, emit, run_ranks, start_gloo
from quality import transformer
from race_entrants import (
    ALONE,
    AVERAGER,
    DILOCO,
    FP16,
    FP32,
    FRAGMENTS,
    LOCAL,
    POWER_SGD,
    VOTE,
    Setting,
    Training,
    held_out_loss,
)
from race_report import LINKS, SLOW, Field, Link
from race_search import DENSE_ADAMW, MOST_STEPS
from support import namespaces

CHECKPOINTS = 8
# For each turn: a contender takes it if it is within this factor of the best of its kind.
CLOSE = [math.inf, 1.5, 1.25, 1.1, 1.1, 1.1]
WARM_UP_STEPS = 4  # Within these DDP rebuilds its buckets, and PowerSGD starts.
PARAMETERS = sum(map(torch.numel, transformer().parameters()))


def seconds_of(work: Callable[[], object], times: int = 1) -> float:
    """The mean, on the slowest rank."""
    began = time.perf_counter()
    for _ in range(times):
        work()
    own = torch.tensor((time.perf_counter() - began) / times, dtype=torch.float64)
    return float(hs.allreduce(own, op=hs.Max))


def seconds_a_step(training: Training) -> float:
    """Over whole turns of what it does, with as much in flight at their start as at their end."""
    way, turn = training.setting.way, training.setting.size // FRAGMENTS
    steps = {FP32: 1, FP16: 1, POWER_SGD: 4, VOTE: 8, AVERAGER: 8}.get(way, 16)
    hs.barrier()
    for _ in range({LOCAL: 4, VOTE: 1, ALONE: 1, AVERAGER: 1}.get(way, 0)):
        training.step()
    return seconds_of(training.step, turn * math.ceil(steps / turn) if way == DILOCO else steps)


def shape(shaping: str) -> None:
    if hs.rank() == 0:
        subprocess.run(["sh", "-ec", shaping], check=True)
    hs.barrier()


def warmed_up(setting: Setting) -> Training:
    never = replace(setting, size=10**6) if setting.way == AVERAGER else setting
    training = Training(never, MOST_STEPS)
    for _ in range(setting.size // FRAGMENTS if setting.way == DILOCO else WARM_UP_STEPS):
        training.step()
    training.finish()
    return training


def compute_on_rank() -> None:
    training = warmed_up(replace(DENSE_ADAMW, way=ALONE))
    emit(statistics.mean(seconds_a_step(training) for _ in range(8)))


def steps_on_rank(*shapings: str) -> None:
    with contextlib.ExitStack() as stack:
        settings = Field(hs.size()).settings
        trainings = [stack.enter_context(warmed_up(setting)) for setting in settings]
        for shaping in shapings:
            shape(shaping)
            field = Field(hs.size())
            for turn, factor in enumerate(CLOSE[: 3 * field.turns_a_run]):
                for place in field.close(factor) if turn else range(len(settings)):
                    training, way = trainings[place], settings[place].way
                    field.step_seconds[place].append(seconds_a_step(training))
                    training.finish()
                    if way in (AVERAGER, LOCAL) and way not in field.exchange_seconds:
                        training.step()
                        field.exchange_seconds[way] = seconds_of(training.exchange_all)
            emit([field.step_seconds, field.exchange_seconds])


def whole_run_on_rank(place: str, shaping: str) -> None:
    """Copies of the model are judged afterwards, so that the link never gets a rest."""
    field, marks = Field(hs.size()), list[tuple[float, torch.nn.Module]]()
    setting, steps = field.settings[int(place)], field.whole_steps(int(place))
    due = {round(steps * (n / CHECKPOINTS) ** 1.5) for n in range(1, CHECKPOINTS)}
    with Training(setting, steps) as training:
        shape(shaping)
        began = time.perf_counter()
        for step in range(1, steps + 1):
            training.step()
            if step == steps:
                training.finish()
            if step == steps or step in due:
                marks.append((time.perf_counter() - began, copy.deepcopy(training.model)))
    emit([(max(hs.allgather_object(seconds)), held_out_loss(model)) for seconds, model in marks])


def forecast(hosts: namespaces.Cluster, compute: float) -> dict[str, float]:
    """What `python -m horosign.bench` expects, in seconds a step."""
    flags = ["--parameters", str(PARAMETERS), "--step-seconds", str(compute)]
    command = hosts.horosignrun([sys.executable, "-m", "horosign.bench", *flags])
    said = subprocess.check_output(["timeout", "300", *command], cwd=RESULTS, text=True)
    rows = re.findall(r"^\[0\] (.+?) +([\d.]+) +[\d.]+$", said, re.MULTILINE)
    return {name: float(ms) / 1e3 for name, ms in rows}


def race(count: int) -> dict[str, Any]:
    with namespaces.cluster(count) as hosts:
        (compute,) = run_ranks(__file__, hosts, "compute")
    found: dict[str, Any] = {"hosts": count, "links": {}, "whole": {}}

    def shaping(link: Link) -> str:
        return hosts.shaping(f"{bits_a_second(link):.0f}bit", burst="8kb")

    def bits_a_second(link: Link) -> float:
        return float(32 * PARAMETERS / (link.r * compute))

    for round_trip in sorted({link.round_trip for link in LINKS}):
        links = [link for link in LINKS if link.round_trip == round_trip]
        print(f"timing {count} hosts with a round trip of {round_trip} s", flush=True)
        with namespaces.cluster(count, round_trip=round_trip) as hosts:
            timed = run_ranks(__file__, hosts, "steps", *map(shaping, links))
            for link, times in zip(links, timed, strict=True):
                subprocess.run(["sh", "-ec", shaping(link)], check=True)
                alone = Field(count, *times).alone
                own = {"rate": bits_a_second(link), "times": times}
                found["links"][link.name] = own | {"forecast": forecast(hosts, alone)}
    field = Field(count, *found["links"][SLOW.name]["times"])
    for place in field.finalists() if count == 2 else ():
        with namespaces.cluster(count) as hosts:
            own_link = "" if field.settings[place].way == FP32 else shaping(SLOW)
            (found["whole"][place],) = run_ranks(__file__, hosts, "whole_run", str(place), own_link)
    return found


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        hs.init()
        start_gloo()
        globals()[f"{sys.argv[2]}_on_rank"](*sys.argv[3:])
    elif why_not := namespaces.unavailable():
        print(f"the race to a loss is left out: it {why_not}")
    else:
        RESULTS.mkdir(parents=True, exist_ok=True)
        for count in map(int, sys.argv[1:] or (2, 4)):
            (RESULTS / f"race{count}.json").write_text(json.dumps(race(count)))
        race_report.report()
