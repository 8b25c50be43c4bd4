"""Times a step over ZeroMQ, with and without a secret, beside MPI's and gloo's, on two hosts.

python benchmarks/transports.py [--model ResNet-50] [--mbit 1000 10000] [--turns 11]
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys

import horosign as hs
from contenders import Contenders
from harness import TRANSPORTS, emit, in_turns, print_table, require_equal_replicas, start_gloo
from step import WARM_UP_TURNS
from step_report import AVERAGING, SIGNUM, Row
from support import namespaces
from workloads import MODELS

GLOO = "DDP fp32"


def on_rank(model: str, turns: int, unshaped: str, links: list[tuple[int, str]]) -> None:
    def shape(script: str) -> None:
        if hs.rank() == 0:
            subprocess.run(["sh", "-ec", script], check=True)

    hs.init()
    start_gloo()
    contenders = Contenders(MODELS[model]())
    steps = {name: contenders.steps[name] for name in (SIGNUM, AVERAGING, GLOO)}
    shape(unshaped)
    in_turns(steps, WARM_UP_TURNS)
    for mbit, shaping in links:
        shape(shaping)
        emit(Row(model, mbit, hs.size(), in_turns(steps, turns), 0))
    require_equal_replicas(contenders.weights)


def report(rows: dict[str, Row]) -> None:
    """A process has one transport, so each column is a job, and times gloo beside its own."""
    mpi = rows["MPI"]
    ratios = {
        "**Signum ÷ MPI's**": [row.median(SIGNUM) / mpi.median(SIGNUM) for row in rows.values()],
        "**averaging ÷ gloo's**": [r.median(AVERAGING) / r.median(GLOO) for r in rows.values()],
    }
    print_table(
        [f"{mpi.model}, {mpi.link}, ms a step", *rows],
        [[name, *(row.cell(name) for row in rows.values())] for name in mpi.seconds]
        + [[name, *(f"{ratio:.2f}" for ratio in values)] for name, values in ratios.items()],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="ResNet-50")
    parser.add_argument("--mbit", type=int, nargs="+", default=[1000], help="the links' rates")
    parser.add_argument("--turns", type=int, default=11)
    args = parser.parse_args()
    if why_not := namespaces.unavailable():
        print(f"the transports are not compared: that {why_not}")
        return
    results = {}
    with namespaces.cluster(2) as hosts:
        links = [(mbit, hosts.shaping(f"{mbit}mbit")) for mbit in args.mbit]
        task = json.dumps([args.model, args.turns, hosts.shaping("10gbit"), links])
        for name, run in TRANSPORTS.items():
            print(f"timing {args.model} over {name}", flush=True)
            results[name] = [Row(*row) for row in run(__file__, hosts, task)]
    for rows in zip(*results.values(), strict=True):
        report(dict(zip(results, rows, strict=True)))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        on_rank(*json.loads(sys.argv[2]))
    else:
        main()
