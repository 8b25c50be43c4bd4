"""Under a schedule, a rank that is late, gone or dead is named, and the survivors go on."""

import json
import re

import torch

from support.jobs import run_script, with_torch

SETUP = """
    import json, os, signal, sys, threading, time
    from pathlib import Path
    import torch
    import horosign as hs

    def wrap(schedule, rule=hs.optim.Signum):
        torch.manual_seed(0)
        model = torch.nn.Linear(20, 5)
        return model, hs.DistributedOptimizer(rule(model.parameters(), lr=1e-2), schedule=schedule)

    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.randn(20) + hs.rank()).square().sum().backward()
        optimizer.step()
"""


def test_a_late_rank_is_reported_and_one_that_has_left_is_an_error(tmp_path):
    source = """
    log = Path(os.environ["LOG"])
    hs.init()
    if hs.rank() == 0:
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
    for schedule, name in ((hs.Delayed(), "delayed step"), (hs.Async(), "asynchronous vote")):
        hs.init()
        pair = wrap(schedule)
        while hs.rank() == 1 and name not in log.read_text():
            time.sleep(0.05)
        for _ in range(3):
            step(*pair)
        hs.barrier()
        try:
            while hs.rank() == 0:
                step(*pair)
        except hs.HorosignError as error:
            print(error)
        hs.shutdown()

    hs.init()
    model, optimizer = wrap(hs.Async(0.5, quorum=1))
    for turn in (0, 1, 0, 0):
        if hs.rank() == turn:
            step(model, optimizer)
        hs.barrier()
    """
    log = tmp_path / "log"
    log.touch()
    env = {"LOG": str(log), "HOROSIGN_STALL_CHECK_TIME_SECONDS": "0.5"}
    job = run_script(
        SETUP + source, 2, flags=["--comm-info"], python=with_torch(), env=env, timeout=240
    )
    text = log.read_text()
    assert job.returncode == 0, job.stderr + text
    for name in ("delayed step", "asynchronous vote"):
        assert re.search(
            rf"the {name} of the \d\w\w optimizer on rank 0 has waited \d+ s for rank 1", text
        )
    assert len(re.findall(r"rank 1 on \S+ has shut down", job.stdout)) == 2
    assert re.search(r"discarded +1 ballots of rank 1\n", text)


def test_under_every_schedule_a_rank_says_which_frozen_one_it_waits_for(tmp_path):
    """Each rank is frozen in its turn, the sequencer too, until the other has named it."""
    source = """
    hs.init()
    log = Path(os.environ["LOGS"], str(hs.rank()))
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    pids = hs.allgather_object(os.getpid())

    def thaw(rank):
        text = f"rank {1 - rank} waits for rank {rank} on"
        while text not in log.read_text():
            time.sleep(0.02)
        log.write_text("")
        os.kill(pids[rank], signal.SIGCONT)

    for frozen, schedule in zip((1, 0, 0, 0), (hs.Local(4), hs.Local(4), hs.Delayed(), hs.Async())):
        pair = wrap(schedule)
        step(*pair)
        if hs.rank() == frozen:
            os.kill(os.getpid(), signal.SIGSTOP)
        else:
            threading.Thread(target=thaw, args=[frozen]).start()
        for _ in range(3):
            step(*pair)
        pair[1].flush()
    print("thawed")
    """
    env = {"LOGS": str(tmp_path), "HOROSIGN_STALL_CHECK_TIME_SECONDS": "0.3"}
    job = run_script(SETUP + source, 2, python=with_torch(), env=env)
    assert (job.returncode, job.stdout.count("thawed")) == (0, 2), job.stdout + job.stderr


def test_a_rank_that_serves_several_optimizers_is_found_in_a_deadlock():
    source = """
    hs.init()
    pairs = [wrap(hs.Local(2)) for _ in range(2)]
    try:
        hs.barrier() if hs.rank() else pairs[0][1].flush()
    except hs.HorosignError as error:
        print(error)
    """
    job = run_script(SETUP + source, 2, python=with_torch(), env={"HOROSIGN_TIMEOUT_SECONDS": "2"})
    assert job.stdout.count("ranks 0, 1 have blocked on different operations") == 2, job.stderr


