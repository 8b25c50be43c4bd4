"""Train the Fashion-MNIST classifier with a sign rule written in Python.

horosignrun -np 2 python examples/custom_rule.py
"""

from typing import Any

from torch import Tensor

import common
import fashion_mnist
import horosign as hs

Table = dict[str, Any]


class NesterovSignum(hs.optim.SignOptimizer):
    """Signum that looks a step ahead: it votes for what its momentum is about to become."""

    state_names = ("momentum",)  # Each starts as zeros in the parameter's shape.

    def direction(self, param: Tensor, grad: Tensor, state: Table, group: Table) -> Tensor:
        # This may run during backward, twice, or for a step that is skipped, so it changes nothing.
        momentum: Tensor = state["momentum"].lerp(grad, 1 - group["beta"])
        return momentum.lerp(grad, 1 - group["beta"])

    def update(self, param: Tensor, grad: Tensor, state: Table, group: Table) -> None:
        # This runs once, when all ranks have agreed on the step. The library moves `param`.
        state["momentum"].lerp_(grad, 1 - group["beta"])


def main() -> None:
    common.OPTIMIZERS["nesterov"] = lambda params, lr: NesterovSignum(params, lr, beta=0.9)
    rates = {"nesterov": fashion_mnist.RATES["signum"], **fashion_mnist.RATES}
    args = common.start(fashion_mnist.flags(__doc__, rates, "nesterov"))
    train, test = fashion_mnist.load(args.data)
    model = fashion_mnist.Classifier().to(args.device)
    optimizer = common.distribute(model, args.optimizer, args.lr, args.schedule)
    for _ in common.train(model, optimizer, fashion_mnist.loss_of, train, args):
        pass
    common.finish(args, model, f"test accuracy {fashion_mnist.accuracy(model, test):.2%}")


if __name__ == "__main__":
    main()
