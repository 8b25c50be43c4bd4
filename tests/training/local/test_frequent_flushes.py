"""Flushing often costs a language model no loss. `pytest -m "" -rP` shows the figures."""

import pytest

from support.jobs import ROOT, run_script

SOURCE = """
import os, torch, common, horosign as hs, language_model as lm

hs.init()
train, held_out = lm.load()
for every in (10, 400):
    torch.manual_seed(0)
    model, generator = lm.Transformer(), torch.Generator().manual_seed(0)
    optimizer = common.distribute(model, os.environ["NAME"], 8e-3, hs.Local(16))
    rates = common.schedule(optimizer, 400)
    for step in range(1, 401):
        optimizer.zero_grad()
        lm.loss_of(model, train[common.draw(len(train), 16, generator)]).backward()
        optimizer.step()
        rates.step()
        if step % every == 0:
            optimizer.flush()
    common.say(f"loss {common.mean_over(held_out, lambda batch: lm.loss_of(model, batch))}")
"""


@pytest.mark.long
@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_a_flush_every_ten_steps_ends_within_half_a_percent_of_one_flush(name):
    env = {"NAME": name, "PYTHONPATH": str(ROOT / "examples"), "OMP_NUM_THREADS": "1"}
    job = run_script(SOURCE, 2, env=env, timeout=900)
    often, once = (float(line.split()[-1]) for line in job.stdout.splitlines() if "loss " in line)
    print(f"{name}: {often:.4f} flushed every 10 steps, {once:.4f} flushed once")
    assert often < 1.005 * once
