"""The objects of one run in its store: their names, and how each is written and read."""

from __future__ import annotations

import asyncio
import base64
import json
import re
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from horosign._errors import HorosignError
from horosign._outer.flat import ballot_bytes
from horosign._outer.parts import Code
from horosign._swarm import rules
from horosign._swarm.layout import PIECE_ELEMENTS, Layout, Tensor
from horosign._swarm.records import Message, Verdict, encode
from horosign._swarm.sealing import Seal
from horosign._swarm.store import Store

FORMAT, VERSION = "horosign swarm", 1
_RUN = "run.json"
_FOUNDERS_FOLDERS = {"snapshots", "probes"}
_FOUNDERS_OBJECT = re.compile(r"snapshots/0{10}/\d-\d+-[0-9a-f]{32}|probes/[0-9a-f]{16}")
_KEPT_VERDICTS = 256  # In memory.


class Lost(HorosignError):
    """An object that the run needs is damaged or missing."""


@dataclass(frozen=True)
class Description:
    """What `run.json` holds."""

    weights: Sequence[Tensor]
    buffers: Sequence[Tensor]
    frozen: dict[str, str]  # Checksums, by name.
    first_digests: Sequence[str]  # Of each part.
    outer_lr: float
    patience: float

    @classmethod
    def decode(cls, text: bytes) -> Description:
        found = json.loads(text)
        tensors = {key: [Tensor(*own) for own in found[key]] for key in ("weights", "buffers")}
        return cls(**found | tensors)


