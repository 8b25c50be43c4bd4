"""Times a training step beside DDP and its compression hooks, on one host and over shaped links.

python benchmarks/step.py [--only "GPT-2 small"] [--brief]
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
from typing import NamedTuple

import horosign as hs
import step_report
from contenders import Contenders
from harness import RESULTS, emit, in_turns, require_equal_replicas, run_ranks, start_gloo
from support import namespaces
from workloads import MODELS

# Within these, DDP rebuilds its buckets, PowerSGD starts, and horosign audits its first casts.
WARM_UP_TURNS = 4


class Job(NamedTuple):
    model: str
    hosts: int  # With one rank each, or two ranks on a single one.
    turns: dict[int, int]  # By Mbit/s, which is 0 on a single host.


# At 100 Mbit/s a turn is long, and nearly all of it is the wire's.
JOBS = [
    Job("ResNet-50", 1, {0: 15}),
    Job("ResNet-50", 2, {10_000: 9, 1000: 11, 100: 1}),
    Job("ResNet-50", 4, {1000: 7}),
    Job("GPT-2 small", 1, {0: 9}),
    Job("GPT-2 small", 2, {10_000: 5, 1000: 5, 100: 1}),
]


def on_rank(model: str, links: list[tuple[int, int, str]]) -> None:
    hs.init()
    start_gloo()
    contenders = Contenders(MODELS[model]())
    in_turns(contenders.steps, WARM_UP_TURNS)
    for mbit, turns, shaping in links:
        if hs.rank() == 0:
            subprocess.run(["sh", "-ec", shaping], check=True)
        seconds = in_turns(contenders.steps, turns)
        before = hs.comm_stats()
        contenders.steps["horosign Signum"]()
        apply = (hs.comm_stats() - before).apply_seconds
        emit({"mbit": mbit, "ranks": hs.size(), "seconds": seconds, "signum_apply": apply})
    require_equal_replicas(contenders.weights)


def run(job: Job) -> list[step_report.Row]:
    if job.hosts == 1:
        results = run_ranks(__file__, 2, job.model, json.dumps([(0, job.turns[0], "")]))
    else:
        with namespaces.cluster(job.hosts) as hosts:
            links = [(m, turns, hosts.shaping(f"{m}mbit")) for m, turns in job.turns.items()]
            results = run_ranks(__file__, hosts, job.model, json.dumps(links))
    return [step_report.Row(job.model, **result) for result in results]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=MODELS, default="ResNet-50", help="the model's shapes")
    parser.add_argument("--brief", action="store_true", help="one host, and two at 1 Gbit/s")
    arguments = parser.parse_args()
    if why_not := namespaces.unavailable():
        print(f"only one host is measured: several {why_not}")
    rows = []
    RESULTS.mkdir(parents=True, exist_ok=True)
    for job in JOBS:
        if arguments.brief:
            job = job._replace(turns={m: n for m, n in job.turns.items() if m in (0, 1000)})
        most_hosts = 1 if why_not else 2 if arguments.brief else job.hosts
        if job.model == arguments.only and job.hosts <= most_hosts:
            print(f"timing {job.model} on {job.hosts} host(s)", flush=True)
            rows += run(job)
            (RESULTS / "step.json").write_text(json.dumps(rows))
    step_report.report(rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        on_rank(sys.argv[2], json.loads(sys.argv[3]))
    else:
        main()
