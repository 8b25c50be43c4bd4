"""Where the ranks go: `-H` lists and hostfiles, in one grammar that follows Open MPI's."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from horosignrun._errors import Refusal

# A name never starts with a dash, which ssh would take for an option.
_NAME = r"\w[\w.-]*"
_HOST = re.compile(
    rf"(?P<excluded>\^)?(?:(?P<username>{_NAME})@)?(?P<name>{_NAME})(?::(?P<slots>\d{{1,9}}))?",
    re.ASCII,
)
_COMMENT = re.compile(r"(?:#|//)[^\n]*|/\*.*?\*/", re.DOTALL)
_COUNTS = ("slots", "cpu", "count")
# Open MPI's spellings of each key, with underscores for dashes.
_KEYS = {
    **dict.fromkeys(_COUNTS, "slots"),
    **{key: "max_slots" for count in _COUNTS for key in (f"max_{count}", f"{count}_max")},
    **dict.fromkeys(("username", "user_name"), "username"),
    "port": "port",
}
# What has a meaning elsewhere that cannot be honoured here, and what to write instead.
_REMEDIES = {
    r":[\da-f]*:": "mpirun's list of hosts cannot hold an IPv6 address; give the host a name, in "
    "DNS or /etc/hosts",
    r"\w\[\d": 'expand the range first, as in -H "$(scontrol show hostnames)"',
    r":(\*|auto)(\s|$)": "give the number of slots, as in 'host:4'",
    r"(^|\s)\+[ne]": "name the host in place of its relative position",
    r"^rank\s+\d": "this is a rankfile's line; list the hosts, and bind with --binding-args",
}


@dataclass(frozen=True)
class _Entry:
    name: str
    is_excluded: bool
    username: str | None
    slots: int | None
    max_slots: int | None
    port: int | None


@dataclass(frozen=True)
class Placement:
    ranks: dict[str, int]  # by host, as ssh is to be given it
    ports: dict[str, int]  # of the hosts that name one


def _unreadable(
    text: str, otherwise: str = "write 'host slots=4', 'host:4' or 'host'"
) -> ValueError:
    remedies = (remedy for sign, remedy in _REMEDIES.items() if re.search(sign, text, re.I))
    return ValueError(f"cannot read {text[:80]!r}; {next(remedies, otherwise)}")


def _key(word: str) -> str | None:
    return _KEYS.get(word.lower().replace("-", "_"))


def _entry(host: re.Match[str], settings: list[str]) -> _Entry:
    values = {key: host[key] for key in ("username", "slots") if host[key]}
    for setting in settings:
        word, _, value = setting.partition("=")
        if not (key := _key(word)):
            known = f"{word[:80]!r} is not a known key; use slots, max_slots, username or port"
            raise _unreadable(" ".join([host[0], *settings]), known)
        if key in values:
            raise ValueError(f"{host['name']} is given its {key} twice; keep one")
        if not re.fullmatch(_NAME if key == "username" else r"\d{1,9}", value, re.ASCII):
            raise _unreadable(setting)
        values[key] = value
    slots, most, port = (
        int(values[key]) if key in values else None for key in ("slots", "max_slots", "port")
    )
    if slots is not None and most is not None and slots > most:
        raise ValueError(f"{host['name']} has {slots} slots, more than its max_slots; change one")
    if port is not None and not 0 < port < 65536:
        raise ValueError(f"port={port} is not from 1 to 65535")
    return _Entry(host["name"], bool(host["excluded"]), values.get("username"), slots, most, port)


def _entries(text: str, *, several: bool) -> Iterator[_Entry]:
    """The hosts of a text that has no comma or line break, each with the settings after it."""
    words = re.sub(r" ?([:=]) ?", r"\1", " ".join(text.split())).split()
    starts = [at for at, word in enumerate(words) if at == 0 or "=" not in word]
    for start, end in zip(starts, [*starts[1:], len(words)], strict=False):
        host = _HOST.fullmatch(words[start])
        # Beside another name, a number or a key is a count gone wrong: 'a 4', 'a slots 4'.
        is_doubtful = not several or words[start].isdecimal() or _key(words[start])
        if not host or (len(starts) > 1 and is_doubtful):
            raise _unreadable(text.strip())
        yield _entry(host, words[start + 1 : end])


def _parse(text: str, hostfile: str | None) -> list[_Entry]:
    # In a list that was joined into one line, a comment would swallow the hosts after it.
    if hostfile or "\n" in text.strip():
        text = _COMMENT.sub(lambda comment: " " + "\n" * comment[0].count("\n"), text)
    lines = enumerate(text.split("\n"), 1)
    pieces = [(number, piece) for number, line in lines for piece in line.split(",")]
    entries: list[_Entry] = []
    for count, (number, piece) in enumerate(pieces, 1):
        try:
            # A second word on a file's line is as likely an alias or a queue as another host.
            entries += _entries(piece, several=not hostfile)
        except ValueError as error:
            where = f"{hostfile}, line {number}" if hostfile else f"-H, entry {count}"
            raise Refusal(f"{where}: {error}") from None
    if not entries:
        source = f"the hostfile {hostfile}" if hostfile else "-H"
        raise Refusal(f"{source} names no host; add entries such as 'host:4'")
    excluded = {entry.name for entry in entries if entry.is_excluded}
    return [entry for entry in entries if entry.name not in excluded]


def _read(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise Refusal(f"cannot read the hostfile {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise Refusal(f"the hostfile {path} is not UTF-8 text; save it as UTF-8") from None


def place(ranks: int, listing: str | None, hostfile: str | None) -> Placement:
    """How many ranks each host runs. Hosts fill in order, and those left empty are dropped."""
    if listing is not None and hostfile is not None:
        raise Refusal("give the hosts with -H or with --hostfile, not both")
    if hostfile is not None:
        entries = _parse(_read(hostfile), hostfile)
    elif listing is not None:
        entries = _parse(listing.removeprefix("\ufeff"), None)
    else:
        return Placement({"localhost": ranks}, {})
    slots: dict[str, int] = {}
    ports: dict[str, int] = {}
    for entry in entries:
        name = f"{entry.username}@{entry.name}" if entry.username else entry.name
        # As in Open MPI, max_slots stands in for the count only at a host's first mention.
        implied = 1 if entry.max_slots is None or name in slots else entry.max_slots
        slots[name] = slots.get(name, 0) + (implied if entry.slots is None else entry.slots)
        if entry.port and ports.setdefault(name, entry.port) != entry.port:
            raise Refusal(f"{name} is given two ports; keep one")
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
    return Placement(placed, ports)
