"""One site of a swarm that trains the language model. Start it on any machines, at any time.

python examples/swarm.py FOLDER_OR_BUCKET [--name NAME]
"""

import argparse
import time
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

import horosign as hs
import language_model as lm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("url", help="a folder that all sites see, or s3://bucket/run")
    parser.add_argument("--name", help="of this site, for people")
    parser.add_argument("--text", type=Path, metavar="FILE", help="UTF-8 text to train on")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--lr", type=float, default=1.2e-2)
    parser.add_argument(
        "--pause", type=float, default=0, help="seconds a step, to play a slow site"
    )
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    windows, held_out = lm.load(args.text)
    dataset = TensorDataset(windows[:: lm.CONTEXT])
    model = lm.Transformer().to(device)

    swarm = hs.Swarm(args.url, name=args.name)
    muon = hs.optim.Muon(model, args.lr)
    optimizer = hs.DistributedOptimizer(muon, model.named_parameters(), schedule=swarm)
    rates = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1 - swarm.progress)
    tenths = 0
    for (batch,) in swarm.loader(dataset, epochs=args.epochs, batch_size=16):
        optimizer.zero_grad()
        loss = lm.loss_of(model, batch.to(device))
        loss.backward()
        optimizer.step()
        rates.step()
        time.sleep(args.pause)
        if int(10 * swarm.progress) > tenths:
            tenths = int(10 * swarm.progress)
            print(f"{swarm.progress:4.0%} of the run, {swarm.sites} site(s), loss {loss:.3f}")
    optimizer.flush()

    with torch.no_grad():
        print(f"held-out loss {lm.loss_of(model, held_out.to(device)):.6f} nats per byte")


if __name__ == "__main__":
    main()
