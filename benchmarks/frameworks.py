"""The classes for Trainer, Accelerate and Lightning beside the stock ones.

overhead: a step on one rank. race: seconds to DDP's loss on a slow link. sft: the example there.
"""

import functools
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import accelerate
import lightning
import torch
import transformers

import finetune
import horosign as hs
import horosign.accelerate
import horosign.lightning
import horosign.transformers
import language_model
from benchmarks import sized
from benchmarks.harness import Hosts, run
from benchmarks.report import Row, print_table
from support import jobs, namespaces

MODEL, HOSTS = "distilbert/distilgpt2", Hosts(2, mbit=sized(100, quick=0))
DDP_STEPS, RATES = sized(12, quick=2), sized([1e-4, 2e-4, 4e-4], quick=[2e-4])
LENGTHS = sized(range(DDP_STEPS, 5 * DDP_STEPS, DDP_STEPS // 2), quick=range(2, 3))  # Of our runs.
TURNS, STEPS_A_TURN = sized((12, 12), quick=(1, 4))
Samples = list[dict[str, torch.Tensor]]


def arguments(steps: int, **more: Any) -> Any:
    quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    return transformers.TrainingArguments(
        tempfile.gettempdir(), max_steps=steps, use_cpu=True, **quiet, **more
    )


def as_samples(windows: torch.Tensor) -> Samples:
    return [{"input_ids": window, "labels": window} for window in windows]


def with_trainer(model: Any, samples: Samples, ours: bool, kind: Any) -> None:
    Trainer = horosign.transformers.Trainer if ours else transformers.Trainer
    args, optimizers = arguments(STEPS_A_TURN), (kind(model.parameters()), None)
    trainer = Trainer(model, args, train_dataset=samples, optimizers=optimizers)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()


def with_accelerate(model: Any, samples: Samples, ours: bool, kind: Any) -> None:
    accelerator = (horosign.accelerate if ours else accelerate).Accelerator(cpu=True)
    loader = torch.utils.data.DataLoader[Any](samples, 8)  # type: ignore[arg-type]
    model, optimizer, loader = accelerator.prepare(model, kind(model.parameters()), loader)
    for batch in loader:
        accelerator.backward(model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()


def with_lightning(model: Any, samples: Samples, ours: bool, kind: Any) -> None:
    module = lightning.LightningModule()
    module.model, module.training_step = model, lambda batch: model(**batch).loss
    module.configure_optimizers = lambda: kind(model.parameters())
    switches = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    trainer = lightning.Trainer(
        strategy="horosign" if ours else "auto", max_epochs=1, **dict.fromkeys(switches, False)
    )
    trainer.fit(module, torch.utils.data.DataLoader[Any](samples, 8))  # type: ignore[arg-type]


def seconds_a_step(train: Callable[[Any, Samples], None], tokens: int = 2) -> float:
    """The median from one forward to the next, once the first steps have made their buffers."""
    sizes = {"vocab_size": 1024, "n_embd": 256, "n_layer": 4, "n_head": 4}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    model, times = transformers.GPT2LMHeadModel(config), list[float]()
    model.register_forward_pre_hook(lambda *_: times.append(time.perf_counter()))
    train(model, as_samples(torch.randint(1024, (8 * STEPS_A_TURN, tokens))))
    return statistics.median(later - first for first, later in itertools.pairwise(times[2:]))


def overhead() -> None:
    """What is added does not grow with the batch, so a tiny one shows it with little noise."""
    os.environ["OMP_NUM_THREADS"] = "1"  # Or a framework chooses for itself.
    torch.set_num_threads(1)
    adamw = functools.partial(torch.optim.AdamW, fused=True)
    contenders = [(False, adamw), (True, adamw), (True, hs.optim.SignAdamW)]
    rows = []
    for train in (with_trainer, with_accelerate, with_lightning):
        each = [functools.partial(train, ours=ours, kind=kind) for ours, kind in contenders]
        turns = [list(map(seconds_a_step, each)) for _ in range(TURNS)]
        added = (statistics.median(turn[n] - turn[0] for turn in turns) for n in (1, 2))
        whole = seconds_a_step(each[0], tokens=64)
        cells = (f"{1e3 * own:+.1f} ms, {1 + own / whole:.3f}" for own in added)
        rows.append([train.__name__.removeprefix("with_"), f"{1e3 * whole:.0f} ms", *cells])
    print_table(["One rank", "Stock, fused AdamW", "Ours, the same", "Ours, SignAdamW"], rows)


def tune(Trainer: Any, steps: int, rate: float, batch: int = 2, **options: Any) -> list[float]:
    """The held-out loss, and the seconds of training. DDP's first broadcast is not in those."""
    tokenizer, model = finetune.download(MODEL)
    train, held_out = (
        language_model.windows(tokenizer.encode(text, verbose=False), None)
        for text in language_model.split(None)
    )
    apart = language_model.CONTEXT + 1
    args = arguments(
        steps,
        learning_rate=rate,
        per_device_train_batch_size=batch,
        ddp_find_unused_parameters=False,
    )
    trainer = Trainer(model, args, train_dataset=as_samples(train[::apart]), **options)
    seconds = trainer.train().metrics["train_runtime"]
    return [trainer.evaluate(as_samples(held_out[::apart][:32]))["eval_loss"], seconds]


def _race(rate: float) -> list[Row]:
    target, ddp = tune(transformers.Trainer, DDP_STEPS, rate)
    rows: list[Row] = [["Stock, DDP", DDP_STEPS, f"{target:.3f}", f"{ddp:.0f}", "1"]]
    for name, schedule in (("SignAdamW", None), ("AdamW, Local(4)", hs.Local(4))):
        for steps in LENGTHS:
            loss, seconds = tune(horosign.transformers.Trainer, steps, rate, schedule=schedule)
            if loss <= target:
                break
        rows.append([name, steps, f"{loss:.3f}", f"{seconds:.0f}", f"{seconds / ddp:.3f}"])
    return rows


def race() -> None:
    # One process with both ranks' batches computes what DDP does, and needs no link.
    losses = {rate: tune(transformers.Trainer, DDP_STEPS, rate, batch=4)[0] for rate in RATES}
    print_table(["DDP's rate", "Held-out loss"], [(r, f"{n:.3f}") for r, n in losses.items()])
    os.environ["HF_HUB_OFFLINE"] = "1"  # The hosts reach nothing.
    header = [f"2 hosts, {HOSTS.mbit} Mbit/s", "Steps", "Held-out loss", "Seconds", "Over DDP's"]
    print_table(header, run(HOSTS, _race, min(losses, key=losses.__getitem__)))


def sft() -> None:
    finetune.download(MODEL)  # The hosts reach nothing.
    script = Path(finetune.__file__).resolve().with_name("sft_lora.py")
    variables = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": namespaces.INTERFACE}
    with HOSTS.cluster() as hosts, tempfile.TemporaryDirectory() as folder:
        output = jobs.torchrun(hosts, folder, script, "--steps", sized(32, quick=2), **variables)
        print(*(line for line in output.splitlines() if "loss" in line), sep="\n")
        print(f"the kernel counted {hosts[0].tx_bytes() / 1e6:.2f} MB from the first host")


PARTS = [overhead, sft, race]