class Run:
    def __init__(self, store: Store, run_id: str, seal: Seal, description: Description) -> None:
        self.store, self.id, self._seal, self.description = store, run_id, seal, description
        self.layout = Layout(description.weights, description.buffers)
        self.limits = rules.Limits(description.patience)
        self.largest_ballot = max(
            ballot_bytes(len(own), Code.WHOLE if part == rules.BUFFERS else Code.FINE)
            for part, own in enumerate(self.layout.parts)
        )
        self.fetch_seconds = 0.0  # Of the last few ballots. Any thread may read it.
        self._verdicts: dict[int, Verdict] = {}
        self._first = Verdict.first(run_id, len(self.layout.parts))

    # run.json

    @classmethod
    async def open(cls, store: Store, secret: str) -> Run | None:
        """None if the store is empty, but for what a site leaves that is founding a run."""
        if (text := await store.get(_RUN, 1 << 20)) is None:
            others = {name for name in await store.top_level() if not name.startswith(".")}
            for folder in others & _FOUNDERS_FOLDERS:
                names = await store.names(folder)
                others.remove(folder)
                others.update(name for name in names if not _FOUNDERS_OBJECT.fullmatch(name))
            if not others:
                return None
            if (text := await store.get(_RUN, 1 << 20)) is None:
                raise ValueError(
                    f"{store.name} has no {_RUN}, but holds other things, such as {min(others)!r}; "
                    "pass an empty folder or bucket prefix, or restore that file if a run was "
                    "stored there"
                )
        damaged = ValueError(
            f"the {_RUN} in {store.name} is damaged, or is not horosign's; restore it, or pass an "
            "empty folder or bucket prefix"
        )
        try:
            head = json.loads(bytes(text))
            is_ours, version = head["format"] == FORMAT, int(head["version"])
            if is_ours and version == VERSION:
                run_id, is_encrypted = str(head["id"]), bool(head["encrypted"])
                sealed = base64.b64decode(head["run"])
        except (ValueError, KeyError, TypeError):
            raise damaged from None
        if not is_ours:
            raise damaged
        if version != VERSION:
            raise ValueError(
                f"the run in {store.name} has format {version}, and this horosign reads {VERSION}; "
                "upgrade horosign"
            )
        if is_encrypted != bool(secret):
            remedy = (
                "set HOROSIGN_SECRET to its secret" if is_encrypted else "unset HOROSIGN_SECRET"
            )
            state = "encrypted" if is_encrypted else "not encrypted, though this site has a secret"
            raise ValueError(f"the run in {store.name} is {state}; {remedy}, or start another run")
        seal = Seal(run_id, secret)
        if (content := seal.open(_RUN, sealed)) is None and is_encrypted:
            raise ValueError(
                f"HOROSIGN_SECRET does not open the run in {store.name}, or its {_RUN} is damaged; "
                "give every site the same secret"
            )
        if content is None:
            raise damaged
        return cls(store, run_id, seal, Description.decode(content))

    @classmethod
    async def found(
        cls, store: Store, secret: str, description: Description, first: np.ndarray
    ) -> tuple[Run, bool]:
        """With these `first` weights. Gives the run that stands, and whether that is this one.

        The weights come first, so a site that is killed here leaves no run without them.
        """
        run_id = secrets.token_hex(16)
        run = cls(store, run_id, Seal(run_id, secret), description)
        for part in range(len(run.layout.parts)):
            pieces = [first[piece.start : piece.stop] for piece in run.layout.pieces(part)]
            await run.write_snapshot(0, part, pieces)
        sealed = base64.b64encode(run._seal.close(_RUN, encode(description))).decode()
        head = {"format": FORMAT, "version": VERSION, "id": run_id, "encrypted": bool(secret)}
        text, standing = json.dumps(head | {"run": sealed}, indent=1).encode(), None
        while standing is None:  # S3 may refuse both of two writers.
            await store.put(_RUN, text, creates=True)
            standing = await cls.open(store, secret)
        if standing.id != run_id:
            await store.delete([name for name in await store.names("snapshots") if run_id in name])
        return standing, standing.id == run_id

    @staticmethod
    async def probe(store: Store) -> None:
        """Refuse a store on which two sites could both write one verdict."""
        name = f"probes/{secrets.token_hex(8)}"
        await store.put(name, b"first", creates=True)
        was_replaced = await store.put(name, b"second", creates=True)
        await store.delete([name])
        if was_replaced:
            raise ValueError(
                f"the store {store.name} ignores create-only writes (If-None-Match), which the "
                "sites need in order to agree on each update; use a store that supports them, such "
                "as S3, MinIO or a folder"
            )

    # Any other object

    def _lost(self, name: str, state: str) -> Lost:
        return Lost(
            f"'{name}' in {self.store.name} is {state}, and no snapshot can replace it; restore "
            "it, or join again once the sites that are running have written their next snapshot"
        )

    async def _read(self, name: str, size: int = 0) -> bytes | None:
        if (sealed := await self.store.get(name, size)) is None:
            return None
        if (content := self._seal.open(name, sealed)) is None:
            raise self._lost(name, "damaged")
        return content

    async def _require(self, name: str, size: int = 0) -> bytes:
        if (content := await self._read(name, size)) is None:
            raise self._lost(name, "missing")
        return content

    async def _create(self, name: str, content: bytes) -> bytes:
        """Gives what stands under that name, whoever has written it."""
        while not await self.store.put(name, self._seal.close(name, content), creates=True):
            if (standing := await self._read(name)) is not None:
                return standing
            await asyncio.sleep(secrets.randbelow(100) / 1000)  # S3 may refuse both of two writers.
        return content

    # Verdicts

    @staticmethod
    def _verdict_name(turn: int) -> str:
        return f"verdicts/{turn:010}"

    def _remember(self, verdict: Verdict) -> Verdict:
        if (known := self._verdicts.setdefault(verdict.turn, verdict)).digest != verdict.digest:
            raise self.fork(verdict.turn)
        if len(self._verdicts) > _KEPT_VERDICTS:
            del self._verdicts[next(iter(self._verdicts))]
        return known

    def fork(self, turn: int) -> HorosignError:
        return HorosignError(
            f"the log in {self.store.name} has forked at turn {turn}: this site has seen another "
            "verdict than the store's. Either the store let two sites create one object, or its "
            "objects were replaced. This site stops; export the weights, and go on in a new run"
        )

    async def verdict(self, turn: int) -> Verdict | None:
        """None if it has not been written."""
        if turn == 0 or turn in self._verdicts:
            return self._verdicts.get(turn, self._first)
        text = await self._read(self._verdict_name(turn))
        return None if text is None else self._remember(Verdict.decode(text))

    async def past_verdict(self, turn: int) -> Verdict:
        if (verdict := await self.verdict(turn)) is None:
            raise self._lost(self._verdict_name(turn), "missing")
        return verdict

    async def confirm(self, verdict: Verdict) -> None:
        """That it is still the store's."""
        if verdict.turn and await self._require(self._verdict_name(verdict.turn)) != verdict.text:
            raise self.fork(verdict.turn)

    async def propose(self, verdict: Verdict) -> Verdict:
        """Gives the verdict that stands for that turn."""
        standing = await self._create(self._verdict_name(verdict.turn), verdict.text)
        return self._remember(Verdict.decode(standing))

    async def head(self) -> Verdict:
        """The last verdict. Only those after the last snapshot are listed."""
        turns = [0, *map(_turn_of_snapshot, await self.store.names("snapshots"))]
        after = self._verdict_name(max(max(turns) - 1, 0))
        numbers = (name.rpartition("/")[2] for name in await self.store.names("verdicts", after))
        return await self.past_verdict(max([*turns, *map(int, filter(str.isdigit, numbers))]))

    async def written_at(self, verdict: Verdict) -> float:
        return await self.store.written_at(
            self._verdict_name(verdict.turn) if verdict.turn else _RUN
        )

    # Messages

    @staticmethod
    def _message_name(site: int, number: int) -> str:
        """The first is never deleted, since its name is what gives a site its number."""
        return f"ballots/{site:06}/{number:010}" if number else f"sites/{site:06}"

    async def enrol(self, message: Message, least: int) -> int:
        """Gives the site's number, which is the first from `least` on that no site has had."""
        content, site = encode(message) + b"\n", least
        while True:
            try:
                if await self._create(self._message_name(site, 0), content) == content:
                    return site
            except Lost:
                pass  # The log passes over it too.
            site += 1

    async def send(self, site: int, number: int, message: Message, ballot: bytes) -> None:
        name = self._message_name(site, number)
        await self.store.put(name, self._seal.close(name, encode(message) + b"\n" + ballot))

    async def message(self, site: int, number: int) -> tuple[Message, bytes] | None:
        """With its ballot. None if it has not been written."""
        began = time.monotonic()
        content = await self._read(self._message_name(site, number), self.largest_ballot)
        if content is None:
            return None
        text, _, ballot = content.partition(b"\n")
        if ballot:
            seconds = time.monotonic() - began
            self.fetch_seconds = 0.8 * (self.fetch_seconds or seconds) + 0.2 * seconds
        return Message.decode(text), ballot

    async def ballot(self, site: int, number: int) -> bytes:
        if (found := await self.message(site, number)) is None:
            raise self._lost(self._message_name(site, number), "missing")
        return found[1]

    # Snapshots

    def _piece_name(self, turn: int, part: int, piece: int) -> str:
        """Sites that found a run at once each write first weights, so those bear the run's id."""
        return f"snapshots/{turn:010}/{part}-{piece}" + ("" if turn else f"-{self.id}")

    async def write_snapshot(self, turn: int, part: int, pieces: list[np.ndarray]) -> None:
        """It empties `pieces` as it goes."""
        import safetensors.numpy

        for number in range(len(pieces)):
            name = self._piece_name(turn, part, number)
            content = safetensors.numpy.save({"weights": pieces.pop(0)})
            await self.store.put(name, self._seal.close(name, content))

    async def piece(self, turn: int, part: int, number: int) -> np.ndarray:
        import safetensors.numpy

        content = await self._require(self._piece_name(turn, part, number), 4 * PIECE_ELEMENTS)
        return safetensors.numpy.load(content)["weights"]

    async def clean_up(self, head: Verdict) -> None:
        """Delete what lies before each part's last snapshot but one."""
        oldest = await self.past_verdict(rules.oldest_needed_turn(head))
        unneeded = []
        for name in await self.store.names("ballots"):
            numbers = name.split("/")[1:]
            if len(numbers) == 2 and all(map(str.isdigit, numbers)):
                unneeded += [] if rules.is_needed(oldest, *map(int, numbers)) else [name]
        for name in await self.store.names("snapshots"):
            part = name.rpartition("/")[2].partition("-")[0]
            if part.isdigit() and int(part) < len(head.snapshots):
                older, last = head.snapshots[int(part)]
                if (turn := _turn_of_snapshot(name)) < last and turn != older:
                    unneeded.append(name)
        await self.store.delete(unneeded)


def _turn_of_snapshot(name: str) -> int:
    turn = name.split("/")[1]
    return int(turn) if turn.isdigit() else 0
