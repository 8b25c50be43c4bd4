"""Jobs under the real torchrun, with one agent on each host of `namespaces`."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

from support import jobs

# The Python that starts without MPI. `make check-torchrun` names one that has none.
PYTHON = os.environ.get("HOROSIGN_TEST_PYTHON", sys.executable)
LIMIT_SECONDS = 600
# The language model, which then tells its weights' digest and whether MPI was ever loaded.
LANGUAGE_MODEL = f"""
import hashlib, sys
sys.path.insert(0, {str(jobs.ROOT / "examples")!r})
import common, language_model, horosign as hs

def finish(args, model, result, finish=common.finish):
    finish(args, model, result)
    weights = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
    has_mpi = "libmpi" in open("/proc/self/maps").read()
    common.say(f"ended: {{hs.size()}} {{hashlib.sha256(weights).hexdigest()}} {{has_mpi}}")

common.finish = finish
language_model.main()
"""


@contextlib.contextmanager
def agent(host, folder, *arguments, **variables):
    """torchrun on `host`, with its output in a file of `folder` that is named after the host."""
    command = [PYTHON, "-m", "torch.distributed.run", *arguments]
    with Path(folder, host.name).open("a") as log:
        process = subprocess.Popen(
            host.command(command),
            cwd=folder,
            env={**os.environ, "OMP_NUM_THREADS": "1", **variables},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        jobs.stop(process)


def on_all(hosts, folder, *arguments, **variables):
    """Run a job on all `hosts` to its successful end. Returns the first one's output."""
    place = ["--nnodes", len(hosts), "--master-addr", hosts[0].name, "--master-port", 29500]
    with contextlib.ExitStack() as stack:
        agents = [
            stack.enter_context(agent(h, folder, *place, "--node-rank", n, *arguments, **variables))
            for n, h in enumerate(hosts)
        ]
        for host, process in zip(hosts, agents, strict=True):
            assert process.wait(LIMIT_SECONDS) == 0, Path(folder, host.name).read_text()
    return Path(folder, hosts[0].name).read_text()


def ending(output):
    assert "ended: " in output, output
    return output.rpartition("ended: ")[2].split()[:3]


def same_bits_as_under_horosignrun(hosts, folder, ranks_each, steps):
    script, size = folder / "train.py", ranks_each * len(hosts)
    script.write_text(LANGUAGE_MODEL)
    program = [script, "--steps", steps]
    ours = on_all(hosts, folder, "--nproc-per-node", ranks_each, *program, HOROSIGN_SECRET="sesame")
    command = ["horosignrun", "-np", size, *jobs.with_torch(), *program]
    done = jobs.run(command, env={"OMP_NUM_THREADS": "1"}, timeout=LIMIT_SECONDS)
    _, digest, has_mpi = ending(done.stdout + done.stderr)
    assert (ending(ours), has_mpi) == ([str(size), digest, "False"], "True")
