"""`python -m horosign.bench` counts bytes, and finds the link that a test has shaped."""

import re

import pytest

from support import jobs

BENCH = [*jobs.with_torch(), "-m", "horosign.bench"]


def test_it_reports_each_exchange_and_estimates_a_step():
    job = jobs.run(["horosignrun", "-np", 2, *BENCH, "--parameters", "1e6"])
    assert job.returncode == 0, job.stderr
    sent = dict(re.findall(r"\] (\w+ \w+) +262,144 +([\d.]+)", job.stdout))
    bits = {name: round(float(mb) * 8e6 / 262_144, 1) for name, mb in sent.items()}
    assert bits == {"vote allgather": 1, "vote sharded": 1.5, "fp32 allreduce": 32}
    assert "a step of 1,000,000 parameters" in job.stdout
    estimates = re.findall(r"\] (Signum|SignAdamW|torch AdamW) .* [\d.]+ +[\d.]+\n", job.stdout)
    assert estimates == ["Signum", "SignAdamW", "torch AdamW"]


def test_across_hosts_it_measures_the_link_and_gives_a_line_to_paste():
    with jobs.cluster(2, rate="20mbit", round_trip=0.05) as hosts:
        flags = ["--parameters", "1e9", "--step-seconds", "0.01"]
        job = jobs.run(hosts.horosignrun([*BENCH, *flags], slots=2), timeout=240)
    assert job.returncode == 0, job.stderr
    link = re.search(r"carries ([\d.]+) Mbit/s, with a round trip of ([\d.]+) ms", job.stdout)
    mbit, round_trip_ms = map(float, link.groups())
    # So slow a link sets these times, even on a busy machine. A factor of two falls outside.
    assert 12 < mbit < 30 and 45 < round_trip_ms < 90, job.stdout
    # The link bounds each recipe, so a step takes as long as its bits for each parameter do.
    for recipe, bits in {"DDP with fp16": 16 * 3 / 2, "a vote": 1, "Local(4)": 1.25 / 4}.items():
        (ms,) = re.findall(rf"{re.escape(recipe)}  +([\d.]+)", job.stdout)
        on_the_wire_ms = bits * 1e9 / (mbit * 1e6) * 1e3
        assert 0.99 * on_the_wire_ms < float(ms) < 1.5 * on_the_wire_ms, job.stdout
    assert re.search(r'hs.Local\(44, 1.1, 0.4.*, voters="hosts"\)', job.stdout)
    assert re.search(r'Trainer\(.*voters="hosts", muon=True\)', job.stdout)
    assert "hs.Swarm" in job.stdout


@pytest.mark.parametrize("seconds", ["0", "nan"])
def test_a_step_of_no_length_is_refused(seconds):
    job = jobs.run([*BENCH, "--step-seconds", seconds])
    assert job.returncode == 2
    assert "--step-seconds must be" in job.stderr


def test_one_rank_is_told_how_to_start_it():
    job = jobs.run(BENCH)
    assert job.returncode == 2
    assert "horosignrun -np N" in job.stderr
