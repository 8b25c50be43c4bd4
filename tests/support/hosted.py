"""Tests whose body runs on every rank of a job on several hosts of `namespaces`.

    @on_hosts((2, 2), (3, 1))
    def test_something(layout, name): ...

A layout is the number of ranks on each host. The body gets those of the test's parameters that it
names, and runs in a folder that all ranks share; each host also has a disk `own` of its own.
"""

import functools
import inspect
import warnings
import zlib

import pytest
import torch

import horosign as hs
from support import DEVICE, forks, namespaces
from support.training import build, normal

PRELOAD = ("support.hosted", "torch.distributed.fsdp", "torch.distributed.checkpoint")
SHAPES = [(5, 27), (70,), (3,), (1, 9), (33, 40), (), (40, 33)]


class Cluster:
    """Jobs on `hosts`, one after another, on the same disks."""

    def __init__(self, hosts, job):
        self.hosts, self.job = hosts, job

    def start(self, layout, function, /, variables=None, **arguments):
        self.job.port = namespaces.unused_port()
        where = [self.hosts[number] for number, ranks in enumerate(layout) for _ in range(ranks)]
        variables = {"GLOO_SOCKET_IFNAME": namespaces.INTERFACE, **(variables or {})}
        return self.job.ranks(forks.calling(function, **arguments), where, **variables)

    def run(self, layout, function, /, **arguments):
        ranks = self.start(layout, function, **arguments)
        failures = [rank.err for rank in ranks if rank.wait()]
        assert not failures, "\n".join(sorted(failures, key=lambda text: "is lost" in text)[:2])
        return ranks


def on_hosts(*layouts):
    def decorate(body):
        names = list(inspect.signature(body).parameters)

        @functools.wraps(body)
        def test(cluster, **given):
            cluster.run(given["layout"], body, **{name: given[name] for name in names})

        kind = inspect.Parameter.KEYWORD_ONLY
        wanted = [inspect.Parameter(n, kind) for n in dict.fromkeys(["cluster", "layout", *names])]
        test.__signature__, test.body = inspect.Signature(wanted), body
        ids = ["+".join(map(str, layout)) for layout in layouts]
        return pytest.mark.parametrize("layout", layouts, ids=ids)(test)

    return decorate


def ranks_by_host():
    hosts = hs.allgather_object(hs.rank() - hs.local_rank())
    return [[rank for rank, own in enumerate(hosts) if own == host] for host in sorted(set(hosts))]


class Weights(torch.nn.Module):
    """Its forward takes the gradients that its backward is to give."""

    def __init__(self, shapes=SHAPES, dtype=torch.float32, seed=7):
        super().__init__()
        self.all = torch.nn.ParameterList(
            normal(shape, seed, n, device=DEVICE, dtype=dtype) for n, shape in enumerate(shapes)
        )

    def forward(self, gradients):
        return sum((p * g).sum() for p, g in zip(self.all, gradients, strict=True) if g is not None)


def sharded(model, **options):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=hs.host_mesh(DEVICE), **options)


def _gradient(parameter, *seed):
    """Their means over up to 5 ranks are exact."""
    generator = torch.Generator().manual_seed(zlib.crc32(repr(seed).encode()))
    return torch.randint(-2, 3, parameter.shape, generator=generator).to(parameter.dtype) * 60 / 64


def gradients(model, step, ranks=None):
    """This rank's, or the mean of those of `ranks`."""
    ranks = ranks or [hs.rank()]
    return [
        sum(_gradient(parameter, rank, n, step) / len(ranks) for rank in ranks).to(DEVICE)
        for n, parameter in enumerate(model.parameters())
    ]


def wrap(model, name, **options):
    options = {"voters": "hosts", **options}
    if isinstance(options.get("schedule"), str):
        options["schedule"] = eval(options["schedule"], vars(hs))
    return hs.DistributedOptimizer(
        build(name, model.parameters()), model.named_parameters(), **options
    )


def train(model, optimizer, steps, ranks=None):
    for step in steps:
        optimizer.zero_grad()
        model(gradients(model, step, ranks)).backward()
        optimizer.step()


def whole(model):
    """On the CPU, where the weights of ranks with different GPUs can be compared."""
    found = (p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters())
    return [weight.detach().cpu() for weight in found]


def assert_equal(ours, theirs):
    assert [
        n for n, pair in enumerate(zip(ours, theirs, strict=True)) if not torch.equal(*pair)
    ] == []


def assert_replicas_equal(model):
    assert_equal(whole(model), hs.broadcast_object(whole(model)))


def warnings_of(run):
    """Those of all ranks."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run()
    texts = [str(own.message) for own in caught if "horosign" in str(own.message)]
    return [text for own in hs.allgather_object(texts) for text in own]
