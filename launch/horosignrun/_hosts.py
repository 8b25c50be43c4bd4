"""Where the ranks go: `-H` lists and hostfiles."""

import re
from pathlib import Path

from horosignrun._errors import Refusal

# A name never starts with a dash, which ssh would take for an option.
_ENTRY = re.compile(
    r"(?P<name>(?:\w[\w.-]*@)?\w[\w.-]*)"
    r"(?:(?:\s*:\s*|\s+slots\s*=\s*)(?P<slots>\d{1,9}))?"
    r"(?:\s+max[-_]slots\s*=\s*\d+)?",
    re.IGNORECASE,
)


def _add(hosts: dict[str, int], entry: str, place: str) -> None:
    match = _ENTRY.fullmatch(entry.strip())
    if not match or not match["name"].isascii():
        raise Refusal(
            f"{place}: cannot read {entry[:80]!r}; write 'host slots=4', 'host:4' or 'host'"
        )
    hosts[match["name"]] = hosts.get(match["name"], 0) + int(match["slots"] or 1)


def _read(path: str) -> dict[str, int]:
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise Refusal(f"cannot read the hostfile {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise Refusal(f"the hostfile {path} is not UTF-8 text; save it as UTF-8") from None
    hosts: dict[str, int] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if entry := line.partition("#")[0].strip():
            _add(hosts, entry, f"{path}, line {number}")
    if not hosts:
        raise Refusal(f"the hostfile {path} names no host; add lines such as 'host slots=4'")
    return hosts


def place(ranks: int, listing: str | None, hostfile: str | None) -> dict[str, int]:
    """How many ranks each host runs. Hosts fill in order, and those left empty are dropped."""
    if listing is not None and hostfile is not None:
        raise Refusal("give the hosts with -H or with --hostfile, not both")
    slots: dict[str, int] = {}
    if hostfile is not None:
        slots = _read(hostfile)
    elif listing is None:
        slots = {"localhost": ranks}
    else:
        for number, entry in enumerate(listing.split(","), 1):
            _add(slots, entry, f"-H, entry {number}")
    if (total := sum(slots.values())) < ranks:
        raise Refusal(
            f"-np asks for {ranks} ranks, but the hosts' slots add up to {total}; "
            "add hosts or slots, or lower -np"
        )
    placed = {}
    for name, count in slots.items():
        if taken := min(count, ranks):
            placed[name] = taken
            ranks -= taken
    return placed
