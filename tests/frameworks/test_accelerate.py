import pytest

from frameworks.stock_scripts.runs import assert_same_weights


def test_an_overflow_on_one_rank_holds_back_every_scheduler(run):
    records = run("accelerate", overflow=True)
    assert_same_weights(*records)
    # Accelerate steps a scheduler once for each rank.
    assert [(own["scheduled"], own["metrics"]["skipped_steps"]) for own in records] == [(22, 1)] * 2


def test_under_local_an_overflow_leaves_the_schedulers_in_step(run):
    records = run("accelerate", overflow=True, schedule="local", optimizer="adamw")
    assert_same_weights(*records)
    found = [(own["scheduled"], own["metrics"]["skipped_steps"]) for own in records]
    assert found == [(24, 1), (24, 0)]


def test_saving_on_the_main_process_alone_is_an_error_and_no_hang(run):
    first, _ = run.failure("accelerate", {"HOROSIGN_TIMEOUT_SECONDS": 4}, saves_alone=True)
    assert "call it outside `if accelerator.is_main_process`" in first


@pytest.mark.parametrize("rival", ["DeepSpeed", "FSDP"])
def test_what_accelerate_launch_has_switched_on_is_refused(run, rival):
    lines = run.failure("accelerate", {f"ACCELERATE_USE_{rival.upper()}": "true"})
    assert all(f"{rival} sends gradients itself" in line for line in lines)


def test_a_state_that_has_missed_the_job_is_refused(run):
    source = "import accelerate; accelerate.PartialState(); hs.accelerate.Accelerator()"
    lines = run.source(source, lambda process: process.fails())
    assert "for rank 0 of 1, but horosign for rank 1 of 2" in lines[1]


START = """
        import pickle, frameworks.stock_scripts as common
        from torch.utils.data import DataLoader
        accelerator = hs.accelerate.Accelerator(schedule=hs.Local(2))
        model = accelerator.prepare(common.network())
"""


def test_a_model_alone_loads_from_a_checkpoint(run):
    run("accelerate")
    source = START + "        accelerator.load_state('out/epoch0'); print(model[0].bias.sum())"
    first, second = run.source(source)
    assert first == second != ""


def test_a_stream_of_whole_batches_is_shared_out_and_pickles(run):
    source = f"""{START}
        loader = accelerator.prepare(DataLoader(common.Stream(torch.arange(8).view(4, 2)), None))
        print([batch.tolist() for batch in pickle.loads(pickle.dumps(loader))])
    """
    assert run.source(source) == ["[[0, 1], [4, 5]]\n", "[[2, 3], [6, 7]]\n"]


def test_under_local_saving_on_the_main_process_alone_is_explained(run):
    first, _ = run.failure("accelerate", schedule="local", saves_alone="in the middle")
    assert "not on the main process alone" in first
