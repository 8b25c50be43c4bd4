"""Scripts that put other weights into the model. Each runs on every rank, and checks itself."""

import lightning
import peft
import pytest
import safetensors.torch
import torch
import transformers
from lightning.pytorch.callbacks import (
    EMAWeightAveraging,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from torch.utils.data import DataLoader

import horosign as hs
from frameworks import stock_scripts as common
from frameworks.stock_scripts.trainer import gpt, texts
from horosign.accelerate import Accelerator
from horosign.lightning import HorosignStrategy
from horosign.transformers import Trainer

INPUTS = torch.randn(96, 8, generator=torch.Generator().manual_seed(0))


def flat(tensors):
    return torch.cat([own.detach().flatten() for own in tensors])


def assert_alike(tensor):
    assert all(torch.equal(tensor, other) for other in hs.allgather_object(tensor))


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.validated = torch.nn.Linear(8, 8), []

    def forward(self, x, return_loss=True):
        if not self.training:
            self.validated.append(flat(self.parameters()))
        return {"loss": (self.layer(x) - x.flip(1)).square().mean()}


class Average:
    """Each rank keeps its own, as diffusers' does."""

    def __init__(self, model):
        self.parameters = list(model.parameters())
        self.means = [p.detach().clone() for p in self.parameters]

    def update(self):
        for mean, p in zip(self.means, self.parameters, strict=True):
            mean.lerp_(p.detach(), 0.2)

    def show(self):
        self.kept = [p.detach().clone() for p in self.parameters]
        self._put(self.means)

    def hide(self):
        self._put(self.kept)

    def _put(self, values):
        for p, value in zip(self.parameters, values, strict=True):
            p.data.copy_(value)


def _accelerated(schedule, swaps, **config):
    accelerator, model = Accelerator(**common.options_for(schedule)), Net()
    accelerator.dataloader_config.dispatch_batches = config.get("dispatches")
    loaders = DataLoader(INPUTS, 4), DataLoader(INPUTS, 24)
    optimizer = common.optimizer_for("signum", model)
    model, optimizer, train, held_out = accelerator.prepare(model, optimizer, *loaders)
    average = Average(model)
    for step, x in enumerate(train, 1):
        optimizer.zero_grad()
        accelerator.backward(model(x)["loss"])
        optimizer.step()
        average.update()
        if step % 4 == 0:
            average.show() if swaps else None
            model.eval()
            for batch in held_out:
                model(batch)
            model.train()
            average.hide() if swaps else None
    accelerator.wait_for_everyone()
    trained = flat(model.parameters())
    assert_alike(torch.cat([trained, *model.validated]))
    assert torch.equal(trained, model.validated[-1]) != swaps or schedule == "async"
    if accelerator.is_main_process:  # As diffusers' examples end.
        average.show()
        accelerator.save_model(model, "out")
    accelerator.wait_for_everyone()
    return trained


def accelerated(schedule):
    plain, swapped = _accelerated(schedule, False), _accelerated(schedule, True)
    dispatched = _accelerated(schedule, True, dispatches=True)
    assert schedule == "async" or torch.equal(plain, swapped)
    assert schedule == "async" or torch.equal(
        dispatched, _accelerated(schedule, False, dispatches=True)
    )


def saving_alone(schedule):
    """The main process saves with steps outstanding, while the others wait for it."""
    accelerator, model = Accelerator(**common.options_for(schedule)), Net()
    optimizer = common.optimizer_for("signum", model)
    model, optimizer, train = accelerator.prepare(model, optimizer, DataLoader(INPUTS, 8))
    for x in train:
        accelerator.backward(model(x)["loss"])
        optimizer.step()
    if accelerator.is_main_process:
        accelerator.save_model(model, "out")
    accelerator.wait_for_everyone()
    saved = safetensors.torch.load_file("out/model.safetensors")
    assert torch.equal(saved["layer.weight"], model.layer.weight)
    model.layer.bias.data += hs.rank()
    with pytest.raises(hs.MismatchError, match=r"layer\.bias.*op=hs\.Average"):
        accelerator.save_state("out/parted")


class Swapper(transformers.TrainerCallback):
    def __init__(self, model):
        self.average = Average(model)

    def on_step_end(self, args, state, control, **_):
        self.average.update()
        if control.should_evaluate:
            self.average.show()

    def on_evaluate(self, *_, **__):
        self.average.hide()


class Finisher(Swapper):
    def on_train_end(self, *_, **__):
        self.average.show()


class TwoFaced(torch.optim.SGD):
    """Like a schedule-free optimizer, it evaluates at a mix of its weights and its own state."""

    def _switch(self, is_training):
        group = self.param_groups[0]
        for p in group["params"] if group.get("is_training", True) != is_training else ():
            p.data.lerp_(self.state[p]["momentum_buffer"], 0.1 if is_training else -1 / 9)
        group["is_training"] = is_training

    def train(self):
        self._switch(True)

    def eval(self):
        self._switch(False)


def _trained(schedule, callback=None, optimizer=None, resume=None, saves="no"):
    model, rows = Net(), [{"x": x} for x in INPUTS]
    steps = {"max_steps": 12, "eval_strategy": "steps", "eval_steps": 4, "save_steps": 4}
    args = transformers.TrainingArguments("out", save_strategy=saves, **steps)
    own = (optimizer or hs.optim.Signum)(model.parameters(), lr=0.01, momentum=0.9)
    Trainer(
        model,
        args,
        train_dataset=rows,
        eval_dataset=rows[:16],
        optimizers=(own, None),
        callbacks=callback and [callback(model)],
        **common.options_for(schedule),
    ).train(resume)
    assert_alike(flat([*model.parameters(), *model.validated]))
    return model


def trainer(schedule):
    plain, swapped, _ = (_trained(schedule, own) for own in (None, Swapper, Finisher))
    assert not torch.equal(plain.validated[-1], swapped.validated[-1])
    assert schedule == "async" or torch.equal(plain.layer.weight, swapped.layer.weight)


def two_faced(schedule):
    model = _trained(schedule, optimizer=TwoFaced, saves="steps")
    saved = safetensors.torch.load_file("out/checkpoint-8/model.safetensors")
    assert torch.equal(flat([saved["layer.weight"], saved["layer.bias"]]), model.validated[1])
    resumed = _trained(schedule, optimizer=TwoFaced, resume="out/checkpoint-8")
    assert len(resumed.validated) == 1


class Allocate(transformers.TrainerCallback):
    def on_optimizer_step(self, args, state, control, model, **_):
        model.base_model.update_and_allocate(state.global_step)


def adalora(schedule):
    def train(**options):
        torch.manual_seed(0)
        budget = {"init_r": 12, "target_r": 4, "tinit": 1, "tfinal": 2, "total_step": 6}
        config = peft.AdaLoraConfig(
            target_modules=["c_attn", "c_proj"], fan_in_fan_out=True, **budget
        )
        args = transformers.TrainingArguments("out", max_steps=6, save_strategy="no")
        model = peft.get_peft_model(gpt(0), config)
        Trainer(model, args, train_dataset=texts(64), callbacks=[Allocate()], **options).train()

    train(op=hs.Average)
    with pytest.raises(hs.MismatchError, match=r"op=hs\.Average"):
        train(**common.options_for(schedule))


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, x, _):
        loss = self.net(x)["loss"]
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, x, _):
        self.net(x)

    test_step = predict_step = validation_step

    def configure_optimizers(self):
        return common.optimizer_for("signum", self)


