"""Which optimizer `Trainer` makes, and which options one keeps in a resume from another class."""

import shutil
from pathlib import Path

import pytest
import torch

import horosign as hs
from frameworks.test_resumes import on_ranks
from saved import tiny


def made_for(kind, keywords, **options):
    import transformers

    from horosign.transformers import Trainer

    class Choosing(Trainer):
        @staticmethod
        def get_optimizer_cls_and_kwargs(args, model=None):
            return kind, {"lr": 0.002} | keywords

    args = transformers.TrainingArguments("out", use_cpu=True)
    return Choosing(tiny.Net(), args, **options).create_optimizer()


def choose_in_a_subclass():
    adamw, adafactor = torch.optim.AdamW, torch.optim.Adafactor
    for kind, keywords, options, expected in [
        (adafactor, {}, {}, adafactor),
        (adamw, {"amsgrad": True}, {}, adamw),
        (adamw, {}, {"schedule": hs.Local(2)}, adamw),
        (adamw, {"fused": True}, {}, hs.optim.SignAdamW),
        (adamw, {"fused": True}, {"muon": True}, hs.optim.SignMuon),
    ]:
        optimizer = made_for(kind, keywords, **options)
        assert type(optimizer) is expected and optimizer.defaults["lr"] == 0.002
        assert kind is adafactor or optimizer.defaults["betas"] == (0.9, 0.999)
    with pytest.raises(ValueError, match="get_optimizer_cls_and_kwargs"):
        made_for(adafactor, {}, muon=True)


def test_of_a_subclasss_choices_only_a_plain_adamw_is_replaced(run):
    on_ranks(run, choose_in_a_subclass)


def group_after(out, resume, kind, **keywords):
    net, votes = tiny.Net(), kind.__name__.startswith("Sign")
    optimizer = kind(net.parameters(), **{"lr": 0.01} | keywords)
    options = {} if votes else {"schedule": hs.Local(2)}
    tiny.accelerate(net, optimizer, options, out, 2 if resume else 1, resume)
    return optimizer.param_groups[0]


def switch_classes():
    adam, adamw, own = torch.optim.Adam, torch.optim.AdamW, hs.optim
    decays = {"weight_decay": 0.5}
    for before, saved, after, given, expected in [
        (own.SignMuon, {}, own.Muon, {}, {"gain": 0.2}),
        (own.Muon, {"momentum": 0.8}, own.SignMuon, {}, {"gain": 0.4, "momentum": 0.8}),
        (own.Muon, {"gain": 0.3}, own.Muon, {}, {"gain": 0.3}),
        (own.SignAdamW, decays, adamw, {"fused": True}, {"fused": True, **decays}),
        (own.SignAdamW, decays, adam, {}, {"weight_decay": 0}),
        (adam, decays, own.SignAdamW, {}, {"weight_decay": 0.01}),
        (adamw, decays, adam, {}, {"weight_decay": 0}),
    ]:
        group_after("out", False, before, **saved)
        outs = ["out"]
        if "gain" in expected:  # Without the ranks' files, only the state tells what has saved it.
            shutil.copytree("out", bare := f"bare{hs.rank()}", dirs_exist_ok=True)
            for path in Path(bare).rglob("horosign_rank_*"):
                path.unlink()
            outs.append(bare)
        for out in outs:
            group = group_after(out, True, after, **given)
            assert {key: group[key] for key in expected} == expected, (before, after, out)
    group_after("out", False, adamw, maximize=True)
    with pytest.raises(ValueError, match="had maximize=True, and this SignAdamW has not"):
        group_after("out", True, own.SignAdamW)


def test_an_option_that_means_something_else_to_another_class_is_not_loaded(run):
    on_ranks(run, switch_classes)
