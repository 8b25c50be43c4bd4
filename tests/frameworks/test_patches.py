"""Each function of a framework that horosign replaces gives a result that no public way does."""

import pytest


@pytest.mark.parametrize(("function", "ranks"), [("ours", 2), ("ours.__wrapped__", 1)])
def test_arguments_find_a_job_of_mpirun_only_by_our_post_init(run, function, ranks):
    source = f"""
        from transformers import TrainingArguments
        ours = TrainingArguments.__post_init__
        TrainingArguments.__post_init__ = {function}
        hs.init()
        print(TrainingArguments("out").world_size)
    """
    assert run.source(source, LOCAL_RANK=None) == [f"{ranks}\n"] * 2


@pytest.mark.parametrize(
    ("function", "backend"), [("ours", "horosign"), ("ours.__wrapped__", "gloo")]
)
def test_a_state_made_before_our_class_has_one_network_only_by_our_init(run, function, backend):
    source = f"""
        from accelerate import PartialState
        ours = PartialState.__init__
        PartialState.__init__ = {function}
        PartialState(cpu=True)
        hs.accelerate.Accelerator(cpu=True)
        print(torch.distributed.get_backend())
    """
    assert run.source(source) == [f"{backend}\n"] * 2


def test_no_argument_keeps_the_stock_trainers_logs_from_waiting(run):
    def collectives(**settings):
        first, _ = run("trainer", max_steps=3, average_tokens_across_devices=False, **settings)
        return first["collectives"][-1]

    assert collectives(stock=True, logging_steps=1) > collectives(stock=True)
    assert collectives(logging_steps=1) == collectives()


def test_no_argument_lets_a_stock_model_save_on_another_hosts_disk(apart):
    source = """
        from frameworks.stock_scripts import trainer
        trainer.main(max_steps=1)
        trainer.gpt().save_pretrained("out/stock", is_main_process=True)
        for folder in ("checkpoint-1", "stock"):
            print(os.path.exists(f"out/{folder}/model.safetensors"))
    """
    first, second = apart.source(source)
    assert first.endswith("True\nTrue\n") and second.endswith("True\nFalse\n")


def test_no_argument_keeps_the_stock_accelerator_from_running_a_registered_objects_code(run):
    source = """
        import accelerate
        from frameworks.test_resumes import Marker
        stock, ours = accelerate.Accelerator(cpu=True), hs.accelerate.Accelerator(cpu=True)
        for accelerator in (stock, ours):
            accelerator.register_for_checkpointing(Marker())
        stock.save_state("state")
        try:
            ours.load_state("state")
        except ValueError:
            print(os.path.exists("marker"))
        stock.load_state("state", load_kwargs={"weights_only": True})
        print(os.path.exists("marker"))
    """
    assert run.source(source, where=1) == ["False\nTrue\n"]


def test_no_setting_keeps_the_stock_lightning_from_starting_mpi(run):
    source = """
        import lightning
        from lightning.pytorch.plugins.environments import MPIEnvironment
        for detect in (MPIEnvironment.detect, MPIEnvironment.detect.__wrapped__):
            MPIEnvironment.detect = staticmethod(detect)
            lightning.Trainer(strategy="horosign", accelerator="cpu", devices=1)
            print("mpi4py.MPI" in sys.modules)
    """
    assert run.source(source, where=1) == ["False\nTrue\n"]
