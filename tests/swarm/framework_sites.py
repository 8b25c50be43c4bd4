"""One site's script under each framework. It leaves its records in `NAME.json` and `NAME.pt`.

Beside a small network with BatchNorm, the model has the marks of sites.py.
"""

import json
import os
import time
from pathlib import Path

import lightning
import safetensors.torch
import torch
import transformers

import horosign as hs
from horosign.accelerate import Accelerator
from horosign.lightning import HorosignStrategy
from horosign.transformers import Trainer
from swarm import sites

SAMPLES, RATE = 240, 0.1


class Data(torch.utils.data.Dataset):
    def __init__(self, length=SAMPLES):
        self._length = length

    def __len__(self):
        return self._length

    def __getitem__(self, index):
        return {"index": index}


def stream(shards):
    import datasets

    return datasets.Dataset.from_dict({"index": range(SAMPLES)}).to_iterable_dataset(shards)


class Model(sites.Marks):
    def __init__(self, name, pause):
        super().__init__(SAMPLES)
        torch.manual_seed(len(name))  # A site that joins must not keep these.
        linear = torch.nn.Linear
        self.layers = torch.nn.Sequential(linear(2, 8), torch.nn.BatchNorm1d(8), linear(8, 1))
        self.pause = pause

    def forward(self, index, return_loss=True):
        if self.training:
            sites.append("samples", " ".join(map(str, index.tolist())))
            time.sleep(self.pause)
        x = torch.stack([index.sin(), index.cos()], 1)
        x = torch.cat([x, 2 + x])  # A batch may have one sample.
        error = (self.layers(x) - x[:, :1]).square().mean()
        return {"loss": error + super().forward(index) / len(index)}


class Site:
    def __init__(self, url, name, pause):
        self.swarm, self.name, self.model = hs.Swarm(url, name=name), name, Model(name, pause)
        self.found = {"rates": [], "logs": [], "evaluations": [], "epochs": []}
        sites.record_shared_weights()

    def before_step(self, optimizer):
        self.found["rates"].append([self.swarm.progress, optimizer.param_groups[0]["lr"]])
        self.found.setdefault("had_state", bool(optimizer.state))
        Path(f"progress.{self.name}").write_text(f"{self.swarm.progress:.3f}")

    def note_evaluation(self):
        """Whether the model holds the shared weights."""
        model, marks = self.swarm._participant.model, self.model.marks
        start = model.layout.starts[[own.name.endswith("marks") for own in model.weights].index(1)]
        shared = model.shared[start : start + marks.numel()]
        self.found["evaluations"].append(torch.equal(marks.flatten(), shared))

    def adam(self, parameters):
        optimizer = torch.optim.Adam(parameters, RATE)
        return optimizer, torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda _: 1 - self.swarm.progress
        )

    def finish(self, **more):
        if hs.rank() == 0:
            torch.save(self.model.state_dict(), f"{self.name}.pt")
            Path(f"{self.name}.json").write_text(json.dumps(self.found | more))


def trainer(url, name, pause=0.0, batch=2, accumulation=1, epochs=2, stop_at=None, **options):
    site, shards = Site(url, name, pause), options.pop("shards", None)
    folder, skip = options.pop("folder", name), options.pop("skip", 0)
    has_scheduler = options.pop("has_scheduler", False)
    lingers, muon = options.pop("lingers", False), options.pop("muon", False)

    class Watcher(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, optimizer, **__):
            site.before_step(optimizer)

        def on_prediction_step(self, *_, **__):
            site.note_evaluation()

        def on_epoch_end(self, _, state, *__, **___):
            site.found["epochs"].append(state.epoch)

        def on_step_end(self, _, state, control, **__):
            control.should_training_stop |= len(site.found["rates"]) == stop_at

    defaults = {
        "per_device_train_batch_size": batch,
        "gradient_accumulation_steps": accumulation,
        "num_train_epochs": epochs,
        "learning_rate": RATE,
        "logging_steps": 10,
        "eval_strategy": "steps",
        "eval_steps": 40,
        "save_steps": 20,
        "save_total_limit": 2,
    }
    args = transformers.TrainingArguments(folder, use_cpu=True, **defaults | options)
    data = Data() if shards is None else stream(shards).skip(skip) if skip else stream(shards)
    own = Trainer(site.model, args, None, data, Data(4), schedule=site.swarm, muon=muon)
    if has_scheduler:
        own.lr_scheduler = transformers.get_linear_schedule_with_warmup(
            own.create_optimizer(), 0, epochs * SAMPLES // batch
        )
    own.add_callback(Watcher())
    result = own.train()
    own.save_model()
    site.finish(
        logs=own.state.log_history,
        step=result.global_step,
        max_steps=own.state.max_steps,
        steps=site.swarm.steps,
        optimizer=type(own.optimizer.optimizer).__name__,
    )
    print("finished")
    time.sleep(600 * lingers)


