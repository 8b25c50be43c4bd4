"""Running the scripts of this package from tests."""

import json

import torch

from support import ROOT, forks, jobs, namespaces

MODULES = {"trainer": "trainer", "accelerate": "accelerated", "lightning": "lit"}
PRELOAD = (
    *(f"frameworks.stock_scripts.{name}" for name in MODULES.values()),
    "peft",
    "frameworks.stock_scripts.sft",
)
QUIET = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}
LAUNCHED = QUIET | {"PYTHONPATH": f"{ROOT}/tests:{jobs.PRELOAD}"}
NO_GLOO = {"GLOO_SOCKET_IFNAME": "none"}  # There is no such interface, so Gloo cannot start.
FIRST_CHECKPOINT = {
    "trainer": "out/checkpoint-6",
    "accelerate": "out/epoch0",
    "lightning": "out/epoch=0.ckpt",
}


def records_in(folder, ranks):
    paths = [folder / f"record{rank}.pt" for rank in range(ranks)]
    found = [torch.load(path, weights_only=False) for path in paths]
    for path in paths:
        path.unlink()
    return found


class Runs:
    """Jobs in `folder`: on `where` ranks here, or on a list of hosts that need `network`."""

    def __init__(self, folder, where=2, network=None):
        self.folder, self.where, self.variables = folder, where, {}
        self.network = network or {"GLOO_SOCKET_IFNAME": "lo"}  # For the stock classes.

    def _start(self, job, source, where, variables):
        hosts = [None] * where if isinstance(where, int) else where
        if len(hosts) == 1:
            return [job.start(source, **QUIET | variables)]
        return [
            job.rank(
                source,
                rank,
                len(hosts),
                host,
                LOCAL_WORLD_SIZE=hosts.count(host),
                GROUP_RANK=list(dict.fromkeys(hosts)).index(host),
                **QUIET | self.network | {"LOCAL_RANK": hosts[:rank].count(host)} | variables,
            )
            for rank, host in enumerate(hosts)
        ]

    def job(self):
        return forks.Job(self.folder, PRELOAD)

    def source(self, source, end=forks.Process.succeeds, where=None, **variables):
        """Returns what `end` does for each rank, and leaves their output in `out` and `err`."""
        with self.job() as job:
            ranks = self._start(job, source, where or self.where, self.variables | variables)
            ends = [end(rank) for rank in ranks]
        self.out, self.err = [rank.out for rank in ranks], [rank.err for rank in ranks]
        return ends

    @staticmethod
    def _call(framework, settings):
        module = MODULES.get(framework, framework)
        return f"from frameworks.stock_scripts.{module} import main; main(**{settings!r})"

    def __call__(self, framework, where=None, **settings):
        """Every rank's record."""
        ranks = self.source(self._call(framework, settings), where=where)
        return records_in(self.folder, len(ranks))

    def failure(self, framework, variables=None, **settings):
        """Every rank's last line."""
        return self.source(self._call(framework, settings), forks.Process.fails, **variables or {})


def _module(framework, settings):
    return ["-m", f"frameworks.stock_scripts.{MODULES[framework]}", json.dumps(settings)]


def launch_apart(apart, framework, **settings):
    """Every rank's record of a job that the manual's torchrun starts on each host."""
    variables = {name: value for name, value in apart.network.items() if "MASTER" not in name}
    jobs.torchrun(apart.where, apart.folder, *_module(framework, settings), **LAUNCHED | variables)
    return records_in(apart.folder, 2)


def launch(launcher, framework, folder, **settings):
    """Every rank's record, and the output, of a job of 2 ranks that a real launcher starts."""
    port = namespaces.unused_port()
    command = {
        "horosignrun": "horosignrun -np 2 python",
        "mpirun": "mpirun --allow-run-as-root --oversubscribe -np 2 python",
        "torchrun": f"torchrun --nproc-per-node 2 --master-port {port}",
        "accelerate": f"accelerate launch --multi_gpu --num_processes 2 --main_process_port {port}",
        "python": "python",
    }[launcher].split()
    command += _module(framework, settings)
    output = jobs.run_together([command], folder, env=LAUNCHED | NO_GLOO)
    return records_in(folder, 2), output


def assert_same_weights(first, second):
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)


def assert_shared_out(records, samples):
    """In the first epoch, each sample went to one rank, but for those that fill a last batch."""
    batches = -(-samples // (2 * len(records)))
    seen = [number for own in records for batch in own["samples"][:batches] for number in batch]
    assert set(seen) == set(range(samples)) and len(seen) - samples < 2 * len(records)


def scalars(folder):
    """By tag, the values in TensorBoard's files under `folder`."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    files = [EventAccumulator(str(path)).Reload() for path in folder.rglob("events.out*")]
    tags = ((file, tag) for file in files for tag in file.Tags()["scalars"])
    return {tag: [event.value for event in file.Scalars(tag)] for file, tag in tags}
