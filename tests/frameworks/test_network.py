"""A job under a framework has horosign's ports, address, secret and deadline, and no others."""

import textwrap

import pytest

from frameworks.stock_scripts.runs import NO_GLOO, assert_same_weights
from support import forks

START = """
    import accelerate, lightning, transformers, torch.distributed as dist
    from frameworks.stock_scripts import lit, trainer
"""
# Each asks for Gloo by name, before horosign's class is made.
ASKING_FOR_GLOO = {
    "trainer": """
        args = transformers.TrainingArguments("out", ddp_backend="gloo", use_cpu=True)
        with args.main_process_first():
            trainer.main(ddp_backend="gloo", max_steps=1)
    """,
    "accelerate": """
        accelerate.PartialState(cpu=True, backend="gloo").wait_for_everyone()
        handlers = [accelerate.InitProcessGroupKwargs(backend="gloo")]
        hs.accelerate.Accelerator(kwargs_handlers=handlers).gather(torch.ones(1))
    """,
    "lightning": """
        lit.Regression.prepare_data = lambda _: None  # Lightning makes a group on Gloo for it.
        strategy = hs.lightning.HorosignStrategy(process_group_backend="gloo")
        lit.main(strategy=strategy, max_steps=1)
    """,
}


def script(*parts):
    return "".join(map(textwrap.dedent, (START, *parts)))


def ports(process):
    process.says("ready")
    return [port for _, port in process.listens_at()]


@pytest.mark.parametrize("framework", ASKING_FOR_GLOO)
def test_only_the_manuals_ports_are_open_even_if_gloo_is_asked_for(apart, framework):
    source = script(ASKING_FOR_GLOO[framework], f"print('ready')\n{forks.WAIT}")
    assert list(map(sorted, apart.source(source, ports, **NO_GLOO))) == [[29500, 29600], [29600]]


def test_lightnings_own_launcher_needs_no_other_port(apart):
    source = script("lit.main(devices=1, num_nodes=2, max_steps=2); print(hs.size())")
    with apart.job() as job:
        ranks = [
            job.start(source, host, NODE_RANK=number, **apart.network | NO_GLOO)
            for number, host in enumerate(apart.where)
        ]
        assert [rank.succeeds().split()[-1] for rank in ranks] == ["2", "2"]


def test_accelerate_takes_its_path_for_gpus_and_starts_no_nccl(run):
    source = """
        gpus = "nccl", accelerate.DistributedType.MULTI_GPU
        accelerate.PartialState._prepare_backend = lambda *_: gpus
        state = accelerate.PartialState()
        state.wait_for_everyone()
        own = torch.tensor([[state.process_index]])
        print(accelerate.utils.gather(own).tolist(), accelerate.utils.reduce(own, "sum").item())
    """
    found = run.source(script(source), ACCELERATE_TORCH_DEVICE="cpu", **NO_GLOO)
    assert found == ["[[0], [1]] 1\n"] * 2


def test_a_script_that_has_started_torch_distributed_keeps_its_own(run):
    source = """
        dist.init_process_group("gloo")
        trainer.main(max_steps=1)
        print(dist.get_backend(), dist.get_backend(dist.new_group(backend="gloo")))
    """
    variables = {"LOCAL_RANK": 0, "HOROSIGN_SECRET": "open sesame", **run.network}
    with run.job() as job:  # As on two hosts.
        ranks = [job.rank(script(source), n, 2, GROUP_RANK=n, **variables) for n in range(2)]
        assert all(rank.succeeds().endswith("gloo gloo\n") for rank in ranks)
    assert ranks[0].err.count("HOROSIGN_SECRET does not cover them") == 1


def test_a_stock_trainer_gets_torchs_back_end(run):
    source = "trainer.main(stock=True, max_steps=1); print(dist.get_backend(), hs.is_initialized())"
    assert all(out.endswith("gloo False\n") for out in run.source(script(source)))


def test_the_back_end_outlasts_a_shutdown_and_starts_again_after_its_end(run):
    source = """
        def total():
            dist.all_reduce(own := torch.ones(()))
            return int(own)

        accelerator = hs.accelerate.Accelerator()
        hs.shutdown()
        print(total(), hs.is_initialized())
        hs.init(process_sets=[last := hs.ProcessSet([1])])
        print(total(), last.size())
        accelerator.end_training()
        hs.accelerate.Accelerator()
        print(total(), dist.get_backend())
        hs.shutdown()
        hs.init(comm=[dist.get_rank()])
        total()
    """
    for line in run.source(script(source), forks.Process.fails, **NO_GLOO):
        assert "but this process is now rank 0 of 1" in line
    assert run.out == ["2 False\n2 1\n2 horosign\n"] * 2


@pytest.mark.parametrize("secret", [True, False], ids=["secret", "no_secret"])
def test_a_peers_object_runs_code_only_with_a_secret(apart, secret):
    source = """
        class Code:
            def __reduce__(self):
                return print, ("ran",)

        strategy = hs.lightning.HorosignStrategy()
        lit.main(strategy=strategy, max_steps=1, limit_val_batches=0, enable_progress_bar=False)
        assert strategy.broadcast({"a": torch.ones(1)})["a"] == 1
        for send in (strategy.broadcast, lambda own: dist.all_gather_object([None] * 2, own)):
            try:
                send(Code() if hs.rank() == 0 else None)
            except ValueError as error:
                print("rank 0" in str(error) and "HOROSIGN_SECRET" in str(error))
        if hs.rank() == 0:  # A sender that does not keep to the rule.
            hs._collectives.packing.trusts_peers = lambda: True
        try:
            strategy.broadcast(Code())
        except ValueError as error:
            print("rank 1 refuses" in str(error) and "HOROSIGN_SECRET" in str(error))
    """
    _, second = apart.source(script(source), **{} if secret else {"HOROSIGN_SECRET": None})
    assert second.split() == ["ran" if secret else "True"] * 3


def test_rank_0_dispatches_batches_with_no_secret(apart):
    apart.variables = {"HOROSIGN_SECRET": None}
    config = {"dispatch_batches": True}
    assert_same_weights(*apart("trainer", stream=True, max_steps=2, accelerator_config=config))


def test_a_barrier_against_a_flush_ends_at_the_deadline(run):
    source = """
        accelerator = hs.accelerate.Accelerator(schedule=hs.Local(4))
        model = torch.nn.Linear(2, 1)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
        accelerator.backward(model(torch.ones(2)).sum())
        optimizer.step()
        dist.barrier() if hs.rank() else optimizer.flush()
    """
    for line in run.source(script(source), forks.Process.fails, HOROSIGN_TIMEOUT_SECONDS=3):
        assert "torch.distributed.barrier" in line and "HOROSIGN_TIMEOUT_SECONDS" in line


def test_a_hosts_mesh_keeps_gloo_on_loopback(apart):
    first, second = apart.where
    source = f"""
        group = hs.host_mesh("cpu").get_group()
        dist.all_reduce(own := torch.tensor(hs.rank()), group=group)
        dist.all_reduce(total := own.clone())
        assert (int(own), int(total)) == (5 if hs.rank() > 1 else 1, 12)
        assert (dist.get_backend(group), dist.get_backend()) == ("gloo", "horosign")
        print("ready")
        {forks.WAIT}
    """

    def outer_ports(process):
        process.says("ready")
        return {port for address, port in process.listens_at() if address != "0100007F"}

    found = apart.source(script(source), outer_ports, [first, first, second, second])
    assert set().union(*found) == {29500, 29600, 29601}
