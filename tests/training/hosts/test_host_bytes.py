"""What leaves a host, as the kernel counts it, with headers and control messages."""

from pathlib import Path

import pytest
import torch

import horosign as hs
from support import namespaces
from support.hosted import Weights, sharded, wrap

SHAPES = [(512, 1024)] * 4 + [(1000,)]
NUMEL = 4 * 512 * 1024 + 1000


def sent_by_this_host():
    hs.barrier()
    return int(Path(f"/sys/class/net/{namespaces.INTERFACE}/statistics/tx_bytes").read_text())


def count(is_sharded):
    for name, options, steps, least, most in (
        ("SignAdamW", {}, 4, 1, 1.25),
        ("SGD", {"schedule": "Local(16)"}, 16, 1.25 / 16, 0.1),
        ("SGD", {"compression": hs.Compression.fp16}, 2, 16, 17),
    ):
        model = Weights(SHAPES)
        optimizer = wrap(sharded(model) if is_sharded else model, name, **options)
        own = [torch.randn(shape) for shape in SHAPES]
        for step in range(2 + steps):
            if step == 2:
                before = sent_by_this_host()
            optimizer.zero_grad()
            model(own).backward()
            optimizer.step()
        bits = 8 * (sent_by_this_host() - before) / steps / NUMEL
        print(f"{name} {options}: {bits:.4f} bits")
        assert 0.9 * least < bits < most, (name, options, bits)
        optimizer.flush()
        before = sent_by_this_host()
        hs.save_checkpoint("own/run", model, optimizer)
        hs.load_checkpoint("own/run", model, optimizer)
        assert sent_by_this_host() - before < 100_000


@pytest.mark.parametrize(
    ("ranks", "is_sharded"), [(1, False), (2, False), (4, False), (1, True), (2, True), (4, True)]
)
def test_a_host_sends_what_one_rank_would(cluster, ranks, is_sharded):
    for rank in cluster.run((ranks, ranks), count, is_sharded=is_sharded)[::ranks]:
        print(rank.out)