def accelerate(url, name, pause=0.0, batch=2, accumulation=1, epochs=2, is_plain=False):
    site = Site(url, name, pause)
    accelerator = Accelerator(
        cpu=True, gradient_accumulation_steps=accumulation, schedule=site.swarm
    )
    loader = site.swarm.loader(Data(), epochs=epochs, batch_size=batch)
    loader = torch.utils.data.DataLoader(Data(), batch) if is_plain else loader
    model, optimizer, rates, loader, held_out = accelerator.prepare(
        site.model,
        *site.adam(site.model.parameters()),
        loader,
        torch.utils.data.DataLoader(Data(4)),
    )
    if Path(name).exists():
        accelerator.load_state(name)
    for count, inputs in enumerate(loader, 1):
        with accelerator.accumulate(model):
            accelerator.backward(model(**inputs)["loss"])
            if accelerator.sync_gradients:
                site.before_step(optimizer)
            optimizer.step()
            rates.step()
            optimizer.zero_grad()
        if count % 10 == 0:
            site.found["logs"].append({f"horosign/{k}": v for k, v in optimizer.metrics().items()})
            with torch.no_grad():
                for _ in held_out:
                    site.note_evaluation()
            accelerator.save_state(name)
    site.finish()
    if Path(name).exists() and site.found["rates"]:  # Once the run is done, a load is a load.
        accelerator.load_state(name)
        saved = safetensors.torch.load_file(f"{name}/model.safetensors")
        assert torch.equal(saved["marks"], model.marks)
    accelerator.end_training()


class Module(lightning.LightningModule):
    def __init__(self, site):
        super().__init__()
        self.site, self.model = site, site.model

    def training_step(self, inputs):
        return self.model(**inputs)["loss"]

    def validation_step(self, _):
        self.site.note_evaluation()
        self.log("constant", 1.0, batch_size=1)

    def on_before_optimizer_step(self, optimizer):
        self.site.before_step(optimizer)

    def on_train_epoch_end(self):
        self.site.found["epochs"].append(self.current_epoch)

    def configure_optimizers(self):
        if self.site.name == "estimates":
            print(self.trainer.estimated_stepping_batches)
        optimizer, rates = self.site.adam(self.parameters())
        return [optimizer], [{"scheduler": rates, "interval": "step"}]


class Logger(lightning.pytorch.loggers.logger.DummyLogger):
    def __init__(self, logs):
        super().__init__()
        self.logs = logs

    def log_metrics(self, metrics, step=None):
        self.logs.append(metrics)


def fit(url, name, pause=0.0, batch=2, accumulation=1, epochs=2, is_plain=False, **options):
    site, callbacks = Site(url, name, pause), lightning.pytorch.callbacks
    loader = site.swarm.loader(Data(), epochs=epochs, batch_size=batch)
    loader = torch.utils.data.DataLoader(Data(), batch) if is_plain else loader
    saves = [
        callbacks.ModelCheckpoint(name, every_n_train_steps=5, save_last=True),
        callbacks.ModelCheckpoint(f"{name}.epochs", "end"),
    ]
    stops = [callbacks.EarlyStopping("constant", patience=1)] * options.pop("stops_early", False)
    lightning.Trainer(
        accelerator="cpu",
        strategy=HorosignStrategy(schedule=site.swarm),
        accumulate_grad_batches=accumulation,
        callbacks=saves + stops,
        logger=Logger(site.found["logs"]),
        log_every_n_steps=10,
        enable_progress_bar=False,
        **{"max_epochs": epochs} | options,
    ).fit(Module(site), loader, torch.utils.data.DataLoader(Data(4)), ckpt_path="last")
    site.finish()


def classifier():
    """Its new head is random, and PEFT keeps a frozen copy of it."""
    import peft

    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_head": 1, "n_embd": 8, "vocab_size": 8, "pad_token_id": 0}
    model = transformers.GPT2ForSequenceClassification(transformers.GPT2Config(**sizes))
    torch.seed()
    torch.nn.init.normal_(model.score.weight)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS"))
    args = transformers.TrainingArguments("out", use_cpu=True, max_steps=2, save_strategy="no")
    data = [{"input_ids": [1, 2], "labels": 1}] * 8
    assert Trainer(model, args, None, data, schedule=hs.Swarm("run")).train().global_step == 2


def with_workers():
    os.setpgid(0, 0)
    trainer("run", "site", 0.02, dataloader_num_workers=1)
