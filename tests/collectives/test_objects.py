"""Whose pickles a rank reads. The markers here only make a folder."""

import pytest

PRELUDE = """
import argparse, pathlib
class Marker:
    def __reduce__(self):
        return os.mkdir, ("marker",)
class Label:
    def __init__(self, number):
        self.number = number
class Module(torch.nn.Module):
    def __init__(self, extra):
        super().__init__()
        self.weight, self.extra = torch.nn.Parameter(torch.ones(1)), extra
    def get_extra_state(self):
        return self.extra
    def set_extra_state(self, extra):
        self.extra = extra
hs.init()
def in_extra_state(value):
    module = Module(None if hs.rank() else value)
    hs.broadcast_parameters(module.state_dict(), 0)
    return module.extra
def in_optimizer(value):
    optimizer = torch.optim.SGD(Module(None).parameters())
    optimizer.param_groups[0]["own"] = None if hs.rank() else value
    hs.broadcast_optimizer_state(optimizer, 0)
    return optimizer.param_groups[0]["own"]
def in_elastic_state(value):
    return hs.elastic.run(lambda state: state.own)(hs.elastic.TorchState(own=value))
def in_allgather(value):
    return hs.allgather_object(None if hs.rank() else value)[0]
WAYS = [hs.broadcast_object, in_allgather, in_extra_state, in_optimizer, in_elastic_state]
def refusal(way, value):
    try:
        way(value)
    except ValueError as error:
        return str(error)
"""
UNTRUSTED = """
for way in WAYS:
    got = way(argparse.Namespace(out=pathlib.Path(str(hs.rank())), tensor=torch.ones(2)))
    assert got.out.name == "0" and got.tensor.tolist() == [1, 1]
    (error,) = set(hs.allgather_object(refusal(way, Label(1))))
    assert "rank 0" in error and "__main__.Label" in error and "HOROSIGN_SECRET" in error, error
    with torch.serialization.safe_globals([Label]):
        assert way(Label(hs.rank())).number == 0
hs.barrier()
if hs.rank() == 0:  # A mock peer, which sends pickles all the same.
    from horosign._job import session
    session.current().group.trusts_peers = True
for way in (hs.broadcast_object, in_extra_state, in_optimizer):
    error = refusal(way, Marker())
    assert hs.rank() == 0 or "HOROSIGN_SECRET" in error, error
"""
TRUSTED = """
for way in WAYS:
    assert way(Label(hs.rank())).number == 0
import pickle
from horosign._collectives import objects, plain
if hs.rank() == 0:  # A mock peer, whose share of horosign's own traffic is a pickle.
    plain.dumps = lambda *_: pickle.dumps(Marker())
assert "refuses what rank 0" in refusal(lambda value: objects.allgather_plain(value, "a test"), 1)
"""


@pytest.mark.parametrize(
    ("hosts", "secret", "source"),
    [
        pytest.param((0, 1), None, UNTRUSTED, id="two hosts"),
        pytest.param((0, 1), "sesame", TRUSTED, id="a secret"),
        pytest.param((0, 0), None, TRUSTED, id="one host", marks=pytest.mark.long),
    ],
)
def test_pickles_pass_only_on_one_host_or_with_a_secret(job, hosts, secret, source):
    ranks = [
        job.rank(PRELUDE + source, rank, 2, GROUP_RANK=host, HOROSIGN_SECRET=secret)
        for rank, host in enumerate(hosts)
    ]
    for rank in ranks:
        rank.succeeds()
    assert not (job.folder / "marker").exists()
