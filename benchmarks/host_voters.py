"""Hosts as voters: a step beside DDP and hybrid-sharded FSDP2, a rank's memory, and the loss.

python benchmarks/host_voters.py step|memory|loss
"""

from __future__ import annotations

import ctypes
import functools
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import horosign as hs
import language_model
from contenders import LR, MOMENTUM
from harness import emit, in_turns, print_table, run_ranks, start_gloo
from quality_runs import LANGUAGE_MODEL, SEEDS, Contender, Tuning
from quality_study import Study
from support import namespaces
from workloads import Replay, random_tensors, resnet50, train_step

TURNS = {1000: 7, 100: 3}  # By Mbit/s.
LAYERS = 16  # That FSDP2 gathers and reduces one at a time, so that it can overlap them.
M_MMAP_THRESHOLD = -3
PEERS = "DDP fp16", "hybrid-sharded FSDP2, fp16 gradients"
OURS = 'Signum, voters="hosts"'
RECIPES = {
    "SignAdamW": Contender("signadamw"),
    "SignMuon": Contender("signmuon"),
    "Muon, Local(16, 0.8, 0.6)": Contender("muon", 16, 0.8, 0.6),
}


def _sharded(model: Any, layers: Any, **options: Any) -> Any:
    for layer in layers:
        fully_shard(layer, **options)
    return fully_shard(model, **options)


def _contenders() -> dict[str, Callable[[], None]]:
    shapes = resnet50()
    gradients, each = random_tensors(shapes, seed=1 + hs.rank()), -(-len(shapes) // LAYERS)

    def model() -> Any:
        weights, firsts = random_tensors(shapes, seed=0), range(0, len(shapes), each)
        layers = (Replay(weights[n : n + each], gradients[n : n + each]) for n in firsts)
        return torch.nn.Sequential(*layers, torch.nn.Identity())

    def sharded(mesh: Any, **options: Any) -> Any:
        whole = model()
        # Gathered weights are kept for backward, which is the faster way.
        return _sharded(whole, whole[:-1], mesh=mesh, reshard_after_forward=False, **options)

    def step(model: Any, voters: Any = None) -> Callable[[], None]:
        fused = model is ddp  # torch has no fused SGD for sharded weights.
        optimizer: Any = torch.optim.SGD(model.parameters(), LR, MOMENTUM, fused=fused)
        if voters:
            rule = hs.optim.Signum(model.parameters(), LR)
            optimizer = hs.DistributedOptimizer(rule, voters=voters)

        def take() -> None:
            train_step(model, optimizer)
            optimizer.zero_grad()

        return take

    ddp = torch.nn.parallel.DistributedDataParallel(
        model(), gradient_as_bucket_view=True, init_sync=False
    )
    ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)
    both = init_device_mesh("cpu", (2, 2), mesh_dim_names=("across", "inside"))
    return {
        PEERS[0]: step(ddp),
        PEERS[1]: step(sharded(both, mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.half))),
        'Signum, voters="ranks"': step(model(), "ranks"),
        OURS: step(model(), "hosts"),
        f"{OURS}, FSDP2": step(sharded(hs.host_mesh("cpu")), "hosts"),
    }


def step_on_rank(*shapings: str) -> None:
    start_gloo()
    in_turns(steps := _contenders(), 4)
    for shaping, turns in zip(shapings, TURNS.values(), strict=True):
        if hs.rank() == 0:
            subprocess.run(["sh", "-ec", shaping], check=True)
        emit({name: statistics.median(own) for name, own in in_turns(steps, turns).items()})


def step(hosts: namespaces.Cluster) -> None:
    shapings = [hosts.shaping(f"{mbit}mbit") for mbit in TURNS]
    links = run_ranks(__file__, hosts, "step", *shapings, slots=2)
    rows = [[name, *(f"{link[name] * 1e3:.0f}" for link in links)] for name in links[0]]
    for name in (OURS, f"{OURS}, FSDP2"):
        ratios = (min(link[peer] for peer in PEERS) / link[name] for link in links)
        rows.append([f"**better peer ÷ {name}**", *(f"{ratio:.1f}" for ratio in ratios)])
    header = ["ResNet-50, 2 hosts of 2 ranks, ms a step", *(f"{mbit} Mbit/s" for mbit in TURNS)]
    print_table(header, rows)


