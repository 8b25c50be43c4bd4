"""Train on Fashion-MNIST with ranks that corrupt their gradients: `make bad-voters`."""

import json
import warnings
from argparse import Namespace
from typing import Any

import torch

import byzantine
import common
import fashion_mnist
import horosign as hs
from quality_runs import BAD_VOTERS

SETTINGS = Namespace(steps=600, batch_size=64, seed=0)
RATES = {"signum": 2e-3, "signadamw": 4e-3, "sgd": 0.1, "lion": 1e-3, "signsgd": 2e-3}
CASES = {
    "none": [],
    "3 invert": ["invert"] * 3,
    "1 inverts and scales": ["invert-and-scale"],
    "3 randomise": ["randomise"] * 3,
    "1 sticks": ["stick"],
}


def measure(name: str, case: str, train: torch.Tensor, test: torch.Tensor) -> dict[str, Any]:
    torch.manual_seed(SETTINGS.seed)
    model = fashion_mnist.Classifier()
    byzantine.corrupt(model, CASES[case])
    optimizer = common.distribute(model, name, RATES[name])
    steps, accuracies, agreement = [0], [fashion_mnist.accuracy(model, test)], []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            for step in common.train(model, optimizer, fashion_mnist.loss_of, train, SETTINGS):
                if step % 50 == 0:
                    steps.append(step)
                    accuracies.append(fashion_mnist.accuracy(model, test))
                    if optimizer.op == hs.MajorityVote:
                        agreement.append(optimizer.agreement())
        except hs.NonFiniteError:
            steps.append(SETTINGS.steps)
            accuracies.append(fashion_mnist.accuracy(model, test))
    said = "".join(str(warning.message) for warning in caught)
    named = [rank for rank in range(hs.size()) if f"rank {rank} agreed" in said]
    common.say(f"{name}, {case}: {accuracies[-1]:.1%}; warnings name the ranks {named}")
    curves = {"steps": steps, "accuracies": accuracies, "agreement": agreement}
    return {"optimizer": name, "case": case, "named": named, **curves}


def main() -> None:
    hs.init()
    train, test = fashion_mnist.load()
    runs = [
        measure(name, case, train, test)
        for name in ("signum", "signadamw", "sgd")
        for case in CASES
    ]
    runs += [measure(name, "3 invert", train, test) for name in ("lion", "signsgd")]
    if hs.rank() == 0:
        BAD_VOTERS.write_text(json.dumps(runs))


if __name__ == "__main__":
    main()
