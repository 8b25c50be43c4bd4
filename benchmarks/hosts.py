"""Hosts as voters: a step beside DDP and hybrid-sharded FSDP2, a rank's memory, and the loss."""

import ctypes
import math
import tempfile
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import horosign as hs
import language_model
from benchmarks import sized
from benchmarks.harness import Hosts, largest, peak_mb, resident_mb, run
from benchmarks.quality import label
from benchmarks.recipes import FP16, MUON_LOCAL, SEEDS, VOTE, Recipe
from benchmarks.report import print_columns, print_table
from benchmarks.runs import measure, trial_of
from benchmarks.step import column, medians, time_steps
from benchmarks.tasks import LANGUAGE_MODEL
from benchmarks.workloads import LR, MOMENTUM, Replay, ddp, random_tensors, shapes_of, stepper

TURNS = {1000: 7, 100: 3}  # By Mbit/s.
LAYERS = 16  # That FSDP2 gathers and reduces one at a time, so that it can overlap them.
M_MMAP_THRESHOLD = -3
HYBRID, OURS = "hybrid-sharded FSDP2, fp16 gradients", 'Signum, voters="hosts"'


def _sharded(model: Any, layers: Any, **options: Any) -> Any:
    for layer in layers:
        fully_shard(layer, **options)
    return fully_shard(model, **options)


class _Contenders:
    def __init__(self) -> None:
        shapes = shapes_of("ResNet-50")
        gradients, each = random_tensors(shapes, 1 + hs.rank()), math.ceil(len(shapes) / LAYERS)

        def model() -> Any:
            weights, firsts = random_tensors(shapes, seed=0), range(0, len(shapes), each)
            layers = (Replay(weights[n : n + each], gradients[n : n + each]) for n in firsts)
            return torch.nn.Sequential(*layers, torch.nn.Identity())

        def sharded(mesh: Any, **options: Any) -> Any:
            whole = model()
            # Gathered weights are kept for backward, which is the faster way.
            return _sharded(whole, whole[:-1], mesh=mesh, reshard_after_forward=False, **options)

        def sgd(model: Any, fused: bool) -> Callable[[], None]:
            return stepper(model, torch.optim.SGD(model.parameters(), LR, MOMENTUM, fused=fused))

        def signum(model: Any, voters: Any) -> Callable[[], None]:
            rule = hs.optim.Signum(model.parameters(), LR)
            return stepper(model, hs.DistributedOptimizer(rule, voters=voters))

        replicated, ours = ddp(model(), fp16=True), model()
        both = init_device_mesh("cpu", (2, 2), mesh_dim_names=("across", "inside"))
        hybrid = sharded(both, mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.half))
        self.weights = list(ours.parameters())
        self.steps = {
            FP16: sgd(replicated, fused=True),
            HYBRID: sgd(hybrid, fused=False),  # torch has no fused SGD for sharded weights.
            'Signum, voters="ranks"': signum(model(), "ranks"),
            OURS: signum(ours, "hosts"),
            f"{OURS}, FSDP2": signum(sharded(hs.host_mesh("cpu")), "hosts"),
        }


def step() -> None:
    links, columns = run(Hosts(2, slots=2), time_steps, _Contenders, TURNS), {}
    for mbit, seconds in zip(TURNS, links, strict=True):
        own = medians(seconds)
        peer = min(own[FP16], own[HYBRID])
        ratios = {f"better peer ÷ {name}": peer / own[name] for name in own if OURS in name}
        columns[f"{mbit} Mbit/s"] = column(seconds, ratios)
    print_columns("ResNet-50, 2 hosts of 2 ranks, ms a step", columns)


def _megabytes(voters: Any, way: str, folder: str) -> list[float]:
    # Otherwise glibc carves tensors out of its heap, and the peak is that of the heap's holes.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 17)
    with torch.device("meta"):
        model = language_model.Transformer(width=768, layers=sized(24, quick=1))
    if way == "sharded":
        _sharded(model, model.blocks, mesh=hs.host_mesh("cpu"))
    model.to_empty(device="cpu")
    for tensor in model.state_dict(keep_vars=True).values():
        torch.nn.init.constant_(tensor, 0.01)
    model.bias.zero_()
    optimizer = hs.DistributedOptimizer(hs.optim.SignAdamW(model.parameters()), voters=voters)
    before = resident_mb()
    for _ in range(3):
        language_model.loss_of(model, torch.randint(256, (1, 9))).backward()
        optimizer.step()
        optimizer.zero_grad()
    found = [resident_mb() - before, peak_mb()]
    if voters == "hosts":  # Otherwise rank 0 collects the state of all, which is no fair peer.
        hs.save_checkpoint(f"{folder}/{way}", model, optimizer)
        found.append(peak_mb())
    return list(map(largest, found))


def memory() -> None:
    ways, host = [("ranks", "whole"), ("hosts", "whole"), ("hosts", "sharded")], Hosts(slots=4)
    with tempfile.TemporaryDirectory() as folder:
        found = {way: run(host, _megabytes, *way, folder) for way in ways}
    state, peak = found["ranks", "whole"]
    rows = []
    for (voters, way), own in found.items():
        pairs = zip(own, (state, peak, peak), strict=False)
        rows.append([f'voters="{voters}", {way}', *(f"{a:.0f} ({a / b:.2f})" for a, b in pairs)])
    title = "MB on the fullest of a host's 4 ranks"
    print_table([title, "Optimizer", "Peak in training", "Peak in saving"], rows)


def loss() -> None:
    rows = []
    for start in (Recipe(VOTE, "signadamw"), Recipe(VOTE, "signmuon"), MUON_LOCAL):
        recipe = replace(start, lr=language_model.RATES[start.optimizer])
        two = trial_of(LANGUAGE_MODEL, recipe, hosts=2, slots=1)
        few = [measure(replace(two, seed=seed)).loss for seed in SEEDS]
        many = measure(replace(two, recipe=replace(recipe, voters="hosts"), slots=8)).loss
        spread = f"{few[0]:.3f} ({min(few):.3f} to {max(few):.3f})"
        rows.append([label(recipe), spread, f"{many:.3f} ({many / few[0] - 1:+.1%})"])
    print_table(["Held-out loss", "2 ranks (range of 3 seeds)", "16 ranks on 2 hosts"], rows)


PARTS = [step, memory, loss]
