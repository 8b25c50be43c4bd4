import re

from support import jobs


def test_the_short_form_of_make_stress_passes():
    script = jobs.ROOT / "benchmarks" / "stress.py"
    job = jobs.run(["horosignrun", "-np", 2, *jobs.with_torch(), script, "--short"], timeout=400)
    assert job.returncode == 0, job.stderr
    parts = re.findall(r"^\[0\] (\w+) \(", job.stdout, re.MULTILINE)
    assert parts == ["operations", "restarts", "fork", "huge_vote", "flood", "settings"]
