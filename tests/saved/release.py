"""Records what a release offers and computes, which later ones must match. With it installed:

python -m saved.release saved/VERSION                        (in tests/)
horosignrun -np 2 python -m saved.release saved/VERSION      (and with -np 3)
"""

import hashlib
import importlib
import inspect
import io
import itertools
import json
import math
import pickle
import sys
import tempfile
import warnings
from pathlib import Path

import torch

import horosign as hs
from support.reference import array
from support.training import SIGN_OPTIMIZERS, awkward, build, push, weights

MODULES = """horosign horosign.optim horosign.signs horosign.runner horosign.bench horosign.torch
    horosign.torch.compression horosign.torch.elastic horosign.torch.elastic.sampler
    horosign.torch.elastic.state horosign.torch.functions horosign.torch.mpi_ops
    horosign.torch.optimizer horosign.torch.sync_batch_norm horosign.common.elastic
    horosign.common.exceptions horosign.common.process_sets"""


def _arguments(function):
    def text(parameter):
        default = parameter.default
        if default is hs.global_process_set or default is hs.Compression.none:
            default = type(default).__name__
        return [parameter.name, parameter.kind.name, repr(default)]

    return list(map(text, inspect.signature(function).parameters.values()))


def _members(name, kind):
    """Those that horosign defines: torch's and Python's own change with their versions."""
    owners = [base for base in kind.__mro__ if base.__module__.startswith("horosign")]
    for key in {key for owner in owners for key in vars(owner)}:
        if key == "__init__" or not key.startswith("_"):
            member = getattr(kind, key)
            yield f"{name}.{key}", _arguments(member) if inspect.isfunction(member) else None


def interface():
    """Every public name, with its arguments if it takes any. It needs `init()`."""
    found, seen = {}, set()
    for module in map(importlib.import_module, MODULES.split()):
        names = getattr(module, "__all__", None)
        for key in [n for n in vars(module) if n[0] != "_"] if names is None else names:
            name, thing = f"{module.__name__}.{key}", getattr(module, key)
            found[name] = None
            if callable(thing) and thing not in seen:
                seen.add(thing)
                is_class = isinstance(thing, type)
                found |= _members(name, thing) if is_class else {name: _arguments(thing)}
    wrapped = hs.DistributedOptimizer(torch.optim.SGD(weights("cpu").parameters(), lr=1))
    return dict(sorted([*found.items(), *_members("a wrapped optimizer", type(wrapped))]))


class Damped(hs.optim.SignOptimizer):
    state_names = ("m",)

    def direction(self, param, grad, state, group):
        return state["m"] / 2 + grad

    def update(self, param, grad, state, group):
        state["m"].copy_(self.direction(param, grad, state, group))


# A rule, then the wrapper's options. Torch's rules get powers of two, so that no product rounds
# and a processor's fused multiply-add changes nothing.
RULES = {
    **{name: (name, {}) for name in (*SIGN_OPTIMIZERS, "Damped", "SGD")},
    "SignAdamW, sharded": ("SignAdamW", {"exchange": "sharded", "groups": 2}),
    "Signum, abstaining": ("Signum", {"abstain": True, "on_nonfinite": "zero"}),
    "SGD, in fp16": ("SGD", {"compression": hs.Compression.fp16, "on_nonfinite": "zero"}),
    "SGD, voting": ("SGD", {"op": hs.MajorityVote}),
    "Lion, averaging": ("Lion", {"op": hs.Average}),
}
SCHEDULES = {
    "synchronous": lambda: None,
    "Delayed": hs.Delayed,
    "Delayed after 2": lambda: hs.Delayed(2, local_update=False),
    "Async": lambda: hs.Async(math.inf, quorum=hs.size()),
}
RUNS = [
    f"{rule}; {schedule}; {dtype}"
    for rule, schedule, dtype in itertools.product(
        RULES, SCHEDULES, ("float32", "bfloat16", "float16")
    )
    if schedule == "synchronous" or "op" not in RULES[rule][1]
    if schedule != "Async" or RULES[rule][0] not in ("SignAdamW", "SGD")
    if dtype != "float16" or rule in ("SignAdamW", "SGD")
]


