"""No hang and no false failure, whenever and however a rank leaves or is interrupted."""

import re

import pytest

from job.failures.faults import HOST, Job, on

INTERRUPTED = on(Job("interrupted"))
STALL_LIMITS = (
    "-x HOROSIGN_STALL_CHECK_TIME_SECONDS=1 -x HOROSIGN_STALL_SHUTDOWN_TIME_SECONDS=1 "
    "-x HOROSIGN_TIMEOUT_SECONDS=3"
)


@INTERRUPTED
@pytest.mark.parametrize("call", ["submit", "named submit", "poll", "synchronize", "shutdown"])
def test_an_interrupt_at_any_bytecode_loses_and_repeats_nothing(job, call):
    assert job.noted(call, 0) > 100  # The interrupts that were tried.


@INTERRUPTED
def test_a_rank_may_succeed_long_before_another(job):
    assert job.status == 0 and not job.left_over, job.stderr
    assert job.noted("child", 0) == 7
    assert "TimeoutError: a forgotten alarm" in job.stderr


@on(Job("dwindling", ranks=3, flags="--min-np 1"))
def test_under_min_np_the_others_go_on_after_a_failing_or_sudden_exit(job):
    assert job.status == 0 and not job.left_over, job.stderr
    assert job.noted("size", 0) == 1
    assert f"rank 2 on {HOST} exited with status 4" in job.stderr


@on(
    Job("leaving", "before-init", 1, flags="--min-np 1"),
    Job("leaving", "before-init", 0, launcher="mpich"),
    Job("leaving", "after-mpi4py-before-init", 0),
    Job("leaving", "between-inits", 1),
)
def test_init_does_not_wait_for_a_rank_that_has_exited(job):
    job.check_that_it_failed_fast()
    gone, waiting = job.asked.victim, 1 - job.asked.victim
    cause = f"rank {gone} on {HOST} has exited, but init() on rank {waiting} waits for it"
    assert job.last_line.startswith(f"horosignrun: {cause}"), job.stderr


@on(Job("leaving", "before-init", 1, flags=STALL_LIMITS, launcher="mpirun"))
def test_under_plain_mpirun_a_waiting_init_is_a_stall(job):
    job.check_that_it_failed_fast(after_seconds=3)
    assert re.search(r"stalled: init\(\) on rank 0 .*\n(?s:.*)fatal: .*STALL_SHUTDOWN", job.stderr)


@on(Job("leaving", "status", 0), Job("leaving", "mpi4py-message", 1, launcher="mpirun"))
def test_a_failing_exit_ends_the_job_while_others_work_and_is_still_orderly(job):
    job.check_that_it_failed_fast()
    if job.asked.fault == "status":
        assert (job.status, job.last_line) == (
            3,
            f"horosignrun: rank 0 on {HOST} exited with status 3",
        )
    else:
        assert job.status == 1 and "my data is corrupt" in job.stderr
    job.noted("own handler", job.asked.victim)
    assert (job.folder / "log").read_text() == "never flushed"


@on(Job("leaving", "own-excepthook", 1, launcher="mpich"))
def test_an_exception_ends_the_job_even_if_the_script_has_replaced_the_excepthook(job):
    job.check_that_it_failed_fast()
    assert job.last_line == f"horosignrun: rank 1 on {HOST} failed: KeyError: 'lr'"
