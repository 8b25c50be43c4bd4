"""A picture of a run: each machine's loss and speed, and when it took part."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Container, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from horosign._swarm import tables
from horosign._swarm.history import History, Point, Stay
from horosign._swarm.status import Status, progress

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

SUFFIXES = ".png", ".svg", ".pdf"
_MOST_IN_LEGEND, _MOST_NAMED_ROWS, _NAME_COLUMNS = 20, 64, 28
_UNITS = ("days", 86400), ("hours", 3600), ("minutes", 60), ("seconds", 1)
_JOINED, _LEFT, _DROPPED = "joined", "left", "fell silent or was left out"
_MARKERS = {_JOINED: ">", _LEFT: "s", _DROPPED: "X"}
_BREAK = Point(math.nan, math.nan, math.nan)


def check(path: Path) -> None:
    """Refuse what would otherwise fail only after the download."""
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(
            f"cannot tell the picture's format from '{path}'; pass a file name that ends in "
            f"{', '.join(SUFFIXES[:-1])} or {SUFFIXES[-1]}"
        )
    try:
        import matplotlib.figure  # noqa: F401
    except ImportError as error:
        raise ImportError(
            f"--plot needs matplotlib ({error}); run `pip install matplotlib`, or install "
            "horosign with its extra `plot`"
        ) from None


def write(history: History, status: Status, path: Path) -> None:
    """It replaces the file in one step, so a viewer never reads half a picture."""
    import matplotlib.style

    partial = path.with_name(f".horosign-plot.{os.getpid()}.partial")
    # The user's own style could hand the sites' names to LaTeX.
    with matplotlib.style.context("default"), warnings.catch_warnings():
        # A name that the font lacks shows as boxes, and its site's number still identifies it.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        try:
            draw(history, status).savefig(partial, format=path.suffix[1:].lower(), dpi=110)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def draw(history: History, status: Status) -> Figure:
    from matplotlib.figure import Figure

    head = status.head
    alive = head.sites.keys() - status.silent
    machines = history.machines(alive)
    unit, size = next((own for own in _UNITS if head.clock >= 3 * own[1]), _UNITS[-1])
    heights = 3.2, 2.2, 0.5 + 0.2 * min(len(machines), _MOST_NAMED_ROWS)
    labels = [_label(stays) for stays in machines]
    width = 10 + 0.13 * max(map(len, labels), default=0)  # They stand on both sides of the axes.
    figure = Figure(figsize=(width, sum(heights) + 1), layout="constrained")
    loss, speed, presence = figure.subplots(3, sharex=True, height_ratios=heights)
    for row, stays in enumerate(machines):
        _draw_curves(loss, speed, stays, size, _colour(row))
        _draw_presence(presence, row, stays, alive, head.clock, size)

    where = tables.cut(tables.printable(history.run.store.name), 50)
    loss.set_title(f"{where}: {progress(head)}", parse_math=False)
    loss.set_ylabel("training loss")
    _scale_loss(loss, [p.loss for own in history.stays.values() for p in own.points.values()])
    speed.set_ylabel("samples a second")
    speed.set_ylim(0, 1.05 * speed.get_ylim()[1] if machines else 1)
    named = range(0, len(machines), math.ceil(len(machines) / _MOST_NAMED_ROWS) or 1)
    presence.set_yticks(named, [labels[row] for row in named], parse_math=False, fontsize=9)
    presence.set_ylim(max(len(machines), 1) - 0.3, -0.7)
    end = max(head.clock, 1) / size
    presence.set_xlim(-0.015 * end, 1.015 * end)
    presence.set_xlabel(f"{unit} of the run, not counting times when no site was running")
    for axes in (loss, speed, presence):
        axes.grid(alpha=0.25, axis="x" if axes is presence else "both")
        axes.set_axisbelow(True)
        axes.spines[["top", "right"]].set_visible(False)
    _draw_legend(figure, labels)
    return figure


def _colour(row: int) -> Any:
    """Ten strong colours, and then their pale twins."""
    import matplotlib

    return matplotlib.colormaps["tab20"](2 * row % 20 + row // 10 % 2)


def _label(stays: Sequence[Stay]) -> str:
    numbers = [str(own.number) for own in stays]
    listed = ", ".join(numbers if len(numbers) <= 3 else [numbers[0], "...", numbers[-1]])
    name = tables.cut(tables.printable(stays[0].name), _NAME_COLUMNS)
    return f"{name} ({'site' if len(stays) == 1 else 'sites'} {listed})"


def _draw_curves(loss: Axes, speed: Axes, stays: Sequence[Stay], size: int, colour: Any) -> None:
    points = [_BREAK]
    for stay in stays:
        # A site that has died shows the same report in every verdict until it is given up on.
        by_clock: dict[float, Point] = {}
        for _, point in sorted(stay.points.items()):
            if math.isnan(by_clock.get(point.clock, _BREAK).speed):
                by_clock[point.clock] = point
        points += [*by_clock.values(), _BREAK]
    times = [own.clock / size for own in points]
    for axes, values in ((loss, [p.loss for p in points]), (speed, [p.speed for p in points])):
        # A line does not show a point that has no neighbour.
        has = [not math.isnan(value) for value in values]
        lone = [n for n, own in enumerate(has) if own and not (has[n - 1] or has[n + 1])]
        axes.plot(times, values, color=colour, linewidth=1.3, marker=".", markevery=lone)


def _draw_presence(
    axes: Axes, row: int, stays: Sequence[Stay], alive: Container[int], now: float, size: int
) -> None:
    bars: list[float] = []
    events: dict[str, list[float]] = {event: [] for event in _MARKERS}
    for stay in stays:
        bars += [stay.start / size, (now if stay.number in alive else stay.heard) / size, math.nan]
        events[_JOINED].append(stay.start / size)
        if stay.number not in alive:
            events[_LEFT if stay.cause == "left" else _DROPPED].append(stay.heard / size)
    axes.plot(bars, [row] * len(bars), color=_colour(row), linewidth=7, solid_capstyle="butt")
    for event, times in events.items():
        if times:
            axes.plot(times, [row] * len(times), **_event_style(event))


def _event_style(event: str) -> dict[str, Any]:
    return {
        "linestyle": "",
        "marker": _MARKERS[event],
        "markersize": 6 if event == _LEFT else 8,
        "color": "black",
        "markeredgecolor": "white",
        "markeredgewidth": 0.6,
    }


def _scale_loss(axes: Axes, losses: Sequence[float]) -> None:
    known = [own for own in losses if not math.isnan(own)]
    if not known:
        axes.set_yticks([])
        note = "No site has reported a loss."
        axes.text(0.5, 0.5, note, ha="center", color="grey", transform=axes.transAxes)
    elif max(known) > 30 * min(known) > 0:
        axes.set_yscale("log")


def _draw_legend(figure: Figure, labels: Sequence[str]) -> None:
    from matplotlib.lines import Line2D

    shown = labels[:_MOST_IN_LEGEND]
    entries = [(Line2D([], [], color=_colour(n), linewidth=3), own) for n, own in enumerate(shown)]
    if more := len(labels) - len(shown):
        entries.append((Line2D([], [], linestyle=""), f"and {more} more"))
    entries += [(Line2D([], [], **_event_style(event)), event) for event in _MARKERS]
    # The texts are set afterwards, since matplotlib may skip a label that starts with "_".
    handles, blanks = [handle for handle, _ in entries], [" "] * len(entries)
    legend = figure.legend(handles, blanks, loc="outside right upper", frameon=False, fontsize=9)
    for text, (_, label) in zip(legend.get_texts(), entries, strict=True):
        text.set(text=label, parse_math=False)
