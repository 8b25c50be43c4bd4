"""A checkpoint outlives the death of the process that is replacing it."""

import signal

import torch

from support.jobs import run_script, with_torch

# The kernel kills a process at the very write that takes a file past its limit.
SCRIPT = """
    import resource, signal, torch, horosign as hs

    hs.init()
    hs.save_checkpoint("run.pt", values=torch.arange(10**6), epoch=1)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (4 * 10**6, 4 * 10**6))
    hs.save_checkpoint("run.pt", values=-torch.arange(10**6), epoch=2)
"""


def test_a_kill_in_the_middle_of_saving_leaves_the_previous_file_whole(tmp_path):
    job = run_script(SCRIPT, None, python=with_torch(), cwd=tmp_path)
    assert job.returncode == -signal.SIGXFSZ, job.stderr
    assert [left.stat().st_size for left in tmp_path.glob("run.pt.*.partial")] == [4 * 10**6]
    state = torch.load(tmp_path / "run.pt", weights_only=True)["ranks"][0]["state"]
    assert state["epoch"] == 1 and torch.equal(state["values"], torch.arange(10**6))