def bits_of(run, path):
    """A digest of this rank's weights and state, over ten steps with a checkpoint at `path`."""
    rule, schedule, dtype = run.split("; ")
    (name, options), is_async = RULES[rule], schedule == "Async"
    # An edit of a gradient that is a mean already made the release's replicas part.
    is_mean = schedule == "synchronous" and (name == "SGD" or options.get("op") == hs.Average)
    digest = hashlib.sha256()

    def start():
        model = weights("cpu", dtype=getattr(torch, dtype))
        groups = [{"params": [model[0]]}, {"params": [*model][1:], "weight_decay": 2**-3}]
        inner = Damped(groups, 2**-7) if name == "Damped" else build(name, groups)
        return model, hs.DistributedOptimizer(inner, schedule=SCHEDULES[schedule](), **options)

    def take_in(tensors):
        for tensor in tensors:
            digest.update(array(torch.as_tensor(tensor)).tobytes())

    model, optimizer = start()
    for step in range(10):
        if step == 5:
            hs.save_checkpoint(path, model, optimizer)
            model, optimizer = start()
            hs.load_checkpoint(path, model, optimizer)
        optimizer.param_groups[0]["lr"] = 2.0 ** -(7 + step % 3)
        optimizer.zero_grad()
        # One parameter has no gradient on rank 1, and later another has none on any rank.
        only = (0, 2) if (step, hs.rank()) == (2, 1) else (0, 1) if step == 6 else None
        push(step, make=awkward, only=only)(model)
        if step == 8 and not is_async and not is_mean:
            model[1].grad[3] = math.nan if hs.rank() == 1 else 1
        if step == 3 and not is_async:
            model[0].data.clamp_(-1, 1)
        optimizer.step()
        take_in(() if is_async else model)
    optimizer.flush()
    take_in(model)
    for parameter in model:
        take_in(value for _, value in sorted(optimizer.state[parameter].items()))
    return digest.hexdigest()[:12]


def objects():
    """One of each public class that can be pickled, in use. It needs `init()`."""
    model = torch.nn.Sequential(hs.SyncBatchNorm(2, momentum=0.5))
    model(torch.tensor([[1.0, 4.0], [3.0, 8.0]]))
    found = {"model": model}
    for name in SIGN_OPTIMIZERS:
        own = weights("cpu", [(9,)], torch.bfloat16)
        found[name] = hs.DistributedOptimizer(build(name, own.parameters()))
        push(0)(own)
        found[name].step()
    voter = hs.DistributedOptimizer(build("Signum", own.parameters()), schedule=hs.Async())
    voter.step()
    voter.flush()
    sampler = hs.elastic.ElasticSampler(range(5), seed=3)
    sampler.record_batch(0, 2)
    return found | {
        "schedules": [hs.Delayed(3, local_update=False), hs.Async(2, quorum=1)],
        "rounds": voter.recent_rounds(),
        "compression": [hs.Compression, hs.Compression.fp16, hs.Compression.none],
        "errors": [
            *(kind("why") for kind in (hs.HorosignError, hs.MismatchError, hs.RankLostError)),
            hs.NonFiniteError("why"),
            hs.elastic.HostsUpdatedInterrupt(True),
        ],
        "stats": hs.CommStats(bytes_sent=7),
        "sets": [hs.ProcessSet([2, 0]), hs.global_process_set],
        "sampler": sampler,
        "state": hs.elastic.TorchState(model, found["Lion"], sampler=sampler, epoch=4),
        "functions": {n: getattr(hs, n) for n in hs.__all__ if inspect.isfunction(getattr(hs, n))},
        "base": hs.optim.SignOptimizer,
    }


def main(folder):
    hs.init()
    warnings.simplefilter("ignore")
    if hs.size() == 1:
        lines = (f" {json.dumps(name)}: {json.dumps(value)}" for name, value in interface().items())
        (folder / "interface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
        found, file = objects(), io.BytesIO()
        torch.save(found["model"], file)
        (folder / "model.pt").write_bytes(file.getvalue())
        (folder / "objects.pickle").write_bytes(pickle.dumps(found, protocol=4))
        return
    with tempfile.TemporaryDirectory() as scratch:
        bits = {run: " ".join(hs.allgather_object(bits_of(run, f"{scratch}/c"))) for run in RUNS}
    if hs.rank() == 0:
        (folder / f"bits_{hs.size()}.json").write_text(json.dumps(bits, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
