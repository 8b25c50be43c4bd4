import lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader

from frameworks import stock_scripts as common
from horosign.lightning import HorosignStrategy


class Regression(lightning.LightningModule):
    def __init__(self, record, make_optimizer, norm, dropout, overflow):
        super().__init__()
        self.net, self.record = common.network(norm, dropout), record
        self.make_optimizer, self.overflow = make_optimizer, overflow

    def training_step(self, batch, _):
        numbers, x, y = batch
        self.record.batch(numbers)
        loss = (self.net(x) - y).square().mean()
        self.log("loss", loss, sync_dist=True)
        overflows = self.overflow and self.global_rank == 0 and len(self.record["samples"]) == 3
        return loss * torch.inf if overflows else loss

    def on_train_batch_end(self, *_):
        self.log("batches", 1.0, sync_dist=True)
        # The ranks disagree on which of the first two epochs was the worse.
        epoch = self.current_epoch
        self.log("unsynced", float(epoch == self.global_rank if epoch < 2 else -epoch))

    def on_before_optimizer_step(self, _):
        self.record.setdefault("norms", []).append(float(self.net[0].weight.grad.norm()))

    def on_validation_start(self):
        self.record.evaluation(self)

    def validation_step(self, batch, _):
        self.log("worse", float(self.current_epoch), sync_dist=True)

    def test_step(self, batch, _):
        self.log("rank", float(self.global_rank), sync_dist=True)

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, 20)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Adversaries(Regression):
    def __init__(self, *args):
        super().__init__(*args)
        self.critic, self.automatic_optimization = torch.nn.Linear(1, 1), False

    def training_step(self, batch, _):
        numbers, x, y = batch
        self.record.batch(numbers)
        for optimizer, sign in zip(self.optimizers(), (1, -1), strict=True):
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            gap = self.critic(self.net(x)).tanh() - self.critic(y).tanh()
            self.manual_backward(sign * gap.mean())
            self.clip_gradients(optimizer, 1.0, "norm")
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [self.make_optimizer(self.net), self.make_optimizer(self.critic)]


def main(
    stock=False,
    optimizer="signadamw",
    schedule=None,
    resume=None,
    seeds_differ=False,
    wrapped=False,
    dropout=0.1,
    norm=False,
    overflow=False,
    manual=False,
    patience=None,
    keep=-1,
    preemptible=False,
    **arguments,
):
    torch.manual_seed(common.rank() * seeds_differ)
    record = common.Record()
    model = (Adversaries if manual else Regression)(
        record, lambda own: common.optimizer_for(optimizer, own, wrapped), norm, dropout, overflow
    )
    options = common.options_for(schedule)
    changed = HorosignStrategy(**options) if options else "horosign"
    best = {"monitor": "worse"} if keep > 0 else {}
    callbacks = [ModelCheckpoint("out", "{epoch}", save_top_k=keep, **best)]
    if preemptible:
        never = {"every_n_epochs": 0, "save_on_exception": True}
        callbacks = [ModelCheckpoint("out", "stopped", **never)]
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    defaults = {
        "strategy": (stock if isinstance(stock, str) else "ddp") if stock else changed,
        "accelerator": "cpu",
        "devices": 2,
        "max_epochs": common.EPOCHS,
        "accumulate_grad_batches": 1 if manual else common.ACCUMULATION,
        "gradient_clip_val": None if manual else 1.0,
        "log_every_n_steps": 3,
        "logger": TensorBoardLogger("out"),
        "callbacks": callbacks + [EarlyStopping("worse", patience=patience)] * bool(patience),
        "plugins": [MixedPrecision("16-mixed", "cpu", scaler)] if overflow else None,
    }
    trainer = lightning.Trainer(**defaults | arguments)
    train = DataLoader(common.points(common.SAMPLES), common.BATCH, shuffle=True)
    held_out = DataLoader(common.points(common.HELD_OUT), common.BATCH)
    try:
        trainer.fit(model, train, held_out, ckpt_path=resume)
    except SystemExit:  # As after a SIGTERM.
        record.save(model, step=trainer.global_step)
        raise
    record["loss"] = trainer.callback_metrics.get("loss")
    if best:
        record["tested"] = trainer.test(model, held_out, ckpt_path="best")
    record.save(model, scale=scaler.get_scale(), step=trainer.global_step)


if __name__ == "__main__":
    common.from_command_line(main)
