"""Laying out text for a terminal, in which a character may take no column, one or two."""

import textwrap
import unicodedata
from collections.abc import Container, Sequence

_GAP = "  "
_LEAST_TEXT_COLUMNS = 16


def printable(text: str) -> str:
    """Names and reasons come from the store, so nothing in them may steer a terminal."""
    return "".join(own if own.isprintable() else "?" for own in text)


def columns(text: str) -> int:
    return sum(
        2 if unicodedata.east_asian_width(own) in "WF" else 1
        for own in text
        if not unicodedata.combining(own)
    )


def cut(text: str, width: int) -> str:
    if columns(text) <= width:
        return text
    dots, text = ".." if width > 4 else "", text[:width]
    while columns(text + dots) > width:
        text = text[:-1]
    return text + dots


def wrap(text: str, width: int | None) -> list[str]:
    text = printable(text)
    return [text] if width is None else [cut(line, width) for line in textwrap.wrap(text, width)]


def table(
    headings: Sequence[str],
    rows: Sequence[Sequence[str]],
    texts: Container[str],
    first_to_go: Sequence[str],
    width: int | None,
) -> list[str]:
    """The columns of `texts` are aligned left. To fit, they are cut and then others are dropped."""
    cells = {own[0]: list(map(printable, own)) for own in zip(headings, *rows, strict=True)}
    widths = {heading: max(map(columns, own)) for heading, own in cells.items()}
    if width is not None:
        widths = _fitted(widths, texts, first_to_go, width)

    def padded(heading: str, row: int) -> str:
        cell = cut(cells[heading][row], widths[heading])
        spaces = " " * (widths[heading] - columns(cell))
        return cell + spaces if heading in texts else spaces + cell

    lines = [_GAP.join(padded(own, row) for own in widths).rstrip() for row in range(len(rows) + 1)]
    return lines if width is None else [cut(line, width) for line in lines]


def _fitted(
    wanted: dict[str, int], texts: Container[str], first_to_go: Sequence[str], width: int
) -> dict[str, int]:
    def spare() -> int:
        return width - sum(widths.values()) - len(_GAP) * (len(widths) - 1)

    widths = {own: min(n, _LEAST_TEXT_COLUMNS) if own in texts else n for own, n in wanted.items()}
    for heading in first_to_go:
        if spare() < 0:
            del widths[heading]
    while spare() > 0 and (short := [own for own in widths if widths[own] < wanted[own]]):
        widths[min(short, key=widths.__getitem__)] += 1
    return widths
