"""A voting step: casts that can be thrown away, one agreement, then the commit."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from horosign._errors import HorosignError
from horosign._job.reports import Note
from horosign._kernels import Rule
from horosign._torch import Scaling
from horosign._training.agreement import Agreement
from horosign._training.ballots import Ballots, Carries
from horosign._training.checks import Checks
from horosign._training.driver import Driver, Options
from horosign._training.team import Report
from horosign.optim._base import SignOptimizerBase, warns_of_lr
from horosign.optim._bucket import Bucket, UpdateRule
from horosign.optim._parameters import select

# Edits through `.data` leave no trace, so some early casts are made again and compared.
_FIRST_AUDITS = 3
_AUDIT_EVERY = 100


class _GradientSigns(UpdateRule):
    """The rule for an optimizer that is not a sign optimizer. Its state counts commits."""

    _moves_weights = False

    def __init__(self) -> None:
        self.state = defaultdict(dict)


class Voting(Driver[Ballots]):
    def __init__(
        self, optimizer: torch.optim.Optimizer, names: Mapping[torch.Tensor, str], options: Options
    ) -> None:
        self.rule = optimizer if isinstance(optimizer, SignOptimizerBase) else _GradientSigns()
        self.carries = self.rule._kernel is Rule.ADAMW
        if self.carries and options.abstain:
            raise ValueError(
                "SignAdamW's carry already repays the votes of zeros, so it takes no abstain=True"
            )
        super().__init__(optimizer, names, options, Checks())
        # Other optimizers scale their steps in ways of their own, so no one limit fits them.
        self._watches_lr = isinstance(optimizer, torch.optim.SGD)
        self.agreement: Agreement | None = None
        self._parked: dict[int, torch.Tensor] = {}  # The carries of parameters outside the plan.
        self._loaded_carries: Carries | None = None  # To replace the present ones; {} for zeros.

    def mode(self) -> str:
        subject = "its update" if self.rule._moves_weights else "the gradients' signs"
        bits = "two bits" if self.options.abstain else "one bit"
        return f"votes on {subject} over {self.members.size} rank(s), at {bits} a parameter"

    def description(self) -> dict[str, object]:
        options = self.options
        return {**super().description(), "exchange": options.exchange, "abstain": options.abstain}

    def start_afresh(self, in_new_session: bool) -> None:
        # No rank votes while another has joined, so a join leaves their histories equal.
        if in_new_session:
            super().start_afresh(in_new_session)
            self._parked = {}
            self.agreement = Agreement(self.options.process_set, self.number, self.carries)

    def loaded(self) -> None:
        super().loaded()
        self._loaded_carries = {} if self.carries else None

    def cast(
        self, parcel: Ballots, as_zeros: bool = False, ballot: torch.Tensor | None = None
    ) -> None:
        with self.session.timed("pack", parcel.bucket.name):
            parcel.bucket.cast(
                self.optimizer.param_groups,
                self.members.position,
                self.members.size,
                as_zeros=as_zeros,
                ballot=ballot,
            )

    def send_early(self, parcel: Ballots) -> None:
        if parcel.bucket.fits():
            self.cast(parcel)
            parcel.fingerprint = parcel.bucket.fingerprint(self.optimizer.param_groups)
            parcel.send(quiet=True)

    def _why_stale(self, parcel: Ballots) -> str:
        bucket = parcel.bucket
        if parcel.fingerprint is None:  # Left by a step that raised.
            return "a step was interrupted"
        if parcel.fingerprint[0] != bucket.fingerprint(self.optimizer.param_groups)[0]:
            return (
                "a gradient or the optimizer changed between backward and step(), as by clipping "
                "or another backward"
            )
        if self.meetings <= _FIRST_AUDITS or self.meetings % _AUDIT_EVERY == 0:
            again = torch.empty_like(bucket.ballot)
            self.cast(parcel, ballot=again)
            if not torch.equal(again, bucket.ballot):
                return "a gradient was edited through .data between backward and step()"
        return ""

    def _nonfinite(self) -> str:
        bad = next(filter(None, (parcel.bucket.nonfinite() for parcel in self.parcels)), None)
        return "" if bad is None else bad.name

    def _finish_casting(self, scaling: Scaling | None) -> Report:
        """Send what backward has not. Every bucket goes once, even if known to be of no use,
        since other ranks may have sent it already."""
        outdated = self.parcels_are_outdated
        stale = "a GradScaler is in use" if scaling is not None and self.overlap else ""
        for parcel in self.parcels:
            if parcel.pending is None:
                if not outdated:
                    self.cast(parcel)
                parcel.send(quiet=True)
            elif not (stale or outdated):
                stale = self._why_stale(parcel)
            parcel.fingerprint = None
        gradients = ((entry.index, entry.parameter.grad) for entry in self.parameters.entries)
        return {
            "digests": self.checks.digests,
            "used": f"{self.parameters.with_gradients():x}",
            "sparse": []
            if self.rule._moves_weights
            else [(i, g.sparse_dim()) for i, g in gradients if g is not None and g.is_sparse],
            "stale": stale,
            "outdated": outdated,
            "nonfinite": self._nonfinite(),
            "overflow": scaling is not None and scaling.overflowed(),
            "loaded": self._carry_state(),
        }

    def _carry_state(self) -> str:
        if self._loaded_carries is None:
            return ""
        return "saved" if self._loaded_carries else "zeros"

    def _adopt_loaded_carries(self, notes: list[Note]) -> bool:
        """A load on any rank zeroes the carry on all, unless all have loaded one."""
        states = {note.content["loaded"] for note in notes}
        if states == {""}:
            return False
        self._parked = dict(self._loaded_carries or {}) if states == {"saved"} else {}
        self._loaded_carries = None
        for parcel in self.parcels:
            parcel.set_carries(self._parked)
        return True

    def _meet(self, report: Report) -> list[Note]:
        notes = self.team.wait(self.number, lambda: report)
        if absent := set(self.members.ranks).difference(*(note.ranks for note in notes)):
            raise HorosignError(
                f"a vote needs rank {min(absent)}, which has called join(); give every rank the "
                "same number of steps, or average with op=hs.Average"
            )
        for parcel in self.parcels:
            parcel.arrive()
        return notes

    def _cast_again(self, as_zeros: bool = False) -> list[Note]:
        for parcel in self.parcels:
            self.cast(parcel, as_zeros)
            parcel.send(quiet=True)
        return self._meet({"nonfinite": self._nonfinite()})

    def make_parcels(self) -> None:
        """Every member calls it, with no exchange in flight."""
        for parcel in self.parcels:
            self._parked.update(parcel.gather_carries())
        self.use_parcels(
            [
                Ballots(
                    Bucket(entries, self.rule, self.options.abstain),
                    self.options,
                    f"ballot {n} of optimizer {self.number}",
                    self._parked if self.carries else None,
                )
                for n, entries in enumerate(self.plan.buckets(self.parameters.entries))
            ]
        )
        for entry in select(self.parameters.entries, self.plan.mask):
            self._parked.pop(entry.index, None)

    def _agree(self, scaling: Scaling | None) -> list[Note] | None:
        """The one place that decides whether a step commits. If so, every verdict is in."""
        if scaling is not None:
            scaling.unscale()
        self.describe_step()
        reports = notes = self._meet(self._finish_casting(scaling))
        self.checks.review(self.session, self.members, notes)
        self.meetings += 1
        stale = next((note for note in notes if note.content["stale"]), None)
        if stale is not None:
            self.stop_overlap(f"on rank {stale.ranks[0]} {stale.content['stale']}")
        loaded = self._adopt_loaded_carries(notes)
        overflowed = any(note.content["overflow"] for note in notes)
        if scaling is not None:
            scaling.settle(overflowed)
        if overflowed:
            return None
        replans = self.plan.admit(_used(notes)) or any(note.content["outdated"] for note in notes)
        if replans:
            self.make_parcels()
        if replans or loaded or stale is not None:
            notes = self._cast_again()
        for has_tried_zeros in (False, True):
            bad = [note for note in notes if note.content["nonfinite"]]
            if not bad:
                break
            where = f"'{bad[0].content['nonfinite']}' on rank {bad[0].ranks[0]}"
            if not self.skips.tries_zeros(where, self.members, has_tried_zeros):
                return None
            notes = self._cast_again(any(self.session.rank in note.ranks for note in bad))
        self.skips.in_a_row = 0
        return reports

    def _vote(self, scaling: Scaling | None) -> bool:
        try:
            reports = self._agree(scaling)
            if reports is not None:
                self._commit(reports)
            return reports is not None
        finally:
            for parcel in self.parcels:
                parcel.bucket.release()

    def _commit(self, reports: list[Note]) -> None:
        used = _used(reports)
        parcels = [parcel for parcel in self.parcels if parcel.mask & used]
        assert self.agreement is not None
        if parcels:
            self.agreement.record(parcels)
        for parcel in parcels:
            bucket = parcel.bucket
            with self.session.timed("apply", bucket.name):
                if self.rule._moves_weights:
                    bucket.commit(self.optimizer.param_groups, parcel.verdict, used)
                else:
                    bucket.replace_gradients(parcel.verdict, used)
            parcel.commit_carry(used)
        self.session.count_fp32_allreduce(self.members, sum(p.bucket.numel for p in parcels))
        for index, dims in {i: d for note in reports for i, d in note.content["sparse"]}.items():
            parameter = self.parameters.entries[index].parameter
            assert parameter.grad is not None
            parameter.grad = parameter.grad.to_sparse(dims)
        if self.plan.prune(used):
            self.make_parcels()

    def end_pass(self) -> bool:
        super().end_pass()
        return False

    def before_step(self, scaling: Scaling | None) -> bool:
        if self._watches_lr:
            self._watches_lr = not warns_of_lr(self.optimizer, "SGD with op=MajorityVote")
        return self.rule._moves_weights or self._vote(scaling)

    def sign_step(self, optimizer: SignOptimizerBase, scaling: Scaling | None) -> None:
        self._vote(scaling)

    def shared_state(self) -> dict[str, Any]:
        """What belongs to the job and is in no state_dict(), by parameter. All members call it."""
        self.attach()
        if not self.rule._moves_weights:
            pairs = ((e.index, self.rule.state.get(e.parameter)) for e in self.parameters.entries)
            return {"commits": {index: state["step"] for index, state in pairs if state}}
        if not self.carries:
            return {}
        notes = self.team.meet({"loaded": self._carry_state()})
        states = {note.content["loaded"] for note in notes}
        if states != {""}:
            return {"carries": dict(self._loaded_carries or {}) if states == {"saved"} else {}}
        carries = dict(self._parked)
        for parcel in self.parcels:
            carries.update(parcel.gather_carries())
        return {"carries": carries}

    def load_shared_state(self, shared: Mapping[str, Any]) -> None:
        """After load_state_dict(). Carries are of use only among as many ranks as saved them."""
        self.refresh()
        if self.carries:
            self._loaded_carries = shared.get("carries", {})
        if not self.rule._moves_weights:
            self.rule.state.clear()
            for index, commits in shared.get("commits", {}).items():
                self.rule.state[self.parameters.entries[index].parameter] = {"step": commits}


def _used(notes: list[Note]) -> int:
    """The parameters that have a gradient on any rank."""
    return functools.reduce(operator.or_, (int(note.content["used"], 16) for note in notes))
