"""`python -m horosign.bench` runs and counts bytes. Its times are not judged."""

import re

import jobs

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


def test_one_rank_is_told_how_to_start_it():
    job = jobs.run(BENCH)
    assert job.returncode == 2
    assert "horosignrun -np N" in job.stderr
