"""Train the Fashion-MNIST classifier while some ranks corrupt their gradients.

horosignrun -np 7 python examples/byzantine.py --faults invert invert invert
horosignrun -np 7 python examples/byzantine.py --faults invert-and-scale --optimizer sgd
"""

from collections.abc import Callable, Sequence

import torch

import common
import fashion_mnist
import horosign as hs

FAULTS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "invert": lambda gradient: -gradient,
    "randomise": lambda gradient: torch.randn_like(gradient) * gradient.std(),
    "scale": lambda gradient: 100 * gradient,
    "invert-and-scale": lambda gradient: -100 * gradient,
    "stick": torch.ones_like,
}


def corrupt(model: torch.nn.Module, faults: Sequence[str]) -> list[str]:
    """Give each of the last ranks one of `faults`, and return every rank's role."""
    if len(faults) > hs.size():
        common.fail(f"{len(faults)} faults need as many ranks, and this job has {hs.size()}")
    roles = ["honest"] * (hs.size() - len(faults)) + list(faults)
    if fault := FAULTS.get(roles[hs.rank()]):
        torch.manual_seed(torch.initial_seed() + hs.rank())  # Each rank's noise is its own.
        for parameter in model.parameters():
            parameter.register_hook(fault)
    return roles


def main() -> None:
    parser = fashion_mnist.flags(__doc__)
    parser.add_argument(
        "--faults", nargs="*", choices=FAULTS, default=["invert"], help="one for each bad rank"
    )
    args = common.start(parser)
    train, test = fashion_mnist.load(args.data)
    model = fashion_mnist.Classifier().to(args.device)
    roles = corrupt(model, args.faults)
    optimizer = common.distribute(model, args.optimizer, args.lr, args.schedule)
    try:
        for _ in common.train(model, optimizer, fashion_mnist.loss_of, train, args):
            pass
    except hs.NonFiniteError as error:
        common.say(f"training broke down: {error}")

    if optimizer.op == hs.MajorityVote and not args.local:
        for rank, share in enumerate(optimizer.agreement()):
            common.say(
                f"rank {rank} ({roles[rank]}) agreed with the verdict in {share:.1%} of bits"
            )
    accuracy = fashion_mnist.accuracy(model, test)
    common.finish(args, model, f"test accuracy {accuracy:.2%} with {len(args.faults)} bad rank(s)")


if __name__ == "__main__":
    main()
