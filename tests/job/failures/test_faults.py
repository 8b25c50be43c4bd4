"""Each fault of a rank or its link, with real processes and signals."""

import json
import re

import pytest

from job.failures.faults import HOST, Job, on

CAUGHT = on(Job("caught"))
SHRINKING = on(Job("shrinking", ranks=5, flags="--min-np 1"))
VICTIMS = pytest.mark.parametrize("victim", [0, 1])

CAUSES = {
    "raises": (1, "failed: KeyError: 'lr'"),
    "exits": (1, "has shut down, but allreduce 'gradient' waits for it"),
    "vanishes": (3, "exited with status 3"),
    "killed": (137, "was killed by SIGKILL"),
    "crashes": (139, "was killed by SIGSEGV"),
}


@CAUGHT
@VICTIMS
def test_ctrl_c_ends_a_wait_which_can_then_be_resumed(job, victim):
    assert job.noted(f"interrupt{victim}", victim).startswith("KeyboardInterrupt")
    assert [job.noted(f"resumed{victim}", rank) for rank in (0, 1)] == [2, 2]


@CAUGHT
@VICTIMS
def test_a_late_rank_is_reported_and_waited_for_past_the_timeout(job, victim):
    waiter = f"allreduce 'late{victim}' on rank {1 - victim}"
    report = rf"stalled: {waiter} has waited \d+ s for rank {victim}"
    assert re.search(report, job.stderr), job.stderr
    assert [job.noted(f"late{victim}", rank) for rank in (0, 1)] == [2, 2]


@CAUGHT
@VICTIMS
def test_a_stall_past_its_limit_raises_on_every_rank(job, victim):
    for rank in (0, 1):
        error = job.noted(f"stalled{victim}", rank)
        assert error.startswith("HorosignError: stalled past HOROSIGN_STALL_SHUTDOWN_TIME_SECONDS")
        assert re.search(rf"'evaluation' on rank {1 - victim} .* for rank {victim}", error)


@CAUGHT
@VICTIMS
def test_a_frozen_rank_is_named_by_every_later_call(job, victim):
    first, *later = job.noted(f"frozen{victim}", 1 - victim)
    assert first.startswith(f"RankLostError: rank {victim} on {HOST} does not answer")
    assert later == [first, first]


@CAUGHT
@VICTIMS
def test_without_min_np_elastic_run_says_what_is_missing(job, victim):
    assert re.match("RankLostError: .*--min-np", job.noted(f"elastic{victim}", 1 - victim))


@CAUGHT
@VICTIMS
def test_ranks_of_different_versions_are_told_so(job, victim):
    for rank in (0, 1):
        error = job.noted(f"version{victim}", rank)
        assert re.match(rf"MismatchError: .*rank {victim} on \S+ runs (horosign )?0\.0\.1", error)


@CAUGHT
def test_ranks_blocked_on_different_operations_raise_and_can_start_over(job):
    for rank in (0, 1):
        total, error = job.noted("deadlock", rank)
        assert "have blocked on different operations" in error
        assert "'only on 0'" in error and "'only on 1'" in error
        assert total == 2


@CAUGHT
def test_the_reset_limit_ends_the_retries(job):
    error, calls = job.noted("limit", 0)
    assert re.match(r"RuntimeError: .* 2 reset\(s\) \(--reset-limit", error) and calls == 2


@CAUGHT
def test_min_np_is_refused_without_ulfm(job):
    assert re.match("HorosignError: .* without ULFM", job.noted("without ULFM", 0))


@CAUGHT
def test_ranks_may_exit_with_work_pending(job):
    assert job.status == 0 and not job.left_over, job.stderr


@SHRINKING
def test_survivors_finish_the_epoch_with_equal_weights_and_every_sample(job):
    first, second = job.noted("trained", 1), job.noted("trained", 4)
    assert (first["rank"], second["rank"]) == (0, 1)
    assert first["sizes"][-2:] == second["sizes"][-2:] == [3, 2]
    # 20 samples were committed by five ranks and 12 by three; two share 69 and repeat one.
    assert set(first["seen"]) == set(range(101)) and len(first["seen"]) == 102
    assert first["seen"] == second["seen"]
    assert job.noted("weights", 1) == job.noted("weights", 4)


