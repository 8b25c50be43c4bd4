"""Train with every contender of a study, at this job's number of ranks.

Start it on 4 ranks, which search for the tunings, and then on others, which reuse the best. Runs
that build/quality.jsonl already holds are not repeated.
"""

import argparse
import sysconfig
from pathlib import Path

import torch

import fashion_mnist
import horosign as hs
import language_model
from quality_runs import (
    FASHION_MNIST,
    LANGUAGE_MODEL,
    RECIPES,
    RULES,
    TRANSFORMER,
    Entrant,
    Tuning,
)
from quality_study import Study

HELD_OUT_WINDOWS = 2048


def python_source() -> tuple[torch.Tensor, torch.Tensor]:
    """Distinct windows that do not overlap, with those of every tenth module held out."""
    length, is_held_out = language_model.CONTEXT + 1, dict[bytes, bool]()
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    for number, text in enumerate(map(Path.read_bytes, modules)):
        for end in range(length, len(text) + 1, length):
            is_held_out.setdefault(text[end - length : end], number % 10 == 9)
    train, held_out = (
        torch.tensor([list(window) for window, held in is_held_out.items() if held == wanted])
        for wanted in (False, True)
    )
    return train, held_out[:: len(held_out) // HELD_OUT_WINDOWS][:HELD_OUT_WINDOWS]


def transformer() -> torch.nn.Module:
    return language_model.Transformer(width=128, layers=4)


def recipes() -> None:
    study = Study(TRANSFORMER, transformer, python_source(), language_model.loss_of)
    for entrant in RECIPES:
        study.run(entrant)


def rules() -> None:
    lm, fashion = language_model, fashion_mnist
    for study, rates in (
        (Study(LANGUAGE_MODEL, lm.Transformer, lm.load(), lm.loss_of), lm.RATES),
        (
            Study(
                FASHION_MNIST, fashion.Classifier, fashion.load(), fashion.loss_of, fashion.accuracy
            ),
            fashion.RATES,
        ),
    ):
        for contender in RULES:
            study.run(Entrant(contender, Tuning(rates[contender.optimizer]), other_ranks=(2, 8)))


if __name__ == "__main__":
    studies = {"recipes": recipes, "rules": rules}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    chosen = studies[parser.parse_args().study]
    hs.init()
    chosen()
