"""A run as people want to see it: a table of its sites, and its weights in a file."""

import time
from collections.abc import Sequence
from pathlib import Path

import torch

from horosign._swarm import rules
from horosign._swarm.records import Verdict
from horosign._swarm.replay import Replay, SharedWeights
from horosign._swarm.run import Run

_HEADINGS = "site", "name", "samples/s", "share", "steps", "sent", "last heard", "state"
_LEFT_ALIGNED = 1, 7


def _duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Names and reasons come from the store, so nothing in them may steer a terminal."""
    rows = [["".join(c if c.isprintable() else "?" for c in cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if place in _LEFT_ALIGNED else cell.rjust(width)
            for place, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


def describe(head: Verdict, age: float, patience: float) -> str:
    """`age` is the number of seconds since that verdict was written."""
    is_running = bool(head.sites) and age < patience
    if head.is_data_done:
        state = "has finished"
    else:
        state = "is training" if is_running else "has no site running"
    done = f"{head.progress():.1%} of {head.data[1]} epoch(s) trained on, " if head.data else ""
    lines = [f"The run {state}: {done}{head.steps:,} steps, last turn {_duration(age)} ago."]
    if is_running and rules.active(head):
        lines.append(
            f"Each weight is exchanged about every {rules.PARTS * head.usual_seconds:.2g} s."
        )
    share, rows = rules.shares(rules.active(head)), {}
    for number, site in head.sites.items():
        report, silence = site.report, head.clock - site.heard + age
        activity: str = report.activity
        if activity == "training" and number not in share:
            activity = "paused"
        rows[number] = [
            site.name,
            f"{report.speed:,.1f}",
            f"{share.get(number, 0):.0%}" if is_running else "",
            f"{report.steps:,}",
            _size(report.bytes_sent),
            f"{_duration(silence)} ago",
            "silent" if silence > patience / 2 else activity,
        ]
    for own in head.former:
        totals = f"{own.steps:,}", _size(own.bytes_sent)
        heard = f"{_duration(head.clock - own.heard + age)} ago"
        state = "left" if own.cause == "left" else "left out"
        rows[own.number] = [own.name, "", "", *totals, heard, f"{state}: {own.reason}"]
    table = _table([_HEADINGS, *([str(number), *rows[number]] for number in sorted(rows))])
    return "\n".join([*lines, "", *table] if rows else lines)


async def status(run: Run) -> str:
    head = await run.head()
    return describe(head, time.time() - await run.written_at(head), run.limits.patience)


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