class OwnAverage(lightning.Callback):
    def on_train_start(self, _, module):
        self.average = Average(module)

    def on_train_batch_end(self, *_):
        self.average.update()

    def on_validation_epoch_start(self, *_):
        self.average.show()

    def on_validation_end(self, *_):
        self.average.hide()

    on_test_start = on_predict_start = on_validation_epoch_start
    on_test_end = on_predict_end = on_validation_end


def _fitted(schedule, *callbacks, train=INPUTS, resume=None, **arguments):
    model, saver = (
        Lit(),
        ModelCheckpoint("out", "{epoch}", save_top_k=-1, enable_version_counter=False),
    )
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        strategy=HorosignStrategy(**common.options_for(schedule)),
        callbacks=[saver, *callbacks],
        **{"accelerator": "cpu", "max_epochs": 3, "num_sanity_val_steps": 0} | quiet | arguments,
    )
    trainer.fit(model, DataLoader(train, 8), DataLoader(INPUTS, 48), ckpt_path=resume)
    assert_alike(flat([*model.parameters(), *model.net.validated]))
    saved = torch.load("out/epoch=2.ckpt", weights_only=False)  # torch 2.6's SWALR saves a method.
    return trainer, model.net, flat(saved["state_dict"].values())


def lit(schedule):
    _, plain, _ = _fitted(schedule)
    _, net, saved = _fitted(schedule, EMAWeightAveraging(decay=0.8))
    assert torch.equal(net.validated[-1], saved) and torch.equal(saved, flat(net.parameters()))
    trained = torch.load("out/epoch=2.ckpt")["current_model_state"]["net.layer.weight"]
    assert schedule == "async" or torch.equal(trained, plain.layer.weight)

    # With no validation, the checkpoint's average is still the one that all ranks have.
    _, net, saved = _fitted(schedule, EMAWeightAveraging(decay=0.8), limit_val_batches=0)
    assert torch.equal(saved, flat(net.parameters()))
    _fitted(schedule, StochasticWeightAveraging(0.01, 1), limit_val_batches=0)

    trainer, net, _ = _fitted(schedule, OwnAverage())
    assert schedule == "async" or torch.equal(net.layer.weight, plain.layer.weight)
    for evaluate in (trainer.validate, trainer.test, trainer.predict):
        evaluate(trainer.lightning_module, DataLoader(INPUTS, 48))
    assert_alike(flat(net.validated))


def uneven(schedule):
    hs.init()
    stream = common.Stream(INPUTS[: 80 if hs.rank() else 24])
    for arguments in ({}, {"limit_val_batches": 0}):
        trainer, _, _ = _fitted(schedule, train=stream, **arguments)
        assert hs.allgather_object(trainer.global_step) == [9, 30]
    _fitted(schedule, train=stream, resume="out/epoch=0.ckpt")
