"""Sites for the tests, and what they leave in their job's folder.

Their model has a block of 64 weights for each sample, of which a step raises the first. A ballot
says such a block exactly, so the shared weights show which samples have reached them.
"""

import asyncio
import collections
import contextlib
import os
import time
import zlib
from pathlib import Path

import pytest
import torch

import horosign as hs
from horosign._swarm import replay, status
from horosign._swarm.run import Run
from horosign._swarm.store import Store
from support import forks, hosted, namespaces

pytest.importorskip("obstore")
# The store's client must not have started its threads in the process that sites are forked from.
PRELOAD = (*hosted.PRELOAD, "swarm.sites", "safetensors.torch")


class Marks(torch.nn.Module):
    def __init__(self, samples):
        super().__init__()
        self.marks = torch.nn.Parameter(torch.zeros(samples, 64))

    def forward(self, samples):
        return -self.marks[samples, 0].sum()


def append(name, line):
    with open(f"{name}.{os.getpid()}.log", "a") as file:
        file.write(f"{line};\n")


def record_shared_weights():
    """After each turn, a checksum of the part that it has moved."""
    apply = replay.SharedWeights.apply

    def recording(shared, work, *rest):
        apply(shared, work, *rest)
        if isinstance(work, replay.Turn) and work.ballots:
            part = shared.of(shared._layout.parts[work.verdict.part])
            append("turns", f"{work.verdict.turn} {zlib.crc32(part.numpy().data)}")

    replay.SharedWeights.apply = recording


def mark(url, name, samples, pause=0.01, epochs=1, company=1, **keywords):
    """A whole site. It starts to train once the run has that much `company`."""
    record_shared_weights()
    model, swarm = Marks(samples), hs.Swarm(url, name=name)
    sgd = torch.optim.SGD(model.parameters(), 1.0)
    optimizer = hs.DistributedOptimizer(sgd, model.named_parameters(), schedule=swarm)
    wait_for_company(swarm, optimizer, company)
    print("training")
    for batch in swarm.loader(range(samples), epochs=epochs, **{"batch_size": 4} | keywords):
        optimizer.zero_grad()
        model(batch).backward()
        append("samples", " ".join(map(str, batch.tolist())))
        optimizer.step()
        time.sleep(pause)
        Path(f"progress.{name}").write_text(f"{swarm.progress:.3f}")
    optimizer.flush()
    assert swarm.progress == 1
    if hs.rank() == 0:
        torch.save(model.state_dict(), f"{name}.pt")


def wait_for_company(swarm, optimizer, count):
    while swarm.sites < count and swarm.progress == 0:
        optimizer.flush()
        time.sleep(0.01)


def in_store(work, url):
    """What `work(run)` gives."""

    async def call():
        secret = os.environ.get("HOROSIGN_SECRET", "")
        return await work(await Run.open(Store(url, bool(secret)), secret))

    return asyncio.run(call())


def export(url, file="exported.safetensors"):
    import safetensors.torch

    in_store(lambda run: status.export(run, Path(file)), url)
    return safetensors.torch.load_file(file)


def accept_nothing(host):
    """As behind a router."""
    host.shell(f"""
        {namespaces.NFT} 'table inet router {{ chain input {{ type filter hook input priority 0;
            iifname lo accept; tcp flags & (syn|ack) == syn drop; }}; }}'
    """)


class Sites(forks.Job):
    def __init__(self, folder, preload=PRELOAD):
        super().__init__(folder, preload)

    def site(self, function, *arguments, host=None, ranks=1, variables=(), **options):
        """Its leading rank."""
        source, variables = forks.calling(function, *arguments, **options), dict(variables)
        if ranks == 1:
            return self.start(source, host, **variables)
        self.port = namespaces.unused_port()
        leader, *others = self.ranks(source, ranks, GLOO_SOCKET_IFNAME="lo", **variables)
        leader.others = others
        return leader

    def command(self, *words, host=None, variables=()):
        source = f"import horosign.swarm; sys.argv[1:] = {list(words)!r}; horosign.swarm.main()"
        return self.start(source, host, **dict(variables))

    def progress(self):
        found = [0.0]
        for path in self.folder.glob("progress.*"):
            with contextlib.suppress(ValueError):
                found.append(float(path.read_text()))
        return max(found)

    def lines(self, name):
        """Without one that a kill has cut short."""
        texts = (path.read_text() for path in self.folder.glob(f"{name}.*.log"))
        return [
            line[:-1].split() for text in texts for line in text.splitlines() if line[-1] == ";"
        ]

    def uses(self):
        return collections.Counter(int(word) for line in self.lines("samples") for word in line)

    def assert_one_history(self):
        """No two sites have ever held different shared weights after one turn."""
        seen = collections.defaultdict(set)
        for turn, checksum in self.lines("turns"):
            seen[turn].add(checksum)
        assert seen and [turn for turn, own in seen.items() if len(own) > 1] == []

    def final_weights(self, url, names, **where):
        """Those of `export`, which must be those of the sites with these `names`."""
        import safetensors.torch

        self.command("export", url, "exported.safetensors", **where).succeeds()
        exported = safetensors.torch.load_file(self.folder / "exported.safetensors")
        for name in names:
            saved = torch.load(self.folder / f"{name}.pt")
            torch.testing.assert_close(
                {key: saved[key] for key in exported}, exported, rtol=0, atol=0
            )
        return exported
