import re

from support import jobs


def test_the_sharded_example_trains_and_saves_under_torchrun(hosts, tmp_path):
    program = jobs.ROOT / "examples/sharded.py", "--steps", 30, "--checkpoint", "run", "--bf16"
    output = jobs.torchrun(hosts, tmp_path, "--nproc-per-node", 2, *program)
    found = re.search(r"loss ([\d.]+) .* 4 ranks on 2 host\(s\); a host sent ([\d.]+) MB", output)
    assert found and float(found[1]) < 3.2 and 0.5 < float(found[2]) < 0.6, output
    assert len(list(tmp_path.glob("run/*/host-?/*.distcp"))) == 4
