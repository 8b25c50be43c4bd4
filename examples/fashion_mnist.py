"""Train a classifier of Fashion-MNIST's pictures of clothes.

apt-get install dataset-fashion-mnist
horosignrun -np 4 python examples/fashion_mnist.py
"""

import argparse
import gzip
import math
import struct
import zlib
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import common

DATA = Path("/usr/share/datasets/fashion-mnist")
RATES = {
    "signmuon": 8e-3,
    "muon": 8e-3,
    "signadamw": 1.6e-2,
    "lion": 2e-3,
    "signum": 2e-3,
    "signsgd": 2e-3,
    "adamw": 1.6e-2,
    "sgd": 0.2,
}


def read_idx(folder: Path, name: str, item_shape: tuple[int, ...]) -> torch.Tensor:
    """The bytes of the IDX file `name` or `name`.gz, in their shape."""
    path = folder / name if (folder / name).exists() else folder / f"{name}.gz"
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except FileNotFoundError:
        common.fail(
            f"{folder} has neither {name} nor {name}.gz; install Debian's dataset-fashion-mnist, "
            "or pass the folder with the four IDX files as --data"
        )
    except (OSError, EOFError, zlib.error) as error:
        common.fail(f"cannot read {path}: {error}")
    dimensions = 1 + len(item_shape)
    header = 4 + 4 * dimensions
    if len(data) < header or data[:4] != bytes([0, 0, 8, dimensions]):
        common.fail(f"{path} is not an IDX file of bytes in {dimensions} dimension(s)")
    shape = struct.unpack(f">{dimensions}I", data[4:header])
    if shape[1:] != item_shape or not shape[0]:
        common.fail(f"{path} has {shape[0]} items of shape {shape[1:]}; pass some of {item_shape}")
    if len(data) - header != math.prod(shape):
        common.fail(f"{path} is damaged: it has {len(data) - header} of {math.prod(shape)} values")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8, offset=header).view(shape)


def load(folder: Path = DATA) -> tuple[torch.Tensor, torch.Tensor]:
    """The training and the test set. A row is 784 pixels and then their label."""
    sets = []
    for part in ("train", "t10k"):
        images = read_idx(folder, f"{part}-images-idx3-ubyte", (28, 28))
        labels = read_idx(folder, f"{part}-labels-idx1-ubyte", ())
        if len(images) != len(labels):
            common.fail(f"{folder} has {len(images)} {part} images but {len(labels)} labels")
        if labels.max() > 9:
            common.fail(f"{folder} has the {part} label {labels.max()}; labels run from 0 to 9")
        sets.append(torch.cat([images.flatten(1), labels[:, None]], dim=1))
    return sets[0], sets[1]


class Classifier(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def scores(model: nn.Module, batch: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The model's logits, and the right answers."""
    batch = batch.to(next(model.parameters()).device)
    return model(batch[:, :-1] / 255 - 0.29), batch[:, -1].long()  # 0.29 is the mean pixel.


def loss_of(model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(*scores(model, batch))


def accuracy(model: nn.Module, test: torch.Tensor) -> float:
    def share_right(batch: torch.Tensor) -> torch.Tensor:
        logits, labels = scores(model, batch)
        return (logits.argmax(1) == labels).float().mean()

    return common.mean_over(test, share_right, batch_size=250)


def flags(
    about: str, rates: dict[str, float] = RATES, optimizer: str = "signum"
) -> argparse.ArgumentParser:
    parser = common.flags(about, rates, optimizer, steps=1500, batch_size=64)
    parser.add_argument("--data", type=Path, default=DATA, help="default: %(default)s")
    return parser


def main() -> None:
    args = common.start(flags(__doc__))
    train, test = load(args.data)
    model = Classifier().to(args.device)
    optimizer = common.distribute(model, args.optimizer, args.lr, args.schedule)
    for _ in common.train(model, optimizer, loss_of, train, args):
        pass
    common.finish(args, model, f"test accuracy {accuracy(model, test):.2%}")


if __name__ == "__main__":
    main()
