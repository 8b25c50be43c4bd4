"""The names, modules and signatures that a script written for Horovod relies on."""

import importlib
import inspect

import pytest

import horosign as hs
import horosign.torch as hvd
from horosign.common.exceptions import HorovodInternalError, HostsUpdatedInterrupt

MODULES = {
    "torch.mpi_ops": "init shutdown rank nccl_built start_timeline Average allreduce_async_ "
    "grouped_allgather poll synchronize join ProcessSet add_process_set global_process_set",
    "torch.functions": "broadcast_parameters broadcast_optimizer_state broadcast_object "
    "allgather_object",
    "torch.optimizer": "DistributedOptimizer",
    "torch.compression": "Compression",
    "torch.sync_batch_norm": "SyncBatchNorm",
    "common.exceptions": "HorovodInternalError",
    "common.process_sets": "ProcessSet add_process_set remove_process_set global_process_set",
    "runner": "run",
}

SIGNATURES = {
    "allreduce": "tensor average name compression op prescale_factor postscale_factor process_set",
    "allgather": "tensor name process_set",
    "broadcast": "tensor root_rank name process_set",
    "alltoall": "tensor splits name process_set",
    "reducescatter": "tensor name compression op process_set prescale_factor postscale_factor",
}


def test_both_packages_hold_the_same_objects():
    for name in set(hs.__all__) - {"elastic"}:
        assert getattr(hvd, name) is getattr(hs, name), name


@pytest.mark.parametrize("module", MODULES)
def test_each_of_horovods_modules_holds_its_names(module):
    imported = importlib.import_module(f"horosign.{module}")
    for name in MODULES[module].split():
        assert getattr(imported, name) is getattr(hs, name)


@pytest.mark.parametrize("base", SIGNATURES)
def test_every_form_has_horovods_argument_names(base):
    suffixes = ["", "_async", *(["_", "_async_"] if base in ("allreduce", "broadcast") else [])]
    for prefix in ["", *([] if base in ("broadcast", "alltoall") else ["grouped_"])]:
        for suffix in suffixes:
            names = [
                name for name in SIGNATURES[base].split() if name != "compression" or not suffix
            ]
            names[0] += "s" if prefix else ""
            assert list(inspect.signature(getattr(hvd, prefix + base + suffix)).parameters) == names


def test_ops_are_horovods_integers():
    ops = [hvd.Average, hvd.Sum, hvd.Adasum, hvd.Min, hvd.Max, hvd.Product, hvd.MajorityVote]
    assert ops == list(range(7))


def test_the_exceptions_are_runtime_errors():
    assert HorovodInternalError is hs.HorosignError and issubclass(hs.HorosignError, RuntimeError)
    interrupt = HostsUpdatedInterrupt(skip_sync=True)
    assert isinstance(interrupt, RuntimeError) and interrupt.skip_sync is True


def test_capabilities_are_known_without_init():
    assert hvd.mpi_built() is True and hvd.mpi_enabled() is True
    for query in (hvd.gloo_built, hvd.gloo_enabled, hvd.ddl_built, hvd.ccl_built, hvd.rocm_built):
        assert query() is False
    assert type(hvd.cuda_built()) is bool and type(hvd.nccl_built()) is int
    assert hvd.cuda_built() or hvd.nccl_built() == 0
