"""A run as people want to see it: a table of its sites, and its weights in a file."""

import time
from pathlib import Path
from typing import NamedTuple

import torch

from horosign._swarm import rules, tables
from horosign._swarm.records import Verdict
from horosign._swarm.replay import Replay, SharedWeights
from horosign._swarm.run import Run

_HEADINGS = "site", "name", "loss", "samples/s", "share", "steps", "sent", "last heard", "state"
_LEFT_ALIGNED = "name", "state"
_FIRST_TO_GO = "sent", "share", "last heard", "steps", "site", "samples/s"  # On a narrow screen.


def duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def progress(head: Verdict) -> str:
    if not head.data:
        return f"{head.steps:,} steps"
    if head.plan and head.plan.steps:
        return f"{head.steps:,} of {head.plan}"
    return f"{head.progress():.1%} of {head.plan} trained on, {head.steps:,} steps"


class Status(NamedTuple):
    """A run at one moment."""

    head: Verdict
    age: float  # The seconds since that verdict was written.
    patience: float

    @classmethod
    async def of(cls, run: Run, head: Verdict) -> "Status":
        return cls(head, time.time() - await run.written_at(head), run.limits.patience)

    @property
    def is_running(self) -> bool:
        return bool(self.head.sites) and self.age < self.patience

    @property
    def is_over(self) -> bool:
        """Whether the data is done, and no site is still sending its last steps."""
        return self.head.is_data_done and not (self.is_running and rules.unfinished(self.head))

    @property
    def silent(self) -> set[int]:
        """The sites that seem to be gone, though the run has not given up on them yet."""
        return {
            number
            for number, site in self.head.sites.items()
            if self.head.clock - site.heard + self.age > self.patience / 2
            and site.report.activity != "finished"
        }

    def _state(self) -> str:
        if self.head.is_data_done:
            return "has finished"
        return "is training" if self.is_running else "has no site running"

    def _rows(self) -> dict[int, list[str]]:
        """The living sites, and then those that are gone, the latest first."""
        head, rows, silent = self.head, {}, self.silent
        share = rules.shares(rules.active(head))
        for number, site in sorted(head.sites.items()):
            report = site.report
            activity: str = report.activity
            if activity == "training" and number not in share:
                activity = "paused"
            rows[number] = [
                str(number),
                site.name,
                "" if report.loss is None else f"{report.loss:#.4g}".rstrip("."),
                f"{report.speed:,.1f}",
                f"{share.get(number, 0):.0%}" if self.is_running else "",
                f"{report.steps:,}",
                _size(report.bytes_sent),
                f"{duration(head.clock - site.heard + self.age)} ago",
                "silent" if number in silent else activity,
            ]
        for own in reversed(head.former):
            totals = f"{own.steps:,}", _size(own.bytes_sent)
            heard = f"{duration(head.clock - own.heard + self.age)} ago"
            state = f"{'left' if own.cause == 'left' else 'left out'}: {own.reason}"
            rows[own.number] = [str(own.number), own.name, "", "", "", *totals, heard, state]
        return rows

    def facts(self) -> object:
        """What `lines` shows, without the times that grow by themselves."""
        heard = _HEADINGS.index("last heard")
        rows = [row[:heard] + row[heard + 1 :] for row in self._rows().values()]
        return self._state(), progress(self.head), rows

    def lines(self, width: int | None = None, height: int | None = None) -> list[str]:
        """What does not fit is left out, beginning with what matters least."""
        head, rows = self.head, self._rows()
        summary = f"The run {self._state()}: {progress(head)}, last turn {duration(self.age)} ago."
        lines, details = tables.wrap(summary, width), []
        if self.is_running and rules.active(head):
            seconds = rules.PARTS * head.usual_seconds
            every = f"{seconds:.2g} s" if seconds < 10 else duration(seconds)
            details = tables.wrap(f"Each weight is exchanged about every {every}.", width)
        if not rows:
            return lines
        room = len(rows) if height is None else max(height - len(lines) - 1, 0)
        if height is None or room > len(rows) + len(details):
            lines += [*details, ""]
        shown = list(rows)[: room if room >= len(rows) else max(room - 1, 0)]
        cells = [rows[number] for number in sorted(shown)]
        if cells:
            lines += tables.table(_HEADINGS, cells, _LEFT_ALIGNED, _FIRST_TO_GO, width)
        if hidden := len(rows) - len(shown):
            lines += tables.wrap(f"{hidden} more site(s) do not fit.", width)
        return lines


async def export(run: Run, path: Path) -> Verdict:
    """Gives the verdict after which the weights were written."""
    import safetensors.torch

    layout = run.layout
    values = torch.empty(layout.numel, dtype=torch.float32, device="cpu")
    shared = SharedWeights(layout, run.description.outer_lr, values)
    async for work in Replay(run, shared.at).until(await run.head()):
        shared.apply(work)
    tensors = {
        own.name: values[start : start + own.numel]
        .view(list(own.shape))
        .to(getattr(torch, own.dtype), copy=True)
        for own, start in zip(layout.tensors, layout.starts, strict=False)
    }
    last = await run.past_verdict(shared.at[0] or 0)
    partial = path.with_name(f".{path.name}.{run.id[:8]}.partial")
    try:
        safetensors.torch.save_file(tensors, partial, {"format": "pt", "turn": str(last.turn)})
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return last