@SHRINKING
def test_process_sets_are_renumbered(job):
    for rank in (1, 4):
        assert job.noted("sets", rank) == [[1, [0, 1]], [2, [1]], [3, []]]
        assert job.noted("sum", rank) == 1 + 4


@SHRINKING
def test_a_later_init_is_among_the_survivors(job):
    assert job.noted("size after init", 4) == 2


@SHRINKING
def test_a_dead_rank_is_named_by_every_later_call(job):
    assert (
        job.noted("errors", 4) == [f"RankLostError: rank 0 on {HOST} is lost: its process died"] * 2
    )


@SHRINKING
def test_a_job_that_lost_ranks_succeeds_and_reports_each_once(job):
    assert job.status == 0 and not job.left_over, job.stderr
    reported = re.findall(r"^horosignrun: rank (\d) .*; going on with", job.stderr, re.MULTILINE)
    assert sorted(reported) == ["0", "1", "2", "3"]


@on(Job("restarting", flags="--max-restarts 2"))
def test_a_failed_job_is_started_again_from_its_checkpoint(job):
    assert job.status == 0, job.stderr
    assert job.noted("total", 0) == job.noted("total", 1) == 6
    assert re.search(
        r"(?s)rank 0 .*SIGKILL.*restart 1 of 2.*rank 1 .*'lr'.*restart 2 of", job.stderr
    )


@on(*(Job("waiting", "cut", v, flags="--timeout-seconds 2", launcher="hosts") for v in (0, 1)))
def test_a_cut_link_ends_the_job_on_both_sides(job):
    assert job.status != 0 and not job.left_over, job.stderr
    assert "host1" in job.last_line or "host0" in job.last_line, job.stderr


@on(
    Job("waiting", "frozen", 0, flags="--timeout-seconds 2"),
    Job("waiting", "elastic-frozen", 1, flags="--timeout-seconds 2 --min-np 1"),
)
def test_a_frozen_rank_ends_the_job_and_is_not_shrunk_away(job):
    job.check_that_it_failed_fast(after_seconds=4)
    assert f"rank {job.asked.victim} on {HOST} does not answer" in job.last_line, job.stderr
    assert ("did not all regroup within 2 s" in job.last_line) == ("--min-np" in job.asked.flags)


@on(Job("waiting", "elastic-killed", 0, flags="--min-np 2"))
def test_too_few_survivors_end_the_job(job):
    job.check_that_it_failed_fast()
    assert "too few ranks are left for --min-np 2" in job.stderr
    assert f"rank 0 on {HOST} was killed by SIGKILL" in job.last_line


@on(Job("waiting", "elastic-exits", 1, flags="--min-np 1"))
def test_elastic_run_does_not_wait_for_a_rank_that_has_exited(job):
    job.check_that_it_failed_fast()
    assert f"rank 1 on {HOST} has shut down" in job.last_line, job.stderr


FATAL = [Job("waiting", fault, victim) for fault in CAUSES for victim in (0, 1)]


@on(*FATAL)
def test_the_last_line_names_the_failed_rank_its_host_and_its_error(job):
    status, cause = CAUSES[job.asked.fault]
    job.check_that_it_failed_fast()
    assert job.last_line.startswith(f"horosignrun: rank {job.asked.victim} on {HOST} {cause}")
    assert job.status == status and job.stderr.count("horosignrun:") == 1, job.stderr


@on(*(job for job in FATAL if job.fault in ("killed", "crashes")))
def test_the_timeline_is_valid_after_a_crash(job):
    events = json.loads((job.folder / "timeline.json").read_text())["traceEvents"]
    assert any("before" in event["name"] for event in events)


@on(*(Job("waiting", fault, n % 2, launcher="mpirun") for n, fault in enumerate(CAUSES)))
def test_plain_mpirun_ends_the_job_as_fast(job):
    job.check_that_it_failed_fast()
    if job.asked.fault in ("raises", "exits"):
        assert CAUSES[job.asked.fault][1].removeprefix("failed: ") in job.stderr


@on(Job("waiting", "SIGINT", 0), Job("waiting", "SIGTERM", 1))
def test_a_signal_to_the_launcher_stops_ranks_that_wait(job):
    job.check_that_it_failed_fast()
    assert job.last_line == f"horosignrun: stopped all ranks on {job.asked.fault}"
    assert job.status == {"SIGINT": 130, "SIGTERM": 143}[job.asked.fault]
