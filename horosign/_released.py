"""The names under which pickles know horosign's classes and functions."""

from __future__ import annotations

import importlib
import sys

import torch

# Pickles of release 0.1.0 name these modules. Each stands for the one that has its contents now.
_MOVED = {
    "_checkpoint": "_state.checkpoints.api",
    "_compression": "_collectives.compression",
    "_distributed": "_training",
    "_distributed.optimizer": "_training.wrapper",
    "_distributed.schedules": "_training.schedules.choices",
    "_lifecycle": "_job.lifecycle",
    "_process_sets": "_job.process_sets",
    "_queries": "_job.queries",
    "_replicas": "_state.broadcasts",
    "_session": "_job.session",
    "_stats": "_job.stats",
    "_sync_batch_norm": "_collectives.batch_norm",
    "_timeline": "_job.timeline",
}


def serve_old_modules() -> None:
    for old, new in _MOVED.items():
        sys.modules[f"horosign.{old}"] = importlib.import_module(f"horosign.{new}")


def publish(*modules: str) -> None:
    """Have each public class give the first of `modules` that has it, so that it may move."""
    old_names = {f"horosign.{new}": f"horosign.{old}" for old, new in _MOVED.items()}
    for module in map(sys.modules.__getitem__, modules):
        for kind in map(vars(module).get, module.__all__):
            if isinstance(kind, type) and "._" in (home := kind.__module__):
                kind.__module__ = module.__name__
                # A script that allows the class to torch.load does so by its new name alone.
                old_name = f"{old_names.get(home, home)}.{kind.__qualname__}"
                torch.serialization.add_safe_globals([(kind, old_name)])
