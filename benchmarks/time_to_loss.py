"""Seconds for the language model example to reach a held-out loss over a slow link."""

from __future__ import annotations

import sys
import time
from typing import Any

import torch
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

import common
import horosign as hs
import language_model
import namespaces
from harness import emit, print_table, run_ranks, start_gloo

RATE, TARGET_LOSS = "100mbit", 2.0
STEPS, BATCH_SIZE, EVALUATE_EVERY = 600, 16, 10
CONTENDERS = ("DDP fp32, AdamW", "DDP fp16, AdamW", "horosign SignAdamW")


def race(name: str, train: torch.Tensor, held_out: torch.Tensor) -> list[object]:
    """All get the same weights, batches and schedule. Evaluating is not timed."""
    torch.manual_seed(0)
    bare = language_model.Transformer()
    model: Any = bare
    rule = name.split()[-1].lower()
    optimizer = common.OPTIMIZERS[rule](bare.parameters(), lr=language_model.RATES[rule])
    if name.startswith("DDP"):
        model = torch.nn.parallel.DistributedDataParallel(
            bare, forward_sync_buffers=False, gradient_as_bucket_view=True
        )
        if "fp16" in name:
            model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    else:
        optimizer = hs.DistributedOptimizer(optimizer)
    schedule, generator = common.schedule(optimizer, STEPS), torch.Generator().manual_seed(0)
    seconds = 0.0
    for step in range(1, STEPS + 1):
        began = time.perf_counter()
        optimizer.zero_grad()
        batch = train[common.draw(len(train), BATCH_SIZE, generator)]
        language_model.loss_of(model, batch).backward()
        optimizer.step()
        schedule.step()
        seconds += time.perf_counter() - began
        if step % EVALUATE_EVERY == 0:
            loss = common.mean_over(held_out, lambda part: language_model.loss_of(bare, part))
            if loss <= TARGET_LOSS:
                return [name, step, f"{seconds:.1f}"]
    return [name, f"not in {STEPS}", f"over {seconds:.1f}"]


if __name__ == "__main__":
    if sys.argv[1:] == ["--rank"]:
        hs.init()
        start_gloo()
        data = language_model.load()
        for contender in CONTENDERS:
            emit(race(contender, *data))
    elif why_not := namespaces.unavailable():
        print(f"the race to a loss is left out: it {why_not}")
    else:
        with namespaces.cluster(2, rate=RATE) as hosts:
            header = [f"To a held-out loss of {TARGET_LOSS}, 2 hosts, {RATE}/s", "Steps", "Seconds"]
            print_table(header, run_ranks(__file__, hosts))
