"""When a rank asks that its CUDA tensors be staged. tests/native/engine shows what follows."""

from unittest import mock

import torch.distributed as dist

import horosign as hs
from horosign._job import session
from support.hosted import Weights, on_hosts, train, wrap


@on_hosts((2, 1))
def test_only_a_hosts_own_engine_uses_nccl_where_its_ranks_vote_together():
    model, job = Weights(), session.current()
    train(model, wrap(model, "Signum", voters="ranks"), range(1))
    assert not job.nccl_is_taken()
    model = Weights()
    optimizer = wrap(model, "Signum")
    assert job.nccl_is_taken() == (hs.local_size() > 1)
    train(model, optimizer, range(1))
    assert hs.local_size() == 1 or not job.inner.nccl_is_taken()


@on_hosts((1, 1))
def test_any_group_of_torchs_on_nccl_takes_it():
    mesh, job = hs.host_mesh("cpu"), session.current()
    assert not job.nccl_is_taken()
    configs = dist.distributed_c10d._world.pg_backend_config
    assert configs[mesh.get_group()] == str(dist.BackendConfig("gloo"))
    for backend in ("nccl", "cpu:gloo,cuda:nccl"):  # A torch without CUDA can make neither.
        with mock.patch.dict(configs, {mesh.get_group(): str(dist.BackendConfig(backend))}):
            assert job.nccl_is_taken()