def _megabytes(field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) * 1024 / 1e6


def _resident() -> float:
    ctypes.CDLL(None).malloc_trim(0)
    return _megabytes("VmRSS")


def memory_on_rank(voters: Any, way: str, folder: str) -> None:
    # Otherwise glibc carves tensors out of its heap, and the peak is that of the heap's holes.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 17)
    with torch.device("meta"):
        model = language_model.Transformer(width=768, layers=24)
    if way == "sharded":
        _sharded(model, model.blocks, mesh=hs.host_mesh("cpu"))
    model.to_empty(device="cpu")
    for tensor in model.state_dict(keep_vars=True).values():
        torch.nn.init.constant_(tensor, 0.01)
    model.bias.zero_()
    rule = hs.optim.SignAdamW(model.parameters())
    optimizer, before = hs.DistributedOptimizer(rule, voters=voters), _resident()
    for _ in range(3):
        language_model.loss_of(model, torch.randint(256, (1, 9))).backward()
        optimizer.step()
        optimizer.zero_grad()
    found = [_resident() - before, _megabytes("VmHWM")]
    if voters == "hosts":  # Otherwise rank 0 collects the state of all, which is no fair peer.
        Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
        hs.save_checkpoint(Path(folder, way), model, optimizer)
        found.append(_megabytes("VmHWM"))
    emit(hs.allreduce(torch.tensor(found), op=hs.Max).tolist())


def memory(_: namespaces.Cluster) -> None:
    ways = [("ranks", "whole"), ("hosts", "whole"), ("hosts", "sharded")]
    with tempfile.TemporaryDirectory() as folder:
        found = [run_ranks(__file__, 4, "memory", *way, folder)[0] for way in ways]
    wholes = [found[0][0], found[0][1], found[0][1]]
    print_table(
        [
            "MB on the fullest of a host's 4 ranks",
            "Optimizer",
            "Peak in training",
            "Peak in saving",
        ],
        (
            [
                f'voters="{voters}", {way}',
                *(f"{mb:.0f} ({mb / whole:.2f})" for mb, whole in zip(own, wholes, strict=False)),
            ]
            for (voters, way), own in zip(ways, found, strict=True)
        ),
    )


def loss_on_rank(voters: Any, seeds: str) -> None:
    lm = language_model
    study = Study(LANGUAGE_MODEL, lm.Transformer, lm.load(), lm.loss_of)
    for contender in RECIPES.values():
        tuning = Tuning(lm.RATES[contender.optimizer])
        emit([study.measure(contender, tuning, seed, voters).loss for seed in SEEDS[: int(seeds)]])


def loss(hosts: namespaces.Cluster) -> None:
    run = functools.partial(run_ranks, __file__, hosts, "loss")
    two, sixteen = run("ranks", "3"), run("hosts", "1", slots=8)
    print_table(
        ["Held-out loss", "2 ranks (range of 3 seeds)", "16 ranks on 2 hosts"],
        (
            [
                name,
                f"{few[0]:.3f} ({min(few):.3f} to {max(few):.3f})",
                f"{many:.3f} ({many / few[0] - 1:+.1%})",
            ]
            for name, few, (many,) in zip(RECIPES, two, sixteen, strict=True)
        ),
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        hs.init()
        globals()[f"{sys.argv[2]}_on_rank"](*sys.argv[3:])
    elif why_not := namespaces.unavailable():
        print(f"hosts as voters are left out: that {why_not}")
    else:
        with namespaces.cluster(2) as cluster:
            for part in sys.argv[1:]:
                {"step": step, "memory": memory, "loss": loss}[part](cluster)
