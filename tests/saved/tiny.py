"""A tiny run under each framework, which saves after every step.

The released commit has written the folder `released` with it:

    torchrun --nproc-per-node 2 tests/saved/tiny.py tests/saved/released
"""

import os
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import horosign as hs

ROWS = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))  # One step of two ranks.
LOCAL = "Local(2, 0.8, 0.6)"


class Net(torch.nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(6, 5)
        self.steps = 0  # Of this run.

    def forward(self, x, labels=None):
        self.steps += 1
        return {"loss": (super().forward(x) - x[:, :5]).square().mean()}


def optimizer_for(name, net):
    kind = getattr(hs.optim, name, None) or getattr(torch.optim, name)
    return kind(net if "Muon" in name else net.parameters(), lr=0.01)


def trainer(net, optimizer, options, out, steps, resume, **more):
    import transformers

    from horosign.transformers import Trainer

    settings = {"save_steps": 1, "save_total_limit": 1, "lr_scheduler_type": "constant"}
    settings |= {"per_device_train_batch_size": 2, "use_cpu": True, "disable_tqdm": True}
    args = transformers.TrainingArguments(out, max_steps=steps, **settings | more)
    data = [{"x": row} for row in ROWS]
    Trainer(net, args, train_dataset=data, optimizers=(optimizer, None), **options).train(resume)


def accelerate(net, optimizer, options, out, steps, resume, automatic=False):
    from accelerate.utils import ProjectConfiguration

    from horosign.accelerate import Accelerator

    config = ProjectConfiguration(out, automatic_checkpoint_naming=automatic, total_limit=1)
    accelerator = Accelerator(cpu=True, project_config=config, **options)
    rates = torch.optim.lr_scheduler.ConstantLR(optimizer, 1)
    net, optimizer, rates = accelerator.prepare(net, optimizer, rates)
    folder = None if automatic else f"{out}/state"
    if resume:
        accelerator.load_state(folder)
    for _ in range(rates.scheduler.last_epoch // hs.size(), steps):
        accelerator.backward(net(ROWS[hs.rank() :: hs.size()])["loss"])
        optimizer.step()
        rates.step()
        optimizer.zero_grad()
        accelerator.save_state(folder)


def lightning(net, optimizer, options, out, steps, resume, plugin=None, **more):
    import lightning

    from horosign.lightning import HorosignStrategy

    class Module(lightning.LightningModule):
        def training_step(self, batch, _):
            return net(batch)["loss"]

        def configure_optimizers(self):
            return optimizer

    module = Module()
    module.net = net
    settings = {"save_last": True} | more
    lightning.Trainer(
        strategy=HorosignStrategy(checkpoint_io=plugin, **options),
        accelerator="cpu",
        max_epochs=steps,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[lightning.pytorch.callbacks.ModelCheckpoint(out, **settings)],
    ).fit(module, DataLoader(ROWS, 2), ckpt_path="last" if resume is True else resume)


def train(framework, out, steps, resume=None, optimizer="SignAdamW", schedule=None, **more):
    """Returns the model."""
    net = Net()
    options = {"schedule": eval(schedule, vars(hs))} if schedule else {}
    globals()[framework](net, optimizer_for(optimizer, net), options, out, steps, resume, **more)
    return net


def under_local(steps):
    """A loop of a user's own, with outer momentum."""
    net = Net()
    schedule = eval(LOCAL, vars(hs))
    optimizer = hs.DistributedOptimizer(optimizer_for("AdamW", net), schedule=schedule)
    for _ in range(steps):
        optimizer.zero_grad()
        net(ROWS[hs.rank() :: hs.size()])["loss"].backward()
        optimizer.step()
    return net, optimizer


if __name__ == "__main__":
    hs.init()
    Path(sys.argv[1]).mkdir(exist_ok=True)
    os.chdir(sys.argv[1])
    hs.save_checkpoint("local.pt", *under_local(5), step=5)
    train("trainer", "trainer", 2)
    train("accelerate", "accelerate", 2)
    train("lightning", "lightning", 2, save_top_k=0)
    train("accelerate", "accelerate_local", 3, optimizer="AdamW", schedule=LOCAL)
