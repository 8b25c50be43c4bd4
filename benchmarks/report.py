"""Tables and pictures. Some go straight into docs/, though never from the quick form."""

import contextlib
import itertools
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks import QUICK, RESULTS, ROOT

DOCS = ROOT / "docs"
IMAGES = DOCS / "images"
MARKERS = "osD^vP*X<>hp"
Row = Sequence[object]
Curve = list[tuple[float, float]]  # Seconds, and the held-out loss then.


def spread(values: Sequence[float], digits: int) -> str:
    """The median, and the range if there is one."""
    least, middle, most = (f"{of(values):.{digits}f}" for of in (min, statistics.median, max))
    return middle if least == most else f"{middle} ({least} to {most})"


def print_table(header: Row, rows: Iterable[Row]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, *rows)]
    lines.insert(1, "|---" * len(header) + "|")
    table = "\n".join(lines)
    print(f"\n{table}", flush=True)
    return table


def print_columns(corner: str, columns: Mapping[str, Mapping[str, object]]) -> None:
    """Each column has its cells by the name of their row."""
    names = next(iter(columns.values()))
    rows = ([name, *(column[name] for column in columns.values())] for name in names)
    print_table([corner, *columns], rows)


def put_table(name: str, header: Row, rows: Iterable[Row]) -> None:
    """Print it, and replace what stands between two comments for `name` on any page of docs/."""
    table, start, end = print_table(header, rows), f"<!-- {name} -->", f"<!-- end of {name} -->"
    for page in DOCS.rglob("*.md"):
        text = page.read_text(encoding="utf-8")
        if start in text and not QUICK:
            before, after = text[: text.index(start)], text[text.index(end) :]
            page.write_text(f"{before}{start}\n{table}\n{after}", encoding="utf-8")


@contextlib.contextmanager
def picture(path: Path, inches: tuple[float, float], *grid: int, **sharing: Any) -> Iterator[Any]:
    """Yields what `Figure.subplots` returns, and saves it with the legend of the first axes."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=inches, layout="constrained")
    yield figure.subplots(*grid, **sharing)
    for axes in figure.axes:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    entries = figure.axes[0].get_legend_handles_labels()
    if entries[0]:
        figure.legend(*entries, loc="outside right upper", frameon=False)
    path = RESULTS / f"quick-{path.name}" if QUICK else path
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100, metadata={"Date": None, "Creator": None})
    print(f"\nThe plot is {path}")


def compare_runs(title: str, path: Path, curves: Mapping[str, Curve]) -> None:
    """The result of a race on the clock: where each run ended, and a picture of its way there."""
    ends = ([name, f"{own[-1][0]:.1f}", f"{own[-1][1]:.4f}"] for name, own in curves.items())
    print_table([title, "Seconds", "Held-out loss"], ends)
    with picture(path, (10, 3.8)) as axes:
        for (name, curve), marker in zip(curves.items(), itertools.cycle(MARKERS)):
            axes.plot(*zip(*curve, strict=True), marker=marker, label=name)
        axes.set(xlabel="seconds", ylabel="held-out loss, nats per byte", xlim=(0, None))
