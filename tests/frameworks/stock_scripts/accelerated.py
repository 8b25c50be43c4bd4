import accelerate
import torch
from torch.utils.data import DataLoader

import horosign.accelerate
from frameworks import stock_scripts as common

# Were DDP the last to let go of its group, it would hold the GIL while it waits for gloo's thread,
# which now and then needs it.
_kept = []


def main(
    stock=False,
    optimizer="signadamw",
    schedule=None,
    resume=None,
    stream=False,
    seeds_differ=False,
    wrapped=False,
    dropout=0.1,
    norm=False,
    overflow=False,
    saves_alone=False,
    preemptible=False,
    epochs=common.EPOCHS,
    **arguments,
):
    Accelerator = accelerate.Accelerator if stock else horosign.accelerate.Accelerator
    accelerator = Accelerator(
        gradient_accumulation_steps=common.ACCUMULATION,
        dataloader_config=accelerate.DataLoaderConfiguration(use_seedable_sampler=True),
        project_dir="out",
        **common.options_for(schedule) | arguments,
    )
    if overflow:  # As on a GPU. Accelerate makes none for the CPU.
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    accelerator.init_trackers("run")
    torch.manual_seed(common.rank() * seeds_differ)
    model, record = common.network(norm, dropout), common.Record()
    torch.manual_seed(0)
    optimizer = common.optimizer_for(optimizer, model, wrapped)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, 40)
    wrap = common.Stream if stream else lambda samples: samples
    train = DataLoader(wrap(common.points(common.SAMPLES)), common.BATCH, shuffle=not stream)
    held_out = DataLoader(wrap(common.points(common.HELD_OUT)), common.BATCH)
    optimizer, model, train, held_out, scheduler = accelerator.prepare(
        optimizer, model, train, held_out, scheduler
    )
    if resume:
        accelerator.load_state(resume)
    for epoch in range(bool(resume), epochs):
        model.train()
        train.set_epoch(epoch)
        for numbers, x, y in train:
            record.batch(numbers)
            with accelerator.accumulate(model):
                loss = (model(x) - y).square().mean()
                if overflow and accelerator.is_main_process and len(record["samples"]) == 3:
                    loss = loss * torch.inf
                accelerator.backward(loss)
                if accelerator.sync_gradients and not overflow:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if saves_alone == "in the middle" and accelerator.is_main_process:
                accelerator.save_model(model, "out/model")
            if preemptible and accelerator.check_preemption():
                accelerator.save_state("out/stopped")
                return record.save(model)
        model.eval()
        gathered = [accelerator.gather_for_metrics(numbers) for numbers, _, _ in held_out]
        record.evaluation(model)
        record["held_out"] = sorted(torch.cat(gathered).tolist())
        accelerator.log({"epoch": epoch}, step=epoch)
        if accelerator.is_main_process or not saves_alone:
            accelerator.save_state(f"out/epoch{epoch}")
    record.save(
        accelerator.unwrap_model(model),
        scheduled=scheduler.scheduler.last_epoch,
        metrics=None if stock else optimizer.metrics(),
    )
    _kept.append(model)
    accelerator.end_training()


if __name__ == "__main__":
    common.from_command_line(main)