def test_the_survivors_of_a_dead_rank_end_with_identical_replicas(tmp_path):
    source = """
    hs.init()
    pairs = [
        wrap(hs.Delayed(2), hs.optim.SignAdamW),
        wrap(hs.Delayed(), torch.optim.SGD),
        wrap(hs.Async(quorum=3)),
        wrap(hs.Local(4, 0.8, 0.6, delay=2, warmup_steps=1), hs.optim.Muon),
    ]
    kept = {f"thing{i}": thing for i, thing in enumerate(sum(pairs, ()))}
    first_rank, starts = hs.rank(), []

    def weights():
        return [[p.tolist() for p in model.parameters()] for model, _ in pairs]

    @hs.elastic.run
    def train(state):
        starts.append({"size": hs.size(), "step": state.steps, "weights": weights()})
        while state.steps < 12:
            if hs.size() == 3 and hs.rank() == 0 and state.steps == 7:
                os.kill(os.getpid(), signal.SIGKILL)
            for pair in pairs:
                step(*pair)
            state.steps += 1
            if state.steps % 3 == 0:
                state.commit()
        for _, optimizer in pairs:
            optimizer.flush()

    train(hs.elastic.TorchState(steps=0, **kept))
    Path(str(first_rank)).write_text(json.dumps({"starts": starts, "end": weights()}))
    for pair in pairs:
        step(*pair)
    hs.barrier()
    """
    flags = ["--min-np", 2]
    job = run_script(SETUP + source, 3, flags=flags, python=with_torch(), cwd=tmp_path, timeout=240)
    assert job.returncode == 0, job.stdout + job.stderr
    assert re.search(r"rank 0 on \S+ was killed by SIGKILL.*; going on with 2", job.stderr)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "2"]
    ours, theirs = (json.loads((tmp_path / rank).read_text()) for rank in "12")
    assert ours == theirs
    began, resumed = ours["starts"]
    assert (began["size"], began["step"], resumed["size"]) == (3, 0, 2)
    # The death may reach a survivor before it has committed the sixth step.
    assert resumed["step"] in (3, 6)
    # Replicas that had stood still, or gone back to the start, would be identical too.
    for at_first, at_recovery, at_last in zip(
        began["weights"], resumed["weights"], ours["end"], strict=True
    ):
        assert at_first != at_recovery != at_last != at_first
        assert all(torch.tensor(values).isfinite().all() for values in at_last)
    assert job.stderr.count("call optimizer.flush()") == 1, job.stderr


def test_a_slow_ranks_samples_survive_its_death_and_a_failing_exit_does_not_warn():
    source = """
    def main():
        hs.init()
        weight = torch.nn.Parameter(torch.zeros(12))
        optimizer = hs.optim.SignSGD([weight], lr=1)
        optimizer = hs.DistributedOptimizer(optimizer, schedule=hs.Async(float("inf"), quorum=1))
        sampler = hs.elastic.ElasticSampler(range(12))

        @hs.elastic.run
        def train(state):
            is_slow = (hs.size(), hs.rank()) == (3, 0)
            for index, sample in enumerate(sampler):
                if not is_slow or index < 2:
                    weight.grad = torch.eye(12)[sample]
                    optimizer.step()
                    sampler.record_batch(index, 1)
                    state.commit()
                hs.barrier()
            if is_slow:
                os.kill(os.getpid(), signal.SIGKILL)
            optimizer.flush()

        train(hs.elastic.TorchState(torch.nn.ParameterList([weight]), optimizer, sampler=sampler))
        print("lost", int((weight == 0).sum()), flush=True)
        optimizer.step()
        hs.barrier()
        sys.exit(3)

    main()
    """
    job = run_script(SETUP + source, 3, flags=["--min-np", 2], python=with_torch(), timeout=240)
    assert job.stdout.count("lost 0") == 2, job.stdout + job.stderr
    assert job.returncode and "optimizer.flush()" not in job.stderr, job.stderr
