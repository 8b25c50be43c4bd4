"""What a save and a load have been given, on which the ranks must agree."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from horosign import _torch
from horosign._collectives.objects import broadcast_plain
from horosign._job.hosts import Hosts
from horosign._job.process_sets import global_process_set
from horosign._state.together import Call
from horosign._training.handle import Handle

VALUE = "a plain value"


def _kind(thing: object) -> str:
    if isinstance(thing, torch.nn.Module):
        return "a module"  # Its keys tell whether it fits, whatever its class is called by now.
    if isinstance(thing, torch.Generator) or (
        hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")
    ):
        return f"a {type(thing).__name__}"
    return VALUE


class CheckpointCall(Call):
    def __init__(self, verb: str, path: str | os.PathLike[str], things: dict[str, Any]) -> None:
        """`things` are the objects and plain values, by keyword."""
        label, self.path, self.things = f"{verb}_checkpoint", Path(path), things
        roots = Path(broadcast_plain(str(self.path), label))
        super().__init__(label, f"cannot {verb} the checkpoint '{roots}'")
        # Folders may differ between hosts, but a file of another name is another checkpoint.
        self.has_roots_name = self.path.name == roots.name
        self.hosts = Hosts.of(global_process_set)
        self.kinds = {name: _kind(thing) for name, thing in things.items()}
        self.optimizers = {n: t for n, t in things.items() if isinstance(t, torch.optim.Optimizer)}
        self.by_host = [n for n, t in things.items() if (h := Handle.of(t)) and h.votes_by_host]
        self.is_sharded = any(map(_torch.holds_shards, things.values()))
        # It is saved and returned as a plain value too; see docs/maintainers/formats.md.
        self.is_trainable_only = things.get("trainable_only") is True
        self.require_same(self._description(), "pass the same keywords on every rank")

    def _description(self) -> dict[str, str]:
        description = self.kinds | {f"the voters of {name}": "hosts" for name in self.by_host}
        if self.is_trainable_only:
            description["trainable_only"] = "True"
        if self.is_sharded:
            description["the model"] = "sharded"
        return description

    def choose(self, saved: Mapping[str, str]) -> list[str]:
        """The names to load: those asked for, and all plain values."""
        for name, kind in self.kinds.items():
            if kind == VALUE:
                raise ValueError(
                    f"{name}= has no load_state_dict(); plain values are returned instead"
                )
            if name not in saved:
                raise ValueError(
                    f"it has no {name}=, only {sorted(saved)}; pass the keywords that were passed "
                    "to hs.save_checkpoint"
                )
            if saved[name] != kind:
                raise ValueError(
                    f"its {name}= is {saved[name]}, not {kind}; pass the same kind of object that "
                    "was saved"
                )
        return [name for name, kind in saved.items() if name in self.kinds or kind == VALUE]
